"""Keep gradients right after `t_`, `squeeze_` and the other ops that change geometry in place.

Autograd finds a plain view in its base by strides. For a tensor subclass it repeats the view's ops
on the base, which finds other elements once either of the two has changed its geometry.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.runtime import holder
from hyper_dtensor.runtime.aliasing import cells
from hyper_dtensor.runtime.holder import Held


def _as_view(method: Callable[..., Any], view: Callable[..., Any]) -> Any:
    """Where it can, the object becomes a new view, and the old tensor lives on as its base."""
    in_place = _in_place(method)

    @functools.wraps(method)
    def run(self: Held, *args: Any, **kwargs: Any) -> Any:
        if not _is_at_risk(self):
            return method(self, *args, **kwargs)
        is_view = _compat.is_view(self)
        if not self.requires_grad and not (is_view and torch.is_grad_enabled()):
            return in_place(self, *args, **kwargs)
        view(self, *args, **kwargs)  # a misuse raises before anything changes
        if self.retains_grad or not torch.is_grad_enabled():
            return in_place(self, *args, **kwargs) if is_view else _refuse()
        Tensor.transpose_(self, 0, 0)  # autograd's checks and version, with no change of geometry
        _compat.swap_contents(self, view(self, *args, **kwargs), holder.FIELDS)
        if not self.requires_grad:  # as a changed view, it follows a base that gets a gradient
            torch.autograd.graph.increment_version(self)
        return self

    return run


def _in_place(method: Callable[..., Any]) -> Any:
    """This is right until autograd takes an interest, which is then refused."""

    @functools.wraps(method)
    def run(self: Held, *args: Any, **kwargs: Any) -> Any:
        if not _is_at_risk(self):
            return method(self, *args, **kwargs)
        old, geometry = holder.cell_of(self), _geometry(self)
        method(self, *args, **kwargs)
        if _geometry(self) != geometry:
            for cell in (old, holder.cell_of(self)):
                cells.mark_reshaped(cell)
        return self

    return run


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def _is_at_risk(x: Tensor) -> bool:
    if x.is_inference() or not (x.is_floating_point() or x.is_complex()) or _compat.is_tracing():
        return False
    return _compat.is_view(x) or _compat.has_other_owners(x)


def check_new_leaf(x: Held, requires_grad: bool) -> None:
    is_new = requires_grad and not x.requires_grad
    if is_new and cells.is_reshaped(x) and not _compat.is_view(x) and _compat.has_other_owners(x):
        _refuse()


def check_write(targets: Iterable[Tensor], operands: Iterable[Tensor]) -> None:
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    if is_tracked and any(map(cells.is_reshaped, targets)):
        _refuse()


def _refuse() -> NoReturn:
    raise ShardingError(
        "autograd can't follow the views of this tensor once its shape or strides, or theirs, are "
        "changed in place. Write x = x.t() for x.t_(), and so on, or clone() it."
    )


class Reshaping(Held):
    as_strided_ = _as_view(Tensor.as_strided_, Tensor.as_strided)
    squeeze_ = _as_view(Tensor.squeeze_, Tensor.squeeze)
    swapaxes_ = _as_view(Tensor.swapaxes_, Tensor.swapaxes)
    swapdims_ = _as_view(Tensor.swapdims_, Tensor.swapdims)
    t_ = _as_view(Tensor.t_, Tensor.t)
    transpose_ = _as_view(Tensor.transpose_, Tensor.transpose)
    unsqueeze_ = _as_view(Tensor.unsqueeze_, Tensor.unsqueeze)
    resize_ = _in_place(Tensor.resize_)
    resize_as_ = _in_place(Tensor.resize_as_)
    set_ = _in_place(Tensor.set_)
