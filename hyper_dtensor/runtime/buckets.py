"""Reduce one backward pass's gradients in few collectives, which overlap with the rest of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import groups
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.plan.route import route
from hyper_dtensor.runtime import buffers, holder
from hyper_dtensor.runtime.aliasing import alias
from hyper_dtensor.runtime.holder import Held
from hyper_dtensor.runtime.moving import exchange, transfer
from hyper_dtensor.runtime.watching import origin, watch

FIRST_BYTES = 2**20  # so that the first bucket leaves early; later ones grow
BUCKET_BYTES = 25 * 2**20
LARGE_BYTES = 4 * 2**20  # a gradient of this size travels alone
CAUSE = watch.Cause("backward", "a gradient ends in its parameter's layout")


class _Job(NamedTuple):
    target: Held
    adds: bool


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
            self.used += spec.local_numel
            return slot.copy_(shard)

    def reduce_as_one(self) -> Callable[[], list[Tensor]]:
        """Reduce the arena with no work per gradient. Nothing is then left to land."""
        assert self.arena is not None
        flat, step = self.arena[: self.used], self.moves[0].steps[0]
        wait = exchange.start_flat(step, flat, CAUSE.op)

        def finish() -> list[Tensor]:
            flat.copy_(wait())
            return []

        return finish


class Reducer:
    """Until a gradient has landed, any use of its target waits for it."""

    def __init__(self) -> None:
        self.filling: dict[Hashable, _Bucket] = {}
        self.sent: dict[Hashable, int] = {}
        self.flying: list[tuple[_Bucket, Callable[[], list[Tensor]]]] = []

    def reduced(self, source: Held, goal: Spec) -> Held:
        """A new tensor that will hold `source` in the layout `goal`."""
        return self._enter(source, goal, None)

    def add(self, source: Held, target: Held) -> None:
        self._enter(source, target._spec, target)

    def _enter(self, source: Held, goal: Spec, target: Held | None) -> Held:
        spec, shard, name = source._spec, source._local, origin.gradient()
        steps = route(spec, goal)
        watch.permit(CAUSE, [(name, steps)])
        if steps and steps[0].kind == "slice":
            spec, shard, steps = steps[0].dst, transfer.local_step(steps[0], shard), steps[1:]
        is_staged = bool(steps) and steps[0].kind == "all_reduce"
        key = exchange.fusion_key(steps[0], shard) if is_staged else None
        nbytes = spec.largest_nbytes
        bucket = _Bucket(nbytes) if nbytes >= LARGE_BYTES else self._with_room(key, nbytes)
        if is_staged:
            shard = bucket.stage(shard, spec)
        elif target is not None:  # the source is not ours, and a later hook may write it
            with _compat.below_autograd():
                shard = buffers.duplicate(shard)
        adds, stays = target is not None, is_staged and len(steps) == 1 and spec.order == goal.order
        if target is None:
            target = holder.new(shard if stays else buffers.blank(goal, shard.device), goal)
        alias.set_pending(target, self.finish)
        bucket.moves.append(transfer.Move(name, shard, steps))
        bucket.jobs.append(_Job(target, adds))
        bucket.nbytes += nbytes
        bucket.holds_memory |= adds or not stays
        if nbytes >= LARGE_BYTES:
            self._launch(bucket)
        return target

    def _with_room(self, key: Hashable, nbytes: int) -> _Bucket:
        bucket, sent = self.filling.get(key), self.sent.get(key, 0)
        if bucket and bucket.nbytes + nbytes <= bucket.capacity:
            return bucket
        if bucket:
            sent = self.sent[key] = sent + bucket.nbytes
            self._launch(self.filling.pop(key))
        # Gradients that wait to be scattered are whole, so they stay a small part of all.
        grown = 4 * sent if key else sent // 16
        capacity = max(min(max(FIRST_BYTES, grown), BUCKET_BYTES), nbytes)
        return self.filling.setdefault(key, _Bucket(capacity))

    def _launch(self, bucket: _Bucket) -> None:
        while any(each.holds_memory for each, _ in self.flying):
            self._land()
        if bucket.holds_memory or watch.observers() or groups.profiling():
            wait = transfer.start(CAUSE, bucket.moves, bucket.arena is not None)
        else:
            wait = bucket.reduce_as_one()
        self.flying.append((bucket, wait))
        bucket.moves = []

    def _land(self) -> None:
        bucket, wait = self.flying.pop(0)
        with _compat.below_autograd():
            for (target, adds), shard in zip(bucket.jobs, wait(), strict=False):
                (Tensor.add_ if adds else Tensor.copy_)(target._local, shard)
        for target, adds in bucket.jobs:
            alias.set_pending(target, None)
            if adds:
                alias.wrote(target, CAUSE.op)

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
