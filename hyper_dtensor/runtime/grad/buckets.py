"""Reduce one backward pass's gradients in few collectives, which overlap with the rest of it.

A wait stalls the stream that computes, so it is put off for as long as memory allows.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import groups
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.aliasing import alias_state, linked_views
from hyper_dtensor.runtime.collectives import eager, launch, local_steps, transfer
from hyper_dtensor.runtime.core import buffers, streams, wrapper
from hyper_dtensor.runtime.core.wrapper import AliasState, ShardedTensorBase
from hyper_dtensor.runtime.grad import buffer_pool, grad_routes
from hyper_dtensor.runtime.grad.grad_routes import GradRoute
from hyper_dtensor.runtime.observe import observers, provenance

LEAST_BYTES = 2**18  # a smaller bucket would cost more in latency than it hides
FIRST_BYTES = 2 * 2**20  # what a bucket holds until more turns out to be needed
BUCKET_BYTES = 25 * 2**20
LARGE_BYTES = 4 * 2**20
CAUSE = observers.Cause("backward", "a gradient ends in its parameter's layout")


class _Terms(NamedTuple):
    """On which native code may fill the rest of a bucket: see native/csrc/bucket_filler.h."""

    buffer: Tensor
    used: int
    room: int  # in bytes
    key: Hashable
    wait: Callable[[], None]
    slot_of: Callable[[Spec], grad_routes.Slot | None] = grad_routes.slot_of


class _Lane(NamedTuple):
    """What the gradients in one bucket share. A collective waits only for its own stream."""

    buffer: Hashable
    stream: torch.Stream | None


def _travels_alone(route: GradRoute) -> bool:
    """Packing a large gradient would cost a copy, which one for an all-reduce takes anyway."""
    return route.nbytes >= (BUCKET_BYTES if route.buffer_key else LARGE_BYTES)


def _in_place_bytes(expected: int | None, sent: int) -> int:
    """A model that would fit in one bucket takes two, so that the first travels during backward."""
    if expected is None:
        return BUCKET_BYTES if sent else 4 * LEAST_BYTES
    if sent >= expected or expected < 2 * LEAST_BYTES:
        return BUCKET_BYTES
    return expected - sent if sent else expected * 2 // 3


class _Job(NamedTuple):
    name: str
    route: GradRoute
    memory: Tensor  # where the result goes
    adds: bool = False  # to an earlier gradient that is there


@dataclass
class _Bucket:
    """Sizes are those of the largest shards, so that all ranks fill their buckets alike.

    Gradients that need an all-reduce are copied into `buffer` as they come and are reduced there.
    If that is all they need, they stay there as the leaves' `.grad`.
    """

    capacity: int
    producer: streams.Producer
    nbytes: int = 0
    jobs: list[_Job] = field(default_factory=list)
    shards: list[Tensor] = field(default_factory=list)  # one for each job, unless in flight
    wait: Callable[[], list[Tensor]] = list
    buffer: Tensor | None = None
    used: int = 0  # elements of the buffer
    holds_memory: bool = False  # that landing frees
    pool: buffer_pool.Pool | None = None
    filler: Any = None  # the native one that is open
    filled: list[tuple[int, Any]] = field(default_factory=list)  # closed ones, by place in `jobs`

    def stage(self, shard: Tensor, route: GradRoute) -> Tensor:
        spec = route.queued
        with _compat.below_autograd():
            if self.buffer is None and self.pool:
                self.buffer = self.pool.take(shard.dtype, self.capacity // shard.itemsize)
            if self.buffer is None or self.buffer.nbytes < self.nbytes:
                small = shard.new_empty(0) if self.buffer is None else self.buffer
                self.buffer = self._grown(small)
            slot = self.buffer.as_strided(spec.local_shape, spec.local_strides, self.used)
            self._occupy(spec)
            if route.divisor > 1:
                return torch.div(shard, route.divisor, out=slot)
            return slot.copy_(shard)

    def _occupy(self, spec: Spec) -> None:
        """The gap up to the next slot is sent too, and a backend may check it for NaN."""
        gap, self.used = self.used + spec.local_numel, self.used + grad_routes.length(spec)
        if gap < self.used:
            assert self.buffer is not None
            with _compat.below_autograd(), self.producer.resumed():
                self.buffer[gap : self.used].zero_()

    def _grown(self, buffer: Tensor) -> Tensor:
        """In place, so that its views move along."""
        size = FIRST_BYTES if self.nbytes <= FIRST_BYTES < self.capacity else self.capacity
        buffer.resize_(size // buffer.itemsize)
        if self.pool and size == self.capacity > FIRST_BYTES:
            self.pool.keep(buffer)
        return buffer

    def close_filler(self) -> list[Any]:
        """The filler that was open, unless it has taken nothing."""
        if (filler := self.filler) is None:
            return []
        assert self.buffer is not None
        self.filler, (self.used, room) = None, filler.close()
        self.nbytes = self.buffer.nbytes - room
        if not len(filler):
            return []
        self.filled.append((len(self.jobs), filler))
        return [filler]

    def list_filled(self) -> None:
        """Give the gradients that native code has staged their jobs, which most never need."""
        while self.filled:
            at, filler = self.filled.pop()
            found = filler.gradients()
            self.shards[at:at] = [shard for _, shard in found]
            self.jobs[at:at] = [
                _Job(provenance.GRADIENT, grad_routes.grad_route(spec, spec.reduced), shard)
                for spec, shard in found
            ]

    def start(self, stage: int) -> None:
        """Take each gradient through that stage of its route."""
        if self.holds_memory or observers.active() or groups.profiling():
            self.list_filled()
        shards, self.shards, self.filled = self.shards, [], []
        with self.producer.resumed():
            if not self.holds_memory:
                self.wait = self._reduce_buffer()
                return
            moves = [
                transfer.Move(name, shard, route.stages[stage] if stage < len(route.stages) else ())
                for (name, route, _, _), shard in zip(self.jobs, shards, strict=True)
            ]
            self.wait = transfer.start(CAUSE, moves, stage > 0 or self.buffer is not None)

    def _reduce_buffer(self) -> Callable[[], list[Tensor]]:
        """With no work per gradient. Nothing is then left to land."""
        assert self.buffer is not None
        flat, named = self.buffer[: self.used], [(j.name, j.route.stages[0][0]) for j in self.jobs]
        wait = launch.start_flat(named[0][1], flat, eager.announce(CAUSE, named))

        def finish() -> list[Tensor]:
            if (total := wait()) is not flat:
                buffers.assign(flat, total)
            return []

        return finish

    def end(self, stage: int) -> bool:
        """Wait for that stage. If it was the last, land the gradients and return True."""
        with self.producer.resumed(), _compat.below_autograd():
            self.shards, self.wait = self.wait(), list
            if self.holds_memory and any(stage + 1 < len(job.route.stages) for job in self.jobs):
                return False
            for job, shard in zip(self.jobs, self.shards, strict=False):
                (Tensor.add_ if job.adds else Tensor.copy_)(job.memory, shard)
        return True


class Reducer:
    """Until it finishes, any use of a gradient that it has taken waits for it.

    A bucket that holds memory stays in flight until `window` bytes have followed it. So each
    stage holds at most the window and one bucket.
    """

    def __init__(self) -> None:
        self.is_watched = bool(observers.active())
        self.is_open = True  # its pass is still running
        self.window = 0
        self.thread, self.over = threading.get_ident(), threading.Event()
        # The bytes that the last pass through each model reduced in place.
        self.totals: dict[Hashable, int] = comm.this_rank().setdefault("reduced bytes", {})
        # How many have ended on each mesh. Ranks may differ in other meshes, and in failed passes.
        self.passes: dict[Mesh, int] = comm.this_rank().setdefault("backward passes", {})
        self.meshes: set[Mesh] = set()  # of its gradients
        self.landed = 0  # gradients
        self.filling: dict[_Lane, _Bucket] = {}
        self.sent: dict[_Lane, int] = {}
        self.firsts: dict[_Lane, Spec] = {}  # the first gradient's, which tells models apart
        self.flying: dict[int, deque[_Bucket]] = defaultdict(deque)  # by stage
        self.in_place: deque[_Bucket] = deque()  # in flight too, at no cost in memory
        self.awaited: list[AliasState] = []
        self.fillers: list[Any] = []  # the closed ones, whose gradients are awaited too
        self.streams: dict[torch.Stream | None, None] = {}  # on which gradients land

    def place(
        self,
        leaf: ShardedTensorBase,
        grad: ShardedTensorBase,
        source: ShardedTensorBase,
        route: GradRoute,
    ) -> None:
        """Give `grad` new memory, which will hold `source` in the layout `route.goal`."""
        bucket, shard = self._enter(source, route, leaf if route.stays else None)
        memory = shard if route.stays else buffers.blank(route.goal, shard.device)
        self._queue(bucket, route, shard, memory, wrapper.refill(grad, memory, route.goal))
        if route.stays and not _travels_alone(route) and not self.is_watched:
            assert bucket.buffer is not None
            room = bucket.buffer.nbytes - bucket.nbytes
            key = grad_routes.interned(route.buffer_key)
            terms = _Terms(bucket.buffer, bucket.used, room, key, self.finish)
            bucket.filler = native.filler(terms)

    def add(self, source: ShardedTensorBase, target: ShardedTensorBase) -> None:
        found = grad_routes.grad_route(source._spec, target._spec)
        bucket, shard = self._enter(source, found)
        if not found.buffer_key:  # the source is not ours, and a later hook may write it
            with _compat.below_autograd():
                shard = buffers.duplicate(shard)
        linked_views.propagate_write(target, CAUSE.op)  # those who look again will wait for it
        self._queue(bucket, found, shard, target._local, wrapper.alias_state_of(target), adds=True)

    def _enter(
        self, source: ShardedTensorBase, route: GradRoute, leaf: ShardedTensorBase | None = None
    ) -> tuple[_Bucket, Tensor]:
        if self.is_watched:
            observers.permit(CAUSE, [(provenance.gradient(), route.steps)])
        shard = local_steps.take(route.cut, source._local) if route.cut else source._local
        nbytes, stream = route.nbytes, streams.current(shard.device)
        self.streams[stream] = None
        self.meshes.add(route.goal.mesh)
        if stream is not None:  # autograd does this only for the wrapper, which has no memory
            source._local.record_stream(stream)
        if _travels_alone(route):
            bucket = _Bucket(nbytes, streams.Producer(stream))
        else:
            bucket = self._with_room(_Lane(route.buffer_key, stream), route)
        bucket.nbytes += nbytes
        if leaf is not None and bucket.buffer is None and shard.is_cpu:
            bucket.pool = buffer_pool.pool_for(leaf)
        return bucket, bucket.stage(shard, route) if route.buffer_key else shard

    def _queue(
        self,
        bucket: _Bucket,
        route: GradRoute,
        shard: Tensor,
        to: Tensor,
        state: AliasState,
        adds: bool = False,
    ) -> None:
        alias_state.set_wait(state, self.finish)
        self.awaited.append(state)
        name = provenance.gradient() if self.is_watched else provenance.GRADIENT
        bucket.jobs.append(_Job(name, route, to, adds))
        bucket.shards.append(shard)
        bucket.holds_memory |= adds or not route.stays
        if _travels_alone(route):
            self._launch(bucket)
        elif not route.buffer_key and bucket.nbytes == bucket.capacity:  # as a whole layer fills it
            self._send(_Lane(None, bucket.producer.stream))

    def _send(self, key: _Lane) -> None:
        bucket = self.filling.pop(key)
        self.fillers += bucket.close_filler()
        self.sent[key] = self.sent.get(key, 0) + bucket.nbytes
        self._launch(bucket)

    def _with_room(self, key: _Lane, route: GradRoute) -> _Bucket:
        nbytes = route.nbytes
        if bucket := self.filling.get(key):
            self.fillers += bucket.close_filler()
            if bucket.nbytes + nbytes <= bucket.capacity:
                return bucket
            self._send(key)
        # Gradients that wait to be scattered are whole, so they stay a small part of all.
        wanted = max(FIRST_BYTES, self.sent.get(key, 0) // 16)
        if key.buffer:
            first = self.firsts.setdefault(key, route.goal)
            wanted = _in_place_bytes(self.totals.get((key.buffer, first)), self.sent.get(key, 0))
        if self.window and not key.buffer:
            wanted = min(wanted, max(LEAST_BYTES, self.window))
        bucket = _Bucket(max(min(wanted, BUCKET_BYTES), nbytes), streams.Producer(key.stream))
        return self.filling.setdefault(key, bucket)

    def _launch(self, bucket: _Bucket, stage: int = 0) -> None:
        queue = self.flying[stage] if bucket.holds_memory else self.in_place
        # Gloo scatters by all-to-all, so a bucket receives as many bytes as it sends.
        room = (self.window // 2 if bucket.jobs[0].memory.is_cpu else self.window) - bucket.nbytes
        while bucket.holds_memory and queue and sum(e.nbytes for e in list(queue)[1:]) >= room:
            self._advance(stage)
        bucket.start(stage)
        queue.append(bucket)

    def _advance(self, stage: int) -> None:
        bucket = self.flying[stage].popleft()
        if not bucket.end(stage):
            self._launch(bucket, stage + 1)

    def finish(self) -> None:
        for key in list(self.filling):
            self._send(key)
        while stages := [stage for stage, queue in self.flying.items() if queue]:
            self._advance(min(stages))
        while self.in_place:
            self.in_place.popleft().end(0)
        for stream in self.streams:
            streams.Producer(stream).acquire()
        self.landed = self._count()
        while self.fillers:
            self.awaited += self.fillers.pop().end_waits()
        while self.awaited:
            alias_state.set_wait(self.awaited.pop(), None)

    def _count(self) -> int:
        return self.landed + len(self.awaited) + sum(map(len, self.fillers))

    def finish_pass(self) -> None:
        self.finish()
        for key, first in self.firsts.items():
            self.totals[key.buffer, first] = self.sent.get(key, 0)
        for mesh in self.meshes:
            self.passes[mesh] = self.passes.get(mesh, 0) + 1
        self.over.set()

    def finish_for_one_rank(self, grad: ShardedTensorBase) -> None:
        """For a read that other ranks may not make, and so may start no collective by itself."""
        if _compat.backward_id() < 0 and threading.get_ident() != self.thread:
            if self.over.wait(comm.DEFAULT_TIMEOUT.total_seconds()):
                return None
        else:
            for bucket in self.filling.values():
                self.fillers += bucket.close_filler()
            place = self.passes.get(grad._spec.mesh, 0), self._count()
            if comm.roll_call(grad._spec.mesh, f"to_local() of a gradient {place}"):
                return self.finish()
        raise ShardingError(
            "this gradient is not reduced yet, and not every rank is asking for it. Call "
            "to_local() after backward(), or from the same hook on every rank."
        )

    def let_go(self) -> None:
        """After a pass that failed, live only as long as a gradient that may still be read."""
        self.is_open = False
        for bucket in self.filling.values():
            bucket.close_filler()
            bucket.list_filled()  # a filler holds this object where no garbage collector looks
        self.awaited.clear()
        self.fillers.clear()
        self.over.set()


_reducers: weakref.WeakValueDictionary[int, Reducer] = weakref.WeakValueDictionary()


def reducer() -> Reducer:
    """The one of the running backward pass, which finishes with it."""
    found = _reducers.get(_compat.backward_id())
    if found is None:
        found = _reducers[_compat.backward_id()] = Reducer()
        _compat.after_backward(callback := found.finish_pass)
        weakref.finalize(callback, found.let_go)  # autograd drops it uncalled if the pass fails
    return found


def before_local_read(x: ShardedTensorBase) -> None:
    """One rank alone may call `to_local()`, also while backward is reducing gradients."""
    owner = getattr(x._alias_state and x._alias_state.wait, "__self__", None)
    if isinstance(owner, Reducer) and not owner.over.is_set():
        owner.finish_for_one_rank(x)


def join(backward_id: int) -> None:
    """Leave this pass's gradients to the one that it runs in, as a reentrant checkpoint's does."""
    if (outer := _reducers.get(backward_id)) and outer.is_open:
        _reducers.setdefault(_compat.backward_id(), outer)
