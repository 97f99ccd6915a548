"""Bring each leaf's gradient into the leaf's layout, in buckets that overlap with backward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.plan.route import cost, route
from hyper_dtensor.runtime import alias, boundary, buffers, holder, moves, origin, transfer, watch
from hyper_dtensor.runtime.execute import Runner
from hyper_dtensor.runtime.holder import Held

BUCKET_BYTES = 25 * 2**20
_KEY = "hyper_dtensor.accumulating"
_CAUSE = watch.Cause("backward", "a gradient ends in its parameter's layout")


@contextlib.contextmanager
def accumulating() -> Iterator[None]:
    """A context in which `backward()` leaves gradients unreduced: for all but the last micro-batch.

    The next backward pass outside it reduces the sum. A gradient that is read earlier is right too.
    """
    before = _compat.get_inherited(_KEY)
    _compat.set_inherited(_KEY, True)
    try:
        yield
    finally:
        _compat.set_inherited(_KEY, before)


def watch_leaf(x: Held) -> None:
    is_watched = _finish in _compat.accumulation_hooks(x).values()
    if x.requires_grad and x.is_leaf and not is_watched and not _compat.is_tracing():
        x.register_post_accumulate_grad_hook(_finish)


def keep_plain(x: Tensor) -> None:
    """Give a plain tensor a plain gradient, though it met a sharded one."""
    is_hooked = _to_plain in _compat.gradient_hooks(x).values()
    if torch.is_grad_enabled() and not is_hooked and not _compat.is_tracing():
        x.register_hook(_to_plain)


@torch.utils.hooks.unserializable_hook
def _to_plain(grad: Tensor | None) -> Tensor | None:
    if not isinstance(grad, Held):
        return None
    return boundary.full_tensor(grad, watch.Cause("backward", "a plain tensor's gradient is plain"))


def _finish(leaf: Any) -> None:
    grad, own = leaf.grad, leaf._spec
    if grad is None or _compat.get_inherited(_KEY):
        return
    spec = holder.spec_on(own.mesh, grad)
    if (
        isinstance(grad, Held)
        and spec.mesh is own.mesh
        and spec.dims == own.dims
        and not spec.partial
    ):
        return
    goal = own.reduced.dense()
    source = moves.current(grad, "backward")
    spec = holder.spec_on(own.mesh, source)
    if (
        grad.requires_grad
        or spec.mesh is not own.mesh
        or spec.dtype != own.dtype
        or not cost(spec, goal)
    ):
        leaf.grad = boundary.Redistribute.apply(grad, goal.with_dtype(grad.dtype), _CAUSE)
    else:
        assert isinstance(source, Held)
        target = holder.new(buffers.blank(goal, grad.device), goal)
        _reducer().add(source, target, adds=False)
        leaf.grad = target


def defer(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Take over the `add_` with which autograd adds to an earlier gradient, if this is one."""
    if runner.schema.name != "add_.Tensor" or kwargs.get("alpha", 1) != 1:
        return False
    target, source = args
    if not isinstance(target, Held) or not isinstance(source, Held) or _compat.is_tracing():
        return False
    if (target.shape, target.dtype) != (source.shape, source.dtype) or alias.is_linked(target):
        return False
    if target._spec.partial or not _compat.is_accumulating_into(target):
        return False
    if _compat.get_inherited(_KEY) and source._spec.partial:  # the sum so far becomes a term
        holder.rebind(
            target, moves.copy_as(target, source._spec.with_strides(target.stride()), _CAUSE)
        )
        target.add_(source)
    else:
        _reducer().add(source, target, adds=True)
    return True


class _Job(NamedTuple):
    move: transfer.Move
    target: Held
    adds: bool


class _Reducer:
    """The gradients of one backward pass that are not yet in their targets."""

    def __init__(self) -> None:
        self.waiting: list[_Job] = []
        self.nbytes = 0
        self.flying: list[tuple[list[_Job], Callable[[], list[Tensor]]]] = []

    def add(self, source: Held, target: Held, adds: bool) -> None:
        steps = route(source._spec, target._spec)
        name = origin.gradient()
        watch.permit(_CAUSE, [(name, steps)])
        self.waiting.append(_Job(transfer.Move(name, source._local, steps), target, adds))
        self.nbytes += source._spec.largest_nbytes
        alias.set_pending(target, self.finish)
        if self.nbytes >= BUCKET_BYTES:
            self._land(keep=1)  # which bounds the memory in flight
            self._launch()

    def _launch(self) -> None:
        jobs, self.waiting, self.nbytes = self.waiting, [], 0
        if jobs:
            wait = transfer.start(_CAUSE, [job.move for job in jobs])
            self.flying.append(([job._replace(move=None) for job in jobs], wait))  # type: ignore[arg-type]

    def _land(self, keep: int) -> None:
        while len(self.flying) > keep:
            jobs, wait = self.flying.pop(0)
            with _compat.below_autograd():
                for job, shard in zip(jobs, wait(), strict=True):
                    (Tensor.add_ if job.adds else Tensor.copy_)(job.target._local, shard)
                    alias.set_pending(job.target, None)
                    alias.wrote(job.target, "backward")

    def finish(self) -> None:
        self._launch()
        self._land(keep=0)


_reducers: weakref.WeakValueDictionary[int, _Reducer] = weakref.WeakValueDictionary()


def _reducer() -> _Reducer:
    found = _reducers.get(_compat.backward_id())
    if found is None:
        found = _reducers[_compat.backward_id()] = _Reducer()
        _compat.after_backward(functools.partial(_Reducer.finish, found))
    return found
