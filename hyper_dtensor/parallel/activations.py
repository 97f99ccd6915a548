"""Bring activations into a layout: a dict's, tensor parallelism's, or that of a split batch."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import symbolic, transforms
from hyper_dtensor._compat.opaque_calls import Opaque, in_graph
from hyper_dtensor.layout import convert
from hyper_dtensor.layout.dim import axes_of, nested, restricted
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import placements_on, spec_with
from hyper_dtensor.layout.placement import as_placement
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.parallel import column_overlap
from hyper_dtensor.parallel.io_hooks import SubstitutingHook
from hyper_dtensor.parallel.patterns import blaming
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.containers import is_strided, tensors_in
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable

_COLUMNS = Cause("tensor_parallel", "column layers read all of it", is_explicit=True)
_ROWS = Cause("tensor_parallel", "a row layer made it", is_explicit=True)
_BATCH = Cause("data_parallel", "the batch is split", is_explicit=True)


def spec_within(mesh: Mesh, x: Tensor) -> Spec:
    """The layout of `x` on `mesh`. A plain tensor, or one on another mesh, counts as replicated."""
    spec = wrapper.spec_on(mesh, x)
    if spec.mesh is mesh:
        return spec
    if (axes := spec.mesh.axes_within(mesh)) is not None:
        return spec.lifted(mesh, axes)
    return Spec.replicated(mesh, spec.shape, spec.strides, spec.dtype)


@functools.lru_cache(1024)
def along(spec: Spec, axis: int, dim: int | None) -> Spec:
    """`spec` with `axis` splitting `dim`, or nothing. The other axes do what they did."""
    if dim is not None and axis in axes_of(spec.dims[dim]):
        return spec
    others = set(spec.mesh.axes) - {axis}
    dims = [restricted(each, others) for each in spec.dims]
    if dim is not None:
        dims[dim] = nested(dims[dim], axis, spec.mesh.shape[axis])
    return spec.placed(dims, tuple(entry for entry in spec.partial if entry[0] != axis))


@dataclasses.dataclass
class ToLayout(Opaque):
    """A layout for all mesh axes. `subject` is its key in the plan."""

    subject: str
    mesh: Mesh
    placements: Any

    @staticmethod
    def check(subject: str, mesh: Mesh, placements: Any) -> None:
        """All that can be checked with no tensor."""
        given = getattr(placements, "placements", placements)
        listed = list(given) if isinstance(given, (tuple, list)) else []
        by_axis = any(map(as_placement, listed))
        ndim = getattr(placements, "_ndim", None) or convert.MAX_DIMS
        with blaming(f'"{subject}"'):
            placements_on(mesh, placements, ndim if by_axis else len(listed))

    @in_graph
    def move(self, x: Tensor) -> Tensor:
        if x.is_nested:  # it has no shape to lay out
            return x
        with blaming(f'"{self.subject}" on shape {list(x.shape)}'):
            goal = spec_with(self.mesh, self.placements, x)
        cause = Cause("shard_module", f'the plan has "{self.subject}"', is_explicit=True)
        moved: Tensor = differentiable.redistribute(x, goal, cause)
        return moved


@dataclasses.dataclass(eq=False)
class TensorParallelBlock(Opaque):
    """The two ends of the stretches that tensor parallelism splits over `axis`."""

    mesh: Mesh
    axis: int
    sequence_dim: int | None = None  # what `axis` splits outside them
    _last: tuple[Any, ...] = ()
    _layer: nn.Module | None = None  # the column layer that is being called
    _overlap: column_overlap.Overlap | None = None

    def before_column(self, layer: nn.Module, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._layer = layer
        return self.enter(x)

    def after_column(self, layer: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        overlap, self._layer, self._overlap = self._overlap, None, None
        return overlap.adopt(layer, args[0], output) if overlap and args else None

    @in_graph
    def enter(self, x: Tensor) -> Tensor:
        """Column layers that read one tensor share its gather, and its gradient's reduction."""
        if not isinstance(x, ShardedTensorBase) or transforms.are_active():
            # A transform's wrappers must not outlive it.
            return x if wrapper.spec_of(x) is None else self._whole(x)
        if self._last[:1] != ((identity := _identity(x)),):
            self._last = (identity, x, self._whole_with_overlap(x))
            if _compat.backward_id() >= 0:  # a recomputation may stop before the row layer
                _compat.after_backward(self.forget)
        whole: Tensor = self._last[2]
        return whole

    def _whole_with_overlap(self, x: ShardedTensorBase) -> Tensor:
        if self._layer is None or not column_overlap.applies(self._layer, x):
            return self._whole(x)
        mesh, axis, own = self.mesh, self.axis, x._spec
        goal = along(spec_within(mesh, x), axis, None)
        is_whole = (own.mesh, own.dims, own.partial) == (mesh, goal.dims, goal.partial)

        def home(grad: Tensor) -> Spec:
            return along(spec_within(mesh, grad), axis, None) if is_whole else own.reduced

        self._overlap = column_overlap.Overlap(self._layer, x, goal, home, _COLUMNS)
        whole: Tensor = self._overlap.whole
        return whole

    def _whole(self, x: Tensor) -> Tensor:
        goal = along(spec_within(self.mesh, x), self.axis, None)
        whole: Tensor = differentiable.redistribute(x, goal, _COLUMNS)
        if whole is x and x.requires_grad and torch.is_grad_enabled():
            whole = _ReduceGradient.apply(x, self)
        return whole

    @in_graph
    def leave(self, x: Tensor) -> Tensor:
        self._last = ()
        if x.is_nested:
            return x
        dim = self.sequence_dim
        if dim is not None:  # with the tokens flattened, it is dim 0
            dim = min(dim, x.ndim - 2) if x.ndim > 1 else None
        goal = along(spec_within(self.mesh, x), self.axis, dim)
        moved: Tensor = differentiable.redistribute(x, goal, _ROWS)
        return moved

    def forget(self, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._last, self._layer, self._overlap = (), None, None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": (), "_layer": None, "_overlap": None}


def _identity(x: ShardedTensorBase) -> tuple[Any, ...]:
    """All that must stay the same for a gather of `x` to be used again."""
    values = wrapper.alias_state_of(x), id(x._spec), symbolic.offset_of(x), alias_state.writes_to(x)
    tracking = _compat.version(x), x.requires_grad, x.grad_fn, torch.is_grad_enabled()
    return id(x), values, tracking


class _ReduceGradient(transforms.Function):
    @staticmethod
    def forward(x: Tensor, block: TensorParallelBlock) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mesh, ctx.axis = inputs[1].mesh, inputs[1].axis

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Any:
        return tangent.view_as(tangent)

    @staticmethod
    def vmap(info: Any, dims: Any, x: Tensor, block: TensorParallelBlock) -> Any:
        return x.view_as(x), dims[0]  # the vmapped dim may be split over the block's axis

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        goal = along(spec_within(ctx.mesh, grad), ctx.axis, None)
        return differentiable.redistribute(grad, goal, _COLUMNS), None


@dataclasses.dataclass(eq=False)
class BatchSplitter(SubstitutingHook, Opaque):
    """`dims` pairs mesh axes with the dims of the arguments that they split."""

    mesh: Mesh
    dims: tuple[tuple[int, int], ...]

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        given = (*args, *kwargs.values())
        tensors = tensors_in(given)
        if not torch.compiler.is_compiling() and all(map(self._is_split, tensors)):
            return self.substitute_nothing()
        tensors = [x for x in tensors if is_strided(x)]
        batch = [x for x in tensors if x.ndim][:1]
        found = self.substitute(
            lambda x: self._split(batch[0], x) if batch and is_strided(x) else x, given
        )
        return found[: len(args)], dict(zip(kwargs, found[len(args) :], strict=True))

    def _is_split(self, x: Tensor) -> bool:
        spec = x._spec if isinstance(x, ShardedTensorBase) else None
        return bool(spec and spec.mesh is self.mesh and spec.sharded_axes >= dict(self.dims).keys())

    @in_graph
    def _split(self, batch: Tensor, x: Tensor) -> Tensor:
        goal = own = spec_within(self.mesh, x)
        for axis, dim in self.dims:
            is_like_batch = dim < min(x.ndim, batch.ndim) and x.shape[dim] == batch.shape[dim]
            if is_like_batch and axis not in own.sharded_axes and axis not in dict(own.partial):
                goal = along(goal, axis, dim)
        moved: Tensor = x if goal is own else differentiable.redistribute(x, goal, _BATCH)
        return moved
