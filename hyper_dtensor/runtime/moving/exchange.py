"""Run steps of one kind, for one or many shards, as a single collective."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor.layout.mesh import Coordinate
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.plan.route import Step
from hyper_dtensor.runtime import buffers
from hyper_dtensor.runtime.moving.pieces import Piece


class _Side(NamedTuple):
    """What a shard sends or receives: a piece for each member, or one for them all."""

    spec: Spec
    pieces: list[Piece]
    is_flat: bool  # the pieces in a row are the packed shard itself


def fusion_key(step: Step, shard: Tensor) -> Hashable:
    """Steps with one key can share a collective."""
    return step.kind, step.src.mesh, step.axes, _reductions(step), shard.dtype, shard.device


def start(
    steps: Sequence[Step], shards: Sequence[Tensor], label: str, are_spare: bool = False
) -> Callable[[], list[Tensor]]:
    """Start the collective, and return a function that waits for the new shards.

    Shards that `are_spare` may be overwritten.
    """
    step, device = steps[0], shards[0].device
    if device.type == "meta":
        # A dry run counts both for as long as a real collective holds them.
        held = shards, [buffers.blank(each.dst, device) for each in steps]
        return lambda: held[1]
    sends, receives = zip(*map(_sides, steps), strict=True)
    flat = _pack(sends, shards, may_share=are_spare or step.kind != "all_reduce")
    wait = start_flat(step, flat, label, sends, receives)
    return lambda: _unpack(receives, wait())


def start_flat(
    step: Step,
    flat: Tensor,
    label: str,
    sends: Sequence[_Side] = (),
    receives: Sequence[_Side] = (),
) -> Callable[[], Tensor]:
    """The collective of `step` on a packed buffer. An all-reduce needs no sides, and writes it."""
    mesh, device = step.src.mesh, flat.device
    group = comm.group_of(mesh, step.axes)
    if device.type not in (mesh.device, "meta"):  # such as a tensor that was offloaded
        flat = flat.to(comm.device_of(mesh))
    ops = _reductions(step)
    op = ops[0] if len(set(ops)) == 1 else "sum"
    if step.kind == "all_reduce":
        pending = group.all_reduce(flat, op, label)
    elif step.kind == "reduce_scatter":
        pending = group.reduce_scatter(flat, op, _sizes(sends), label)
    elif step.kind == "all_gather":
        pending = group.all_gather(flat, _sizes(receives), label)
    else:
        pending = group.all_to_all(flat, _sizes(sends), _sizes(receives), label)

    def finish() -> Tensor:
        result = pending.wait().to(device)
        if op == "sum" and "avg" in ops:
            result /= mesh.count(a for a, each in zip(step.axes, ops, strict=True) if each == "avg")
        return result

    return finish


def _reductions(step: Step) -> tuple[str, ...]:
    return tuple(op for axis, op in step.src.partial if axis in step.axes)


@functools.lru_cache(2048)
def _sides(step: Step) -> tuple[_Side, _Side]:
    mesh = step.src.mesh
    members, alone = comm.group_of(mesh, step.axes).members, [mesh.coordinate]
    targets = members if step.kind in ("reduce_scatter", "all_to_all") else alone
    sources = members if step.kind in ("all_gather", "all_to_all") else alone
    return _side(step.src, step.dst, targets), _side(step.dst, step.src, sources)


def _side(own: Spec, other: Spec, peers: Sequence[Coordinate]) -> _Side:
    pieces = [Piece(own, own.mesh.coordinate, other, peer) for peer in peers]
    *starts, total = itertools.accumulate((piece.numel for piece in pieces), initial=0)
    in_a_row = all(p.lies_at(at, own.local_strides) for p, at in zip(pieces, starts, strict=True))
    return _Side(own, pieces, in_a_row and total == own.local_numel)


def _sizes(sides: Sequence[_Side]) -> list[int]:
    by_member = zip(*(side.pieces for side in sides), strict=True)
    return [sum(piece.numel for piece in pieces) for pieces in by_member]


def _slots(sides: Sequence[_Side], flat: Tensor) -> list[tuple[int, Piece, Tensor]]:
    """Each piece with the index of its shard and its place in the buffer, member by member."""
    found, at = [], 0
    for pieces in zip(*(side.pieces for side in sides), strict=True):
        for i, piece in enumerate(pieces):
            if piece.numel:
                found.append((i, piece, flat[at : at + piece.numel].view(piece.shape)))
                at += piece.numel
    return found


def _are_flat(sides: Sequence[_Side]) -> bool:
    """Whether the buffer is just the packed shards, one after the other."""
    return 1 in (len(sides), len(sides[0].pieces)) and all(side.is_flat for side in sides)


def _lie_in_a_row(sides: Sequence[_Side], shards: Sequence[Tensor]) -> bool:
    at = shards[0].storage_offset()
    for side, shard in zip(sides, shards, strict=True):
        if not buffers.is_packed(shard, side.spec) or shard.storage_offset() != at:
            return False
        if shard is not shards[0] and not _compat.is_alias(shard, shards[0]):
            return False
        at += side.spec.local_numel
    return True


def _pack(sides: Sequence[_Side], shards: Sequence[Tensor], may_share: bool) -> Tensor:
    first = shards[0]
    if _are_flat(sides) and _lie_in_a_row(sides, shards):
        flat = first.as_strided((sum(side.spec.local_numel for side in sides),), (1,))
        return flat if may_share else flat.clone()
    flat = first.new_empty(sum(_sizes(sides)))
    for i, piece, slot in _slots(sides, flat):
        slot.copy_(piece.read(shards[i]))
    return flat


def _unpack(sides: Sequence[_Side], flat: Tensor) -> list[Tensor]:
    specs = [side.spec for side in sides]
    if _are_flat(sides):
        starts = itertools.accumulate((s.local_numel for s in specs), initial=flat.storage_offset())
        pairs = zip(specs, starts, strict=False)
        return [flat.as_strided(s.local_shape, s.local_strides, at) for s, at in pairs]
    shards = [buffers.blank(spec, flat.device) for spec in specs]
    for i, piece, slot in _slots(sides, flat):
        piece.write(shards[i], slot)
    return shards
