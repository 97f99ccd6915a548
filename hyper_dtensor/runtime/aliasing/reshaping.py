"""Guard gradients against `t_`, `resize_` and the other ops that change geometry in place.

After a write, autograd finds a plain view in its base by strides. For a tensor subclass it repeats
the view's ops on the base, which finds other elements once either has changed its geometry.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.spec import same_strides
from hyper_dtensor.runtime import holder
from hyper_dtensor.runtime.aliasing import cells
from hyper_dtensor.runtime.holder import READ, Held


def become(x: Held, other: Held) -> None:
    """Give `x` the memory and geometry of `other`, and from now on check the uses of its views."""
    is_exact = not (x.is_floating_point() or x.is_complex())
    if x._cell and not (
        is_exact or x.is_inference() or _lie_alike(x, other) or _compat.is_tracing()
    ):
        for cell in {x._cell, holder.cell_of(other)} if _compat.is_view(x) else {x._cell}:
            state = cells.state_of(cell)
            # Autograd records this change to a view, and repeats nothing until the next write.
            is_recorded = _compat.is_view(x) and _is_tracked(x)
            is_alone = not state.is_reshaped or state.spared[:1] == (id(x),)
            state.spared = (id(x), _compat.version(x) + 1) if is_recorded and is_alone else ()
            state.is_reshaped = True
            cells.regate(cell)
    holder.rebind(x, other)


def check_use(x: Tensor, is_written: bool = False) -> None:
    """Raise if autograd would send the gradient of `x` to other elements of its base."""
    if not isinstance(x, Held) or not (cell := x._cell) or not cell.gate & READ:
        return
    states = [cells.state_of(each) for each in cells.lineage(cell)]
    marked = [state for state in states if state.is_reshaped]
    if not marked or not _compat.is_view(x) or not (is_written or _is_tracked(x)):
        return
    is_spared = all(state.spared[1:] == (_compat.version(x),) for state in marked)
    if (is_written or not is_spared) and not _lie_alike(x, _compat.repeated_view(x)):
        raise ShardingError(
            "autograd can't follow this view, because its shape or strides, or its base's, were "
            "changed in place. Write x = x.t() for x.t_(), and so on, or take the view again."
        )


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def _lie_alike(x: Tensor, other: Tensor | None) -> bool:
    if other is None or x.shape != other.shape:
        return False
    same_start = x.storage_offset() == other.storage_offset() or not x.numel()
    return same_start and same_strides(x.shape, x.stride(), other.stride())


def _as_view(method: Callable[..., Any], view: Callable[..., Any]) -> Any:
    """A view that only its Python object holds becomes a new view, whose ops autograd knows."""

    @functools.wraps(method)
    def run(self: Held, *args: Any, **kwargs: Any) -> Any:
        is_free = _compat.is_view(self) and not _compat.has_other_owners(self)
        is_own_leaf = is_free and self.requires_grad and self.is_leaf
        if (
            not is_free
            or is_own_leaf
            or self.retains_grad
            or not torch.is_grad_enabled()
            or _compat.is_tracing()
        ):
            return method(self, *args, **kwargs)
        view(self, *args, **kwargs)  # a misuse raises before anything changes
        Tensor.transpose_(self, 0, 0)  # autograd's checks and version, with no change of geometry
        _compat.swap_contents(self, view(self, *args, **kwargs), holder.FIELDS)
        if not self.requires_grad:  # as a changed view, it follows a base that gets a gradient
            torch.autograd.graph.increment_version(self)
        return self

    return run


class Reshaping(Held):
    as_strided_ = _as_view(Tensor.as_strided_, Tensor.as_strided)
    squeeze_ = _as_view(Tensor.squeeze_, Tensor.squeeze)
    swapaxes_ = _as_view(Tensor.swapaxes_, Tensor.swapaxes)
    swapdims_ = _as_view(Tensor.swapdims_, Tensor.swapdims)
    t_ = _as_view(Tensor.t_, Tensor.t)
    transpose_ = _as_view(Tensor.transpose_, Tensor.transpose)
    unsqueeze_ = _as_view(Tensor.unsqueeze_, Tensor.unsqueeze)
