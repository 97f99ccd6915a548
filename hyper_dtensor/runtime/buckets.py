"""Reduce one backward pass's gradients in few collectives, which overlap with the rest of it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.plan.route import Step, communicate, route
from hyper_dtensor.runtime import buffers, holder
from hyper_dtensor.runtime.aliasing import alias, cells
from hyper_dtensor.runtime.holder import Cell, Held
from hyper_dtensor.runtime.moving import exchange, transfer
from hyper_dtensor.runtime.watching import origin, watch

FIRST_BYTES = 2 * 2**20  # so that the first bucket leaves early
BUCKET_BYTES = 25 * 2**20
LARGE_BYTES = 4 * 2**20  # a gradient of this size travels alone
CAUSE = watch.Cause("backward", "a gradient ends in its parameter's layout")


def _aligned(nbytes: int) -> int:
    """So that a gradient can be viewed as any dtype, and kernels can load it in vectors."""
    return -(-nbytes // 16) * 16


class Way:
    """How a gradient gets from `spec` to the layout `goal`, worked out once."""

    def __init__(self, spec: Spec, goal: Spec) -> None:
        self.goal = goal
        self.steps = rest = route(spec, goal)
        self.communicates = communicate(rest)
        self.cut: Step | None = None  # a slice, which is taken at once
        if rest and rest[0].kind == "slice":
            self.cut, spec, rest = rest[0], rest[0].dst, rest[1:]
        self.queued, self.rest = spec, rest  # its layout in the bucket, and the steps from there
        self.nbytes = _aligned(spec.largest_nbytes)
        is_staged = bool(rest) and rest[0].kind == "all_reduce"
        self.arena_key = exchange.fusion_key(rest[0]) if is_staged else None
        self.stays = is_staged and len(rest) == 1 and spec.order == goal.order


way = functools.lru_cache(4096)(Way)


class _Lane(NamedTuple):
    """What the gradients in one bucket share. A collective waits only for its own stream."""

    arena: Hashable
    stream: Hashable


def _stream(device: torch.device) -> Hashable:
    if device.type in ("cpu", "meta"):
        return device
    return torch.accelerator.current_stream(device)


class _Job(NamedTuple):
    cell: Cell  # which is pending
    memory: Tensor  # where the result goes
    sum: Held | None = None  # the earlier gradient that holds it, if the result is added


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
    arena: Tensor | None = None
    used: int = 0  # elements of the arena
    holds_memory: bool = False  # that landing frees

    def stage(self, shard: Tensor, spec: Spec) -> Tensor:
        with _compat.below_autograd():
            if self.arena is None:
                self.arena = shard.new_empty(self.capacity // shard.element_size())
            slot = self.arena.as_strided(spec.local_shape, spec.local_strides, self.used)
            self.used += _aligned(spec.local_numel * shard.itemsize) // shard.itemsize
            return slot.copy_(shard)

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

    def place(self, grad: Held, source: Held, way: Way) -> None:
        """Give `grad` new memory, which will hold `source` in the layout `way.goal`."""
        bucket, shard = self._enter(source, way)
        memory = shard if way.stays else buffers.blank(way.goal, shard.device)
        self._queue(bucket, way, shard, _Job(holder.refill(grad, memory, way.goal), memory))

    def add(self, source: Held, target: Held) -> None:
        found = way(source._spec, target._spec)
        bucket, shard = self._enter(source, found)
        if not found.arena_key:  # the source is not ours, and a later hook may write it
            with _compat.below_autograd():
                shard = buffers.duplicate(shard)
        self._queue(bucket, found, shard, _Job(holder.cell_of(target), target._local, target))

    def _enter(self, source: Held, way: Way) -> tuple[_Bucket, Tensor]:
        if self.is_watched:
            watch.permit(CAUSE, [(origin.gradient(), way.steps)])
        shard = transfer.local_step(way.cut, source._local) if way.cut else source._local
        nbytes = way.nbytes
        if nbytes >= LARGE_BYTES:
            bucket = _Bucket(nbytes)
        else:
            bucket = self._with_room(_Lane(way.arena_key, _stream(shard.device)), nbytes)
        bucket.nbytes += nbytes
        return bucket, bucket.stage(shard, way.queued) if way.arena_key else shard

    def _queue(self, bucket: _Bucket, way: Way, shard: Tensor, job: _Job) -> None:
        cells.set_pending(job.cell, self.finish)
        bucket.moves.append(
            transfer.Move(
                origin.gradient() if self.is_watched else origin.GRADIENT, shard, way.rest
            )
        )
        bucket.jobs.append(job)
        bucket.holds_memory |= job.sum is not None or not way.stays
        if way.nbytes >= LARGE_BYTES:
            self._launch(bucket)

    def _with_room(self, key: _Lane, nbytes: int) -> _Bucket:
        bucket, sent = self.filling.get(key), self.sent.get(key, 0)
        if bucket and bucket.nbytes + nbytes <= bucket.capacity:
            return bucket
        if bucket:
            sent = self.sent[key] = sent + bucket.nbytes
            self._launch(self.filling.pop(key))
        # Gradients that wait to be scattered are whole, so they stay a small part of all.
        wanted = max(FIRST_BYTES, BUCKET_BYTES if key.arena and sent else sent // 16)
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
                (Tensor.copy_ if job.sum is None else Tensor.add_)(job.memory, shard)
        for job in bucket.jobs:
            cells.set_pending(job.cell, None)
            if job.sum is not None:
                alias.wrote(job.sum, CAUSE.op)

    def finish(self) -> None:
        for key in list(self.filling):
            self._launch(self.filling.pop(key))
        while self.flying:
            self._land()


_reducers: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


def reducer() -> Reducer:
    """The one of the running backward pass, which finishes with it."""
    found = _reducers.get(_compat.backward_id())
    if found is None:
        found = _reducers[_compat.backward_id()] = Reducer()
        _compat.after_backward(found.finish)
    return found
