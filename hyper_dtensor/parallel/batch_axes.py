"""The axes along which ranks have batches of their own, and the mesh that is left for the model."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import comm
from hyper_dtensor.layout.dim import restricted
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec, partial_over
from hyper_dtensor.runtime.aliasing import alias_state, linked_views
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable, moves

_ATTRIBUTE = "_hyper_dtensor_batch_axes"
_CAUSE = Cause("backward", "a gradient ends in its parameter's layout")


@dataclass(frozen=True)
class BatchAxes:
    """`inner` has the axes of `mesh` that are not in `axes`. With None, the model is plain."""

    mesh: Mesh
    axes: tuple[int, ...]
    inner: Mesh | None

    @property
    def count(self) -> int:
        """How many batches there are."""
        return self.mesh.count(self.axes)

    @property
    def index(self) -> int:
        """Which of them is this rank's."""
        return self.mesh.line(self.axes).index(self.mesh.coordinate)

    @property
    def others(self) -> tuple[int, ...]:
        """The axes along which ranks share a batch."""
        return tuple(axis for axis in self.mesh.axes if axis not in self.axes)

    @functools.cached_property
    def across(self) -> Mesh:
        """The mesh of the batch axes."""
        return part_of(self.mesh, self.axes)

    def inside(self, spec: Spec) -> Spec:
        """What the model sees of a tensor with `spec`. That of a plain one is replicated."""
        return _inside(self, spec)

    def alias(self, x: Any) -> Tensor:
        """`x` as the model sees it, in the same memory. The batch axes must not split it."""
        shard = linked_views.share_shard(x)
        if self.inner is None:
            return shard
        found = wrapper.new(shard, self.inside(x._spec))
        alias_state.adopt(found)
        return found

    def averaged(self, grad: Tensor) -> Tensor:
        """The average of the ranks' gradients, with its reduction pending."""
        if grad.requires_grad and torch.is_grad_enabled():
            return _Average.apply(grad, self)
        if grad.layout != torch.strided:
            grad = grad.to_dense()
        if self.inner is None:
            grad = buffers.resolved(moves.gathered(grad, _CAUSE))
            spec = _plain_term(self, grad.shape, grad.stride(), grad.dtype)
        else:
            grad = moves.on_mesh(moves.current(grad, _CAUSE.op), self.inner, _CAUSE)
            spec = _term(self, grad._spec)
        return wrapper.new(buffers.packed(wrapper.local_of(grad), spec), spec)

    def mark(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = comm.this_rank()[_ATTRIBUTE, self.mesh] = self


def part_of(mesh: Mesh, axes: Sequence[int]) -> Mesh:
    if len(axes) == len(mesh.axes):
        return mesh
    return comm.mesh_of(comm.device_mesh_of(mesh)[tuple(mesh.names[axis] for axis in axes)])


def latest(mesh: Mesh) -> BatchAxes | None:
    """Those of the model that was last given local batches on `mesh`."""
    found: BatchAxes | None = comm.this_rank().get((_ATTRIBUTE, mesh))
    return found


def has_sharded_parameters(module: nn.Module) -> bool:
    return any(isinstance(x, ShardedTensorBase) for x in module.parameters())


def mark_of(module: nn.Module) -> BatchAxes | None:
    """None unless `shard_module` was given this very module with `local_batches=True`."""
    found: BatchAxes | None = vars(module).get(_ATTRIBUTE)
    return found


def marked(root: nn.Module) -> Iterator[tuple[nn.Module, BatchAxes]]:
    """The modules in `root` that `shard_module` was given with `local_batches=True`."""
    for module in root.modules():
        if found := mark_of(module):
            yield module, found


@functools.lru_cache(4096)
def _inside(batch: BatchAxes, spec: Spec) -> Spec:
    if batch.inner is None:
        return spec.gathered()
    names = spec.mesh.names
    kept = {
        axis: batch.inner.names.index(name)
        for axis, name in enumerate(names)
        if name in batch.inner.names
    }
    spec = spec.placed(restricted(dim, kept) for dim in spec.dims)
    return spec.lifted(batch.inner, [kept.get(axis, -1) for axis in range(len(names))])


@functools.lru_cache(4096)
def _plain_term(batch: BatchAxes, shape: Any, strides: Any, dtype: torch.dtype) -> Spec:
    spec = Spec.replicated(batch.mesh, shape, strides, dtype).dense()
    return spec.placed(spec.dims, partial_over("avg", batch.axes))


@functools.lru_cache(4096)
def _term(batch: BatchAxes, spec: Spec) -> Spec:
    spec = spec.dense().lifted(batch.mesh, batch.others)
    return spec.placed(spec.dims, tuple(sorted(spec.partial + partial_over("avg", batch.axes))))


class _Average(torch.autograd.Function):
    """For `create_graph`. Each rank gets the whole gradient, which is averaged again later."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, batch: BatchAxes) -> Tensor:
        ctx.batch = batch
        return batch.averaged(grad.clone())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        batch = ctx.batch
        if batch.inner is None:
            return moves.gathered(grad, _CAUSE), None
        goal = batch.inside(wrapper.spec_on(batch.mesh, grad))
        return differentiable.redistribute(grad, goal, _CAUSE), None
