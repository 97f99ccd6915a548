"""Find the `Spec` of a tensor of which each rank brings a shard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor.comm.rank_errors import by_rank
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout import convert
from hyper_dtensor.layout.dim import Dim, Factor, factor, local_size, product
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import placements_on
from hyper_dtensor.layout.placement import Placement, Shard
from hyper_dtensor.layout.spec import Owners, Spec, dense_strides, memory_order

_NEEDS_SHAPE = "from_local: with Owned and run_check=False, shape must be given"


class _Offer(NamedTuple):
    """What one rank passed to `from_local`."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    common: str  # all that must be equal on every rank


def spec_of_shards(
    local: Tensor,
    mesh: Mesh,
    given: Any,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    run_check: bool,
) -> Spec:
    is_even = not run_check and shape is None and stride is None
    if is_even and type(given) in (tuple, list) and not _compat.is_tracing():
        with contextlib.suppress(TypeError):  # lists of axes can't be hashed
            return _even_spec(mesh, tuple(given), local.shape, local.stride(), local.dtype)
    if owners := _owners(mesh, given):
        return _owned_spec(local, mesh, given, owners, shape, stride, run_check)
    order = memory_order(local.shape, local.stride())
    if run_check and len(mesh.ranks) > 1:
        common = f"{local.ndim}-d {local.dtype}, {text_of(given)}"
        for name, value in (("shape", shape), ("stride", stride)):
            common += "" if value is None else f", {name}={tuple(value)}"
        common += ", requires_grad" * (local.requires_grad and torch.is_grad_enabled())
        offers = _exchanged(mesh, _Offer(tuple(local.shape), order, common))
        placements = placements_on(mesh, given, local.ndim)
        dims = _measured(placements, offers, mesh, shape)
        order = max(offers, key=lambda offer: math.prod(offer.shape)).order
    else:
        placements = placements_on(mesh, given, local.ndim)
        dims = _assumed(placements, tuple(local.shape), mesh, shape)
        if shape is not None:  # an uneven shard's strides may say less than another's
            order = tuple(range(local.ndim))
    spec = Spec(mesh, dims, convert.partials_of(placements), (0,) * local.ndim, local.dtype)
    if stride is not None:
        if len(stride) != local.ndim:
            raise ShardingError(f"stride: {tuple(stride)} doesn't fit a {local.ndim}-d tensor")
        order = memory_order(spec.shape, stride)
    return spec.with_strides(dense_strides(spec.shape, order))


@functools.lru_cache(1024)
def _even_spec(mesh: Mesh, given: Any, shape: Any, strides: Any, dtype: torch.dtype) -> Spec:
    if _owners(mesh, given):
        raise ShardingError(_NEEDS_SHAPE)
    placements = placements_on(mesh, given, len(shape))
    dims = _assumed(placements, tuple(shape), mesh, None)
    spec = Spec(mesh, dims, convert.partials_of(placements), (0,) * len(shape), dtype)
    return spec.with_strides(dense_strides(spec.shape, memory_order(shape, strides)))


def _owners(mesh: Mesh, given: Any) -> Owners:
    listed = getattr(given, "placements", given)
    is_by_axis = isinstance(listed, (tuple, list)) and len(listed) == len(mesh.shape)
    return convert.owners_of(listed, mesh.shape) if is_by_axis else ()


def _owned_spec(
    local: Tensor,
    mesh: Mesh,
    given: Any,
    owners: Owners,
    shape: Sequence[int] | None,
    stride: Sequence[int] | None,
    run_check: bool,
) -> Spec:
    """The other ranks bring an empty 1-D tensor, so they learn the shape from the owners."""
    if run_check:
        common = f"{local.dtype}, {text_of(given)}"
        common += ", requires_grad" * (local.requires_grad and torch.is_grad_enabled())
        offers = _exchanged(mesh, _Offer(tuple(local.shape), (), common))
        by_place = dict(zip(mesh.line(mesh.axes), offers, strict=True))
        at_owner = {c: tuple(dict(owners).get(a, i) for a, i in enumerate(c)) for c in by_place}
        held = [by_place[c] for c in at_owner.values()]
        others = [by_place[c] for c, owner in at_owner.items() if c != owner]
        if any(o.shape != (0,) for o in others) or len({len(o.shape) for o in held}) > 1:
            problem = (
                f"from_local: with {text_of(given)}, all but the owners pass an empty 1-D tensor"
            )
            raise mismatch(problem, mesh, [str(list(offer.shape)) for offer in offers])
        placements = placements_on(mesh, given, len(held[0].shape))
        dims = _measured(placements, held, mesh, shape)
    elif shape is None:
        raise ShardingError(_NEEDS_SHAPE)
    else:
        placements = placements_on(mesh, given, len(shape))
        dims = convert.dims_of(placements, shape, mesh.shape)
    spec = Spec(mesh, dims, convert.partials_of(placements), (0,) * len(dims), local.dtype, owners)
    if local.shape != spec.local_shape:
        raise ShardingError(f"from_local: this rank's shard of {spec} is not {tuple(local.shape)}")
    order = None if stride is None else memory_order(spec.shape, stride)
    return spec.with_strides(dense_strides(spec.shape, order))


def _exchanged(mesh: Mesh, own: _Offer) -> list[_Offer]:
    offers = [_Offer(*offer) for offer in comm.gather_objects(mesh, "from_local", tuple(own))]
    if len({offer.common for offer in offers}) > 1:
        holdings = [f"{list(offer.shape)}, {offer.common}" for offer in offers]
        raise mismatch("from_local: the ranks' arguments differ", mesh, holdings)
    return offers


def text_of(given: Any) -> str:
    return repr(list(given) if isinstance(given, (tuple, list)) else given)


def mismatch(problem: str, mesh: Mesh, holdings: Sequence[str]) -> ShardingError:
    """An error that shows who has what."""
    return ShardingError(f"{problem}.\n{by_rank(dict(zip(mesh.ranks, holdings, strict=True)))}")


def _assumed(
    placements: Sequence[Placement], local: tuple[int, ...], mesh: Mesh, shape: Sequence[int] | None
) -> tuple[Dim, ...]:
    if shape is None:
        shape = [
            _even_size(size, convert.shards_of(placements, d), mesh) for d, size in enumerate(local)
        ]
    if len(shape) != len(local):
        raise ShardingError(f"shape: {tuple(shape)} doesn't fit a {len(local)}-d shard")
    dims = convert.dims_of(placements, shape, mesh.shape)
    expected = tuple(local_size(dim, mesh.coordinate) for dim in dims)
    if expected != local:
        raise ShardingError(
            f"from_local: with shape {tuple(shape)} and {list(placements)} this rank's shard is "
            f"{expected}, not {local}.\n"
            'Use run_check=True, Shard(split="ceil") or Shard(sizes=...).'
        )
    return dims


def _even_size(size: int, shards: list[tuple[int, Shard]], mesh: Mesh) -> int:
    count = 1
    for axis, p in shards:
        count *= mesh.shape[axis]
        if p.sizes is not None:
            return sum(p.sizes) * p.blocks * count // len(p.sizes)
    return size * count


def _measured(
    placements: Sequence[Placement], offers: list[_Offer], mesh: Mesh, shape: Sequence[int] | None
) -> tuple[Dim, ...]:
    """Dims whose chunks are the shards' real sizes."""
    sizes = {c: offer.shape for c, offer in zip(mesh.line(mesh.axes), offers, strict=True)}
    dims = []
    for d in range(len(offers[0].shape)):
        shards = convert.shards_of(placements, d)
        axes = tuple(axis for axis, _ in shards)
        counts = tuple(mesh.shape[axis] for axis in axes)
        chunks = {tuple(c[axis] for axis in axes): sizes[c][d] for c in sizes}
        lengths = [chunks[index] for index in sorted(chunks)]
        blocks = {p.blocks for _, p in shards} or {1}
        if len(blocks) > 1 or any(p.sizes is not None for _, p in shards):
            dims.append(convert.dim_of(sum(lengths), shards, mesh.shape))
        else:
            count = blocks.pop()
            edges = (0, *itertools.accumulate(length // count for length in lengths))
            dims.append(product([Factor(count), factor(edges, axes, counts)]))
    fits = all(tuple(local_size(dim, c) for dim in dims) == sizes[c] for c in sizes)
    total = tuple(math.prod(f.size for f in dim) for dim in dims)
    if not fits or (shape is not None and tuple(shape) != total):
        wanted = f" of shape {tuple(shape)}" if shape is not None else ""
        problem = f"from_local: the shards don't make a tensor{wanted} with {list(placements)}"
        raise mismatch(problem, mesh, [str(list(offer.shape)) for offer in offers])
    return tuple(dims)


def count_join() -> None:
    in_graphs = _compat.is_tracing()
    comm.this_rank()["joins", in_graphs] = joins(in_graphs) + 1


def joins(in_graphs: bool = False) -> int:
    """How often the program has made a sharded tensor of the ranks' own plain ones."""
    return int(comm.this_rank().get(("joins", in_graphs), 0))
