"""Bring a stage's inputs to it, and the gradients of its outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor._compat import transforms
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Owners
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import leaf_hooks
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable, moves, owners

INPUT = Cause("pipeline", "another stage needs it", is_explicit=True)
GRADIENT = Cause("pipeline", "the gradient goes back to its stage", is_explicit=True)


@dataclass(frozen=True)
class Site:
    """The ranks at one position of a mesh axis."""

    mesh: Mesh
    axis: int
    rank: int

    @cached_property
    def owners(self) -> Owners:
        return ((self.axis, self.rank),)

    @cached_property
    def is_here(self) -> bool:
        return self.mesh.coordinate[self.axis] == self.rank


def owner_of(x: Any, axis_name: str) -> int | None:
    """By name, since with local batches a parameter is on another mesh than its layer."""
    for axis, rank in x._spec.owners if isinstance(x, ShardedTensorBase) else ():
        if x._spec.mesh.names[axis] == axis_name:
            return int(rank)
    return None


def copy_at(x: Tensor, site: Site, cause: Cause) -> ShardedTensorBase:
    """A new tensor object. An input's copy is sent only once."""
    (copy,) = owners.sent([moves.on_mesh(x, site.mesh, cause)], site.owners, cause, cause is INPUT)
    return wrapper.view(copy, copy._local, copy._spec, 0)


def brought(x: Tensor, site: Site, cause: Cause) -> Tensor:
    if not differentiable.is_tracked(x):
        return copy_at(x, site, cause)
    if not isinstance(x, ShardedTensorBase):
        leaf_hooks.keep_plain(x)
    elif native.extension and not transforms.may_be_present():
        with torch.no_grad():
            copy = copy_at(x, site, cause)
        native.extension.pass_gradient_to(x, copy)
        return copy
    found: Tensor = _Bring.apply(x, site, cause)
    return found


class _Bring(transforms.Function):
    """Its gradient stays where it is. The stage that needs it fetches it when its turn has come."""

    @staticmethod
    def forward(x: Tensor, site: Site, cause: Cause) -> Tensor:
        return copy_at(x, site, cause)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.site = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        return brought(tangent, ctx.site, GRADIENT)


def lent(x: Tensor, leaf: Tensor, is_scheduled: Callable[[], bool]) -> Tensor:
    """`leaf` is a copy of `x`, and takes its gradient in the schedule's own backward pass."""
    found: Tensor = _Lend.apply(x, leaf, is_scheduled)
    return found


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, leaf: Tensor, is_scheduled: Callable[[], bool]) -> Tensor:
        ctx.is_scheduled = is_scheduled
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return (None, grad, None) if ctx.is_scheduled() else (grad, None, None)


def gradient_at(site: Site, grad: Any) -> Any:
    is_away = isinstance(grad, ShardedTensorBase) and not owners.is_at(grad._spec, site.owners)
    return brought(grad, site, GRADIENT) if is_away and grad._spec.mesh is site.mesh else grad


def pass_gradient(site: Site, grad: Any) -> None:
    """This rank's part in `gradient_at` another's site. Most ranks only note the message."""
    is_ours = isinstance(grad, ShardedTensorBase) and grad._spec.mesh is site.mesh
    if not (is_ours and not grad.requires_grad and owners.passes_by(grad, site.owners)):
        gradient_at(site, grad)
