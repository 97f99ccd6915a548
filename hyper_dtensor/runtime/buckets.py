"""Reduce one backward pass's gradients in few collectives, which overlap with the rest of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import arenas, buffers, holder, native, ways
from hyper_dtensor.runtime.aliasing import alias, cells
from hyper_dtensor.runtime.holder import Cell, Held
from hyper_dtensor.runtime.moving import exchange, transfer
from hyper_dtensor.runtime.watching import origin, watch
from hyper_dtensor.runtime.ways import Way

FIRST_BYTES = 2 * 2**20  # what a bucket holds until more turns out to be needed
BUCKET_BYTES = 25 * 2**20
LARGE_BYTES = 4 * 2**20
CAUSE = watch.Cause("backward", "a gradient ends in its parameter's layout")


class _Terms(NamedTuple):
    """On which native code may fill the rest of a bucket: see native/intake.h."""

    arena: Tensor
    used: int
    room: int  # in bytes
    key: Hashable
    wait: Callable[[], None]
    slot_of: Callable[[Spec], ways.Slot | None] = ways.slot_of


class _Lane(NamedTuple):
    """What the gradients in one bucket share. A collective waits only for its own stream."""

    arena: Hashable
    stream: Hashable


def _travels_alone(way: Way) -> bool:
    """Packing a large gradient would cost a copy, which one for an all-reduce takes anyway."""
    return way.nbytes >= (BUCKET_BYTES if way.arena_key else LARGE_BYTES)


def _stream(device: torch.device) -> Hashable:
    if device.type in ("cpu", "meta"):
        return device
    return torch.accelerator.current_stream(device)


class _Job(NamedTuple):
    memory: Tensor  # where the result goes
    adds: bool = False  # to an earlier gradient that is there


@dataclass
class _Bucket:
    """Sizes are those of the largest shards, so that all ranks fill their buckets alike.

    Gradients that need an all-reduce are copied into `arena` as they come and are reduced there.
    If that is all they need, they stay there as the leaves' `.grad`.
    """

    capacity: int
    nbytes: int = 0
    moves: list[transfer.Move] = field(default_factory=list)
    jobs: list[_Job] = field(default_factory=list)
    cells: list[Cell] = field(default_factory=list)  # which are pending
    arena: Tensor | None = None
    used: int = 0  # elements of the arena
    holds_memory: bool = False  # that landing frees
    pool: arenas.Pool | None = None
    intake: Any = None

    def stage(self, shard: Tensor, spec: Spec) -> Tensor:
        with _compat.below_autograd():
            if self.arena is None and self.pool:
                self.arena = self.pool.take(shard.dtype, self.capacity // shard.itemsize)
            if self.arena is None or self.arena.nbytes < self.nbytes:
                self.arena = self._grown(shard.new_empty(0) if self.arena is None else self.arena)
            slot = self.arena.as_strided(spec.local_shape, spec.local_strides, self.used)
            self.used += ways.length(spec)
            return slot.copy_(shard)

    def _grown(self, arena: Tensor) -> Tensor:
        """In place, so that its views move along."""
        size = FIRST_BYTES if self.nbytes <= FIRST_BYTES < self.capacity else self.capacity
        arena.resize_(size // arena.itemsize)
        if self.pool and size == self.capacity:
            self.pool.keep(arena)
        return arena

    def close_intake(self) -> _Bucket:
        """Enter the gradients that native code has staged."""
        for cell, spec in self.intake.close() if self.intake else ():
            found, slot = ways.way(spec, spec.reduced), cell.root
            self.nbytes += found.nbytes
            self.used += ways.length(spec)
            self.moves.append(transfer.Move(origin.GRADIENT, slot, found.rest))
            self.jobs.append(_Job(slot))
            self.cells.append(cell)
        self.intake = None
        return self

    def reduce_as_one(self) -> Callable[[], list[Tensor]]:
        """Reduce the arena with no work per gradient. Nothing is then left to land."""
        assert self.arena is not None
        flat, named = self.arena[: self.used], [(move.name, move.steps[0]) for move in self.moves]
        wait = exchange.start_flat(named[0][1], flat, transfer.announce(CAUSE, named))

        def finish() -> list[Tensor]:
            buffers.assign(flat, wait())
            return []

        return finish


class Reducer:
    """Until a gradient has landed, any use of its target waits for it."""

    def __init__(self) -> None:
        self.is_watched = bool(watch.observers())
        self.filling: dict[_Lane, _Bucket] = {}
        self.sent: dict[_Lane, int] = {}
        self.flying: list[tuple[_Bucket, Callable[[], list[Tensor]]]] = []

    def place(self, leaf: Held, grad: Held, source: Held, way: Way) -> None:
        """Give `grad` new memory, which will hold `source` in the layout `way.goal`."""
        bucket, shard = self._enter(source, way, leaf if way.stays else None)
        memory = shard if way.stays else buffers.blank(way.goal, shard.device)
        self._queue(bucket, way, shard, _Job(memory), holder.refill(grad, memory, way.goal))
        if way.stays and not _travels_alone(way) and not self.is_watched:
            assert bucket.arena is not None
            room = bucket.arena.nbytes - bucket.nbytes
            key = ways.interned(way.arena_key)
            terms = _Terms(bucket.arena, bucket.used, room, key, self.finish)
            bucket.intake = native.intake(terms)

    def add(self, source: Held, target: Held) -> None:
        found = ways.way(source._spec, target._spec)
        bucket, shard = self._enter(source, found)
        if not found.arena_key:  # the source is not ours, and a later hook may write it
            with _compat.below_autograd():
                shard = buffers.duplicate(shard)
        alias.wrote(target, CAUSE.op)  # those who look again will wait for it
        self._queue(bucket, found, shard, _Job(target._local, adds=True), holder.cell_of(target))

    def _enter(self, source: Held, way: Way, leaf: Held | None = None) -> tuple[_Bucket, Tensor]:
        if self.is_watched:
            watch.permit(CAUSE, [(origin.gradient(), way.steps)])
        shard = transfer.local_step(way.cut, source._local) if way.cut else source._local
        nbytes = way.nbytes
        if _travels_alone(way):
            bucket = _Bucket(nbytes)
        else:
            bucket = self._with_room(_Lane(way.arena_key, _stream(shard.device)), nbytes)
        bucket.nbytes += nbytes
        if leaf is not None and bucket.arena is None and shard.is_cpu:
            bucket.pool = arenas.pool_for(leaf)
        return bucket, bucket.stage(shard, way.queued) if way.arena_key else shard

    def _queue(self, bucket: _Bucket, way: Way, shard: Tensor, job: _Job, cell: Cell) -> None:
        cells.set_pending(cell, self.finish)
        bucket.cells.append(cell)
        bucket.moves.append(
            transfer.Move(
                origin.gradient() if self.is_watched else origin.GRADIENT, shard, way.rest
            )
        )
        bucket.jobs.append(job)
        bucket.holds_memory |= job.adds or not way.stays
        if _travels_alone(way):
            self._launch(bucket)

    def _with_room(self, key: _Lane, nbytes: int) -> _Bucket:
        bucket, sent = self.filling.get(key), self.sent.get(key, 0)
        if bucket and bucket.close_intake().nbytes + nbytes <= bucket.capacity:
            return bucket
        if bucket:
            sent = self.sent[key] = sent + bucket.nbytes
            self._launch(self.filling.pop(key))
        # Gradients that wait to be scattered are whole, so they stay a small part of all.
        wanted = BUCKET_BYTES if key.arena else max(FIRST_BYTES, sent // 16)
        return self.filling.setdefault(key, _Bucket(max(min(wanted, BUCKET_BYTES), nbytes)))

    def _launch(self, bucket: _Bucket) -> None:
        while any(each.holds_memory for each, _ in self.flying):
            self._land()
        if bucket.holds_memory:
            wait = transfer.start(CAUSE, bucket.moves, bucket.arena is not None)
        else:
            wait = bucket.reduce_as_one()
        self.flying.append((bucket, wait))
        bucket.moves = []

    def _land(self) -> None:
        bucket, wait = self.flying.pop(0)
        with _compat.below_autograd():
            for job, shard in zip(bucket.jobs, wait(), strict=False):
                (Tensor.add_ if job.adds else Tensor.copy_)(job.memory, shard)
        for cell in bucket.cells:
            cells.set_pending(cell, None)

    def finish(self) -> None:
        for key in list(self.filling):
            self._launch(self.filling.pop(key).close_intake())
        while self.flying:
            self._land()

    def let_go(self) -> None:
        """After a pass that failed, live only as long as a gradient that may still be read."""
        for bucket in (*self.filling.values(), *(each for each, _ in self.flying)):
            bucket.close_intake().cells.clear()


_reducers: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


def reducer() -> Reducer:
    """The one of the running backward pass, which finishes with it."""
    found = _reducers.get(_compat.backward_id())
    if found is None:
        found = _reducers[_compat.backward_id()] = Reducer()
        _compat.after_backward(callback := found.finish)
        weakref.finalize(callback, found.let_go)  # autograd drops it uncalled if the pass fails
    return found
