"""Bring each leaf's gradient into the leaf's layout, as backward delivers it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import inherited
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import buckets, grad_routes
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import differentiable, moves

_KEY = "hyper_dtensor.accumulating"
_PLAIN = observers.Cause("backward", "a plain tensor's gradient is plain")
# Attributes of a gradient: that the user set it, and its memory from before `accumulating`.
_PRESET, _HOME = "_is_preset", "_home"


@contextlib.contextmanager
def accumulating() -> Iterator[None]:
    """A context in which `backward()` leaves gradients unreduced.

    Use it for all but the last micro-batch: the next backward pass outside it reduces the sum. A
    `.grad` that is read earlier is right too, but views that were taken of it catch up only then.

    Example:
        >>> weight = hd.ones(1, device_mesh=mesh, requires_grad=True)
        >>> x = hd.ones(4, device_mesh=mesh, placements=("dp",))
        >>> with hd.accumulating():
        ...     (x * weight).sum().backward()
        >>> (x * weight).sum().backward()
        >>> weight.grad
        ShardedTensor(f32[1], value=tensor([8.]))
    """
    with inherited.setting(_KEY, True):
        yield


def is_accumulating() -> bool:
    return bool(inherited.get(_KEY))


def watch_leaf(x: ShardedTensorBase) -> None:
    is_watched = _finish in _compat.accumulation_hooks(x).values()
    if x.requires_grad and x.is_leaf and not is_watched and not _compat.is_tracing():
        x.register_post_accumulate_grad_hook(_finish)
        _compat.put_last_first(_compat.accumulation_hooks(x))  # the user's see the final memory


def fuse_with_products() -> None:
    native.fuse_gradients(may_add_in_place, _finish)


def may_add_in_place(is_final: bool) -> bool:
    """Whether this pass's kernels may add to a gradient that is in its leaf's layout, or is not.

    That rounds in its own way, so a loop that was written for one device doesn't get it.
    """
    return is_accumulating() or (is_final and comm.SCHEDULE in comm.this_rank())


def keep_plain(x: Tensor) -> None:
    """Give a plain tensor a plain gradient, though it met a sharded one."""
    is_hooked = _to_plain in _compat.gradient_hooks(x).values()
    if torch.is_grad_enabled() and not is_hooked:
        x.register_hook(_to_plain)


@torch.utils.hooks.unserializable_hook
def _to_plain(grad: Tensor | None) -> Tensor | None:
    return differentiable.full_tensor(grad, _PLAIN) if isinstance(grad, ShardedTensorBase) else None


def _finish(leaf: Any) -> None:
    if native.takes_gradient(leaf):
        return
    grad, own = leaf.grad, leaf._spec
    if lazy.of(grad) and not grad.requires_grad and _PRESET not in vars(grad):
        wrapper.rebind(grad, moves.copy_as(grad, own.reduced.with_dtype(grad.dtype), buckets.CAUSE))
    if grad is None or inherited.get(_KEY) or _PRESET in (notes := vars(grad)):
        return
    spec = grad._spec if isinstance(grad, ShardedTensorBase) else None
    if spec is None or (spec.mesh, spec.owners) != (own.mesh, own.owners) or grad.requires_grad:
        schedule = comm.this_rank().get(comm.SCHEDULE)
        if spec and spec.owners != own.owners and schedule and schedule.name:
            schedule.postpone(leaf)
        elif grad.layout == torch.strided:
            placed = differentiable.redistribute(grad, own.reduced, buckets.CAUSE)
            _compat.tensor_base.grad.__set__(leaf, placed)
    elif (home := notes.pop(_HOME, None)) is not None and home._spec.dims == own.dims:
        total: Any = moves.current(grad.detach(), "backward")
        wrapper.rebind(grad, home.zero_())
        if own.is_here:
            buckets.reducer().add(total, grad)
    elif spec.partial or spec.dims != own.dims:
        _place(leaf, grad)


def set_grad(leaf: ShardedTensorBase, grad: Tensor | None) -> None:
    """A gradient that the user sets keeps its memory and layout, if others may share it."""
    _compat.tensor_base.grad.__set__(leaf, grad)
    if grad is not None:
        keep_if_shared(grad, grad, leaf._spec)


def keep_if_shared(x: Tensor, memory: Tensor, usual: Spec) -> None:
    """Should `x` be a gradient, let it keep `memory`, which the user gave it."""
    if isinstance(memory, ShardedTensorBase) and not _compat.is_view(memory):
        spec = memory._spec
        if spec.partial or (spec.dims == usual.dims and memory._alias_state is None):
            return
    vars(x)[_PRESET] = True


def _place(leaf: ShardedTensorBase, grad: ShardedTensorBase) -> None:
    source: Any = moves.current(grad, "backward")
    route = _route_of(source._spec, leaf._spec)
    if route.communicates and route.goal.is_here:
        buckets.reducer().place(leaf, grad, source, route)
    elif route.steps or source is not grad:
        wrapper.rebind(grad, moves.copy_as(source, route.goal, buckets.CAUSE))
    else:  # only axes of one rank differ
        spec = grad._spec.placed(route.goal.dims)
        wrapper.rebind(grad, wrapper.view(grad, grad._local, spec, int(grad.storage_offset())))


@functools.lru_cache(4096)
def _route_of(spec: Spec, own: Spec) -> grad_routes.GradRoute:
    return grad_routes.grad_route(spec, own.reduced.dense().with_dtype(spec.dtype))


def defer(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Take over the `add_` with which autograd adds to an earlier gradient, if this is one."""
    if kwargs.get("alpha", 1) != 1:
        return False
    target, source = args
    if not isinstance(target, ShardedTensorBase) or not isinstance(source, ShardedTensorBase):
        return False
    if _compat.is_tracing() or (target.shape, target.dtype) != (source.shape, source.dtype):
        return False
    has_own_values = not alias_state.is_linked(target) and not target._spec.partial
    if not has_own_values:
        return False
    if source._spec.owners != target._spec.owners or not _compat.is_accumulating_into(target):
        return False
    if inherited.get(_KEY) and source._spec.partial and _PRESET not in vars(target):
        vars(target).setdefault(_HOME, target.detach())
        as_term = source._spec.with_strides(target.stride())
        wrapper.rebind(target, moves.copy_as(target, as_term, buckets.CAUSE))
        target.add_(source)
        return True
    if target._spec.is_here:
        buckets.reducer().add(source, target)
    return target._spec.is_here
