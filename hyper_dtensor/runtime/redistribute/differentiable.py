"""The differentiable moves into and out of a layout: `from_local`, `to_local` and `redistribute`.

Each is linear, so its `jvp` is itself, and its `vmap` is itself with one more dim. Under
`torch.func`, only `forward` sees a `ShardedTensor`. All other code gets torch's wrapper around it,
and asks `wrapper.spec_of` for the layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor._compat import transforms
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.dim import Dim, axes_of, whole
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import spec_with
from hyper_dtensor.layout.spec import Partials, Spec
from hyper_dtensor.runtime.aliasing import inplace_geometry, linked_views
from hyper_dtensor.runtime.core import buffers, recorders, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import moves

Copy = Callable[[Any, Spec, Cause], ShardedTensorBase]

_TANGENT = Cause("to_local", "a shard's tangent needs the tensor's layout")
_VMAP = Cause("to_local", "a shard under vmap has the whole batch")


class Redistribute(transforms.Function):
    """A copy in another layout. Its gradient goes back to the first, with no reduction pending."""

    @staticmethod
    def forward(x: Tensor, spec: Spec, cause: Cause, copy: Copy) -> ShardedTensorBase:
        return copy(x, spec, cause)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, ctx.goal, ctx.cause, _ = inputs
        ctx.source = wrapper.spec_of(x)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        cause = ctx.cause._replace(reason="the gradient goes back to the input's layout")
        if ctx.source is None:
            return full_tensor(grad, cause), None, None, None
        return redistribute(grad, ctx.source.reduced, cause), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        is_linear = all(op in ("sum", "avg") for _, op in ctx.goal.partial)
        found = redistribute(tangent, ctx.goal if is_linear else ctx.goal.reduced, ctx.cause)
        return found.clone() if found is tangent else found  # a write must not reach the input's

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, spec: Spec, cause: Cause, copy: Copy) -> Any:
        """The batch stays split as it is, unless `spec` needs those mesh axes."""
        x = x.movedim(dims[0], 0)
        own = wrapper.spec_on(spec.mesh, x)
        is_free = own.mesh is spec.mesh and spec.used_axes.isdisjoint(axes_of(own.dims[0]))
        goal = _batched(spec, own.dims[0] if is_free else whole(len(x)))
        return Redistribute.apply(x, goal, cause, copy), 0


class ToLocal(transforms.Function):
    """`terms` says how the ranks' gradients make up the whole one."""

    @staticmethod
    def forward(x: ShardedTensorBase, terms: Any, is_private: bool) -> Tensor:
        if is_private:
            return x._local.detach()
        shard = linked_views.share_shard(x)
        return shard.view_as(shard)  # autograd then refuses a write that it couldn't track

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        x, ctx.terms, _ = inputs
        ctx.spec = wrapper.spec_of(x)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        # If the shard met a sharded tensor, it counted as replicated.
        grad = full_tensor(grad, Cause("to_local", "a plain tensor's gradient is plain"))
        if ctx.terms is None and (count := _averaged(ctx.spec)) > 1:
            grad = grad * count
        return from_local(grad, ctx.spec.placed(ctx.spec.dims, ctx.terms or ()).dense()), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Any:
        _averaged(ctx.spec)
        return ToLocal.apply(redistribute(tangent, ctx.spec, _TANGENT), None, True)

    @classmethod
    def vmap(cls, info: Any, dims: Any, x: Tensor, terms: Any, is_private: bool) -> Any:
        x = x.movedim(dims[0], 0)
        spec: Any = wrapper.spec_of(x)
        goal = spec.placed((whole(len(x)), *spec.dims[1:]), spec.partial)
        return cls.apply(redistribute(x, goal, _VMAP), terms, is_private), 0


class FromLocal(transforms.Function):
    @staticmethod
    def forward(local: Tensor, spec: Spec) -> ShardedTensorBase:
        return wrapper.new(buffers.packed(buffers.resolved(local.detach()), spec), spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.spec = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        cause = Cause("from_local", "the gradient goes back to the shards", is_explicit=True)
        count = _averaged(ctx.spec)
        shard = to_local(redistribute(grad, ctx.spec.reduced, cause))
        return shard / count if count > 1 else shard, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Any:
        _averaged(ctx.spec)
        cause = Cause("from_local", "a plain tensor's tangent is plain")
        return from_local(full_tensor(tangent, cause), ctx.spec)

    @staticmethod
    def vmap(info: Any, dims: Any, local: Tensor, spec: Spec) -> Any:
        return from_local(local.movedim(dims[0], 0), _batched(spec, whole(info.batch_size))), 0


def _batched(spec: Spec, dim: Dim) -> Spec:
    strides = (max(spec.numel, 1), *spec.dense().strides)
    return Spec(spec.mesh, (dim, *spec.dims), spec.partial, strides, spec.dtype, spec.owners)


def _averaged(spec: Spec) -> int:
    """By how much a term's gradient is smaller than the total's."""
    if others := {op for _, op in spec.partial} - {"sum", "avg"}:
        raise ShardingError(f'the terms of Partial("{others.pop()}") are not differentiable')
    return spec.mesh.count(axis for axis, op in spec.partial if op == "avg")


def is_tracked(x: Tensor) -> bool:
    """Whether autograd, in either mode, or a `torch.func` transform must see a use of `x`."""
    inplace_geometry.check_use(x)
    recorders.refuse_move()
    is_recorded = x.requires_grad and torch.is_grad_enabled()
    is_transformed = transforms.are_active() or transforms.is_legacy_batched(x)
    return is_recorded or is_transformed or transforms.has_tangent(x)


def from_local(local: Tensor, spec: Spec) -> Any:
    return (FromLocal.apply if is_tracked(local) else FromLocal.forward)(local, spec)


def to_local(x: Any, terms: Partials | None = None) -> Tensor:
    if not is_tracked(x):
        return linked_views.share_shard(x)
    return ToLocal.apply(x, terms, False)


def redistribute(x: Tensor, spec: Spec, cause: Cause, copy: Copy = moves.copy_as) -> Any:
    """`x` itself if it has the layout of `spec`, and otherwise a copy that has."""
    own = wrapper.spec_of(x)
    if own and _lies_as(own, spec):
        return x
    return copy_to(x, _of_copy(own or wrapper.spec_on(spec.mesh, x), spec), cause, copy)


def copy_to(x: Tensor, goal: Spec, cause: Cause, copy: Copy) -> Any:
    """`goal` is dense."""
    if copy is moves.copy_as and (found := moves.replay_untracked(x, goal, cause.op)) is not None:
        return found
    return Redistribute.apply(x, goal, cause, copy) if is_tracked(x) else copy(x, goal, cause)


def goal_of(own: Spec, mesh: Mesh, placements: Any) -> Spec | None:
    """The spec of a copy with a user's placements, or None if the tensor has them already."""
    if type(placements) in (list, tuple):
        try:
            return _remembered_goal(own, mesh, tuple(placements))
        except TypeError:  # of an entry that can't be hashed, or one that is raised again below
            pass
    return _goal(own, mesh, placements)


def _goal(own: Spec, mesh: Mesh, placements: Any) -> Spec | None:
    spec = spec_with(mesh, placements, own)
    return None if _lies_as(own, spec) else _of_copy(own, spec)


_remembered_goal = functools.lru_cache(1024)(_goal)


def _lies_as(a: Spec, b: Spec) -> bool:
    return (a.mesh, a.dims, a.partial, a.owners) == (b.mesh, b.dims, b.partial, b.owners)


@functools.lru_cache(1024)
def _of_copy(own: Spec, spec: Spec) -> Spec:
    return Spec(spec.mesh, spec.dims, spec.partial, own.dense().strides, own.dtype, spec.owners)


def full_tensor(x: Tensor, cause: Cause, terms: Partials | None = None) -> Tensor:
    if (spec := wrapper.spec_of(x)) is None or not is_tracked(x):
        return moves.gathered(x, cause)
    gathered = Redistribute.apply(x, spec.gathered(), cause, moves.copy_as)
    return ToLocal.apply(gathered, terms, True)
