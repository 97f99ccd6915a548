"""Deep copies and pickles, which never communicate but to bring a linked view up to date.

A pickle holds one rank's shard, says so, and loads only as that rank's shard.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import comm
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.dim import Factor
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import boundary, buffers, holder, native
from hyper_dtensor.runtime.aliasing import alias
from hyper_dtensor.runtime.holder import Cell, Held
from hyper_dtensor.runtime.moving import moves

FORMAT = 1


def deep_copy(x: Held, memo: dict[int, Any]) -> Held:
    """As on one device, the copies of aliases are aliases of each other."""
    alias.settle(x, "deepcopy")
    root = _copied_root(holder.cell_of(x), memo)
    return holder.view(root, _copied_shard(x._local, memo), x._spec, int(x.storage_offset()))


def _copied_root(cell: Cell, memo: dict[int, Any]) -> Held:
    if id(cell) not in memo:
        root = holder.new(_copied_shard(cell.root, memo), cell.spec)
        if link := cell.state and cell.state.link:
            parent = _copied_root(cell.state.parent, memo)
            source = holder.view(parent, _copied_shard(link.source, memo), link.source_spec, 0)
            alias.link(holder.cell_of(root), source, link.flip)
        memo[id(cell)] = cell, root  # with the cell, so that its id stays taken
    found: Held = memo[id(cell)][1]
    return found


def _copied_shard(shard: Tensor, memo: dict[int, Any]) -> Tensor:
    return copy.deepcopy(shard.detach(), memo)


def reduce(x: Held) -> tuple[Any, ...]:
    source = moves.current(x, "pickle")
    assert isinstance(source, Held)
    spec = source._spec.dense()
    if not spec.is_replicated:
        warnings.warn(
            "a pickled ShardedTensor holds only this rank's shard, and loads only on this rank of "
            "the same mesh. For the whole tensor, save full_tensor() or a distributed checkpoint.",
            stacklevel=1,
        )
    mesh = spec.mesh
    facts = {
        "format": FORMAT,
        "mesh": (mesh.shape, mesh.names, mesh.ranks),
        "coordinate": mesh.coordinate,
        "dims": tuple(tuple(map(tuple, dim)) for dim in spec.dims),
        "partial": spec.partial,
        "strides": spec.strides,
        "is_whole": spec.is_replicated,
        "requires_grad": x.requires_grad,
        "is_parameter": isinstance(x, torch.nn.Parameter),
    }
    shard = source._local
    is_alone = shard.untyped_storage().nbytes() == shard.nbytes and buffers.is_packed(shard, spec)
    return load, (shard if is_alone else buffers.copied(shard, spec), facts)


def load(shard: Tensor, facts: dict[str, Any]) -> Tensor:
    """Pickles name this function, so it keeps its name and module."""
    if facts["format"] != FORMAT:
        raise ShardingError("this ShardedTensor was pickled by a newer hyper_dtensor")
    meshes = [m for m in comm.known_meshes() if (m.shape, m.names, m.ranks) == facts["mesh"]]
    x = shard
    if meshes and (facts["is_whole"] or meshes[0].coordinate == facts["coordinate"]):
        native.prepare()
        dims = tuple(tuple(Factor(*f) for f in dim) for dim in facts["dims"])
        spec = Spec(meshes[0], dims, facts["partial"], facts["strides"], shard.dtype)
        x = boundary.from_local(shard, spec)
    elif not facts["is_whole"]:
        shape, names, _ = facts["mesh"]
        raise ShardingError(
            f"this pickle holds one shard, that of coordinate {facts['coordinate']} in a mesh "
            f"{dict(zip(names, shape, strict=True))}. "
            "It loads only on that rank, once the mesh exists."
        )
    if facts["is_parameter"]:
        return torch.nn.Parameter(x, facts["requires_grad"])
    return x.requires_grad_(facts["requires_grad"])


torch.serialization.add_safe_globals([load])
