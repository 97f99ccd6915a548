"""`local_batches=True`: a last step of a plan, which takes the batch axes away from the model.

Parameters keep their layouts. Every hook is installed on the mesh of the other axes, and layers are
shown their weights there: see fsdp/local_weights.py.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.convert import MAX_DIMS
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import placements_on
from hyper_dtensor.layout.placement import as_placement
from hyper_dtensor.parallel import batch_axes, generation, late_parameters, plans
from hyper_dtensor.parallel.apply import is_replacing, replace_tensors
from hyper_dtensor.parallel.batch_axes import BatchAxes
from hyper_dtensor.parallel.fsdp import hooks
from hyper_dtensor.parallel.plan_builder import (
    Hook,
    PlanBuilder,
    ReadyPlan,
    Redistribute,
    ResolvedPlan,
    SplitBatch,
    Target,
)
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import moves

_BUFFER = Cause("register_buffer", "with local batches a buffer is a rank's own", is_explicit=True)


def with_contract(steps: list[ReadyPlan], root: nn.Module, local_batches: bool) -> list[ReadyPlan]:
    """`steps`, and the one that `local_batches` asks for."""
    if not isinstance(local_batches, bool):
        raise TypeError(f"local_batches: expected True or False, not {local_batches!r}")
    if any(batch_axes.marked(root)):
        raise ShardingError(
            "module: it is sharded with local_batches=True already, wholly or in part. Give one "
            "call of shard_module the whole plan."
        )
    if not local_batches:
        return steps
    splitting = (plans.data_parallel, plans.fully_sharded)
    return [*steps, LocalBatches(tuple(each.axis for each in steps if isinstance(each, splitting)))]


def computing_mesh(plan: ResolvedPlan, mesh: Mesh) -> Mesh | None:
    """The ranks that run one call of the model together. None if this rank does so alone."""
    return next((hook.batch.inner for _, hook in plan.hooks if isinstance(hook, _Mark)), mesh)


@dataclass(frozen=True, repr=False)
class LocalBatches(ReadyPlan):
    """`names` has the axis, or the axes, of each plan that splits the batch."""

    names: tuple[Any, ...]

    priority = 100

    def decide(self, builder: PlanBuilder) -> None:
        batch = self._batch_axes(builder)
        split = tuple((a, d) for a, d in sorted(builder.batch.items()) if a not in batch.axes)
        found = [("", SplitBatch(split))] * bool(split) + builder.hooks
        if not any(isinstance(hook, plans.GatherLayers) for _, hook in found):
            found.append(("", plans.GatherLayers(plans.fully_sharded(), _layers(builder), {})))
        owners = {
            name.rpartition(".")[0]
            for name, x in builder.buffers.items()
            if x in builder.placements
        }
        for name, x in builder.buffers.items():
            if x in builder.placements and _uses(builder.placements[x], batch.axes, batch.mesh):
                raise _refusal(f'the buffer "{name}" is split over', batch)
        builder.batch = {}
        builder.io_hooks = {
            key: (name, _inside(name, hook, batch))
            for key, (name, hook) in builder.io_hooks.items()
        }
        builder.hooks = [(name, _inside(name, hook, batch)) for name, hook in found]
        builder.hooks += [(name, _OwnBuffers(batch)) for name in sorted(owners)]
        builder.hooks.append(("", _Mark(batch)))

    def _batch_axes(self, builder: PlanBuilder) -> BatchAxes:
        if builder.is_update:
            return next(batch for _, batch in batch_axes.marked(builder.root))
        mesh = builder.mesh
        axes = tuple(sorted({axis for each in self.names for axis in builder.axes(each)}))
        others = [axis for axis in mesh.axes if axis not in axes]
        batch = BatchAxes(mesh, axes, None)
        earlier = late_parameters.meshes_of(builder.root)
        if hooks.is_installed(builder.root) or any(
            mesh.names[axis] in each.names for each in earlier for axis in axes
        ):
            raise _refusal("an earlier call of shard_module has", batch)
        is_used = (
            any(_uses(each, others, mesh) for each in builder.placements.values())
            or any(axis in others for axis in builder.batch)
            or builder.io_hooks
            or earlier
        )
        if not is_used or mesh.count(others) == 1:
            return batch
        return BatchAxes(mesh, axes, batch_axes.part_of(mesh, others))


def _layers(builder: PlanBuilder) -> tuple[str, ...]:
    listed = set(hooks.listed_layers(builder.root))
    return tuple(name for name, module in builder.modules.items() if module in listed)


def _uses(placements: Sequence[Any], axes: Collection[int], mesh: Mesh) -> bool:
    return any(not placements[axis].is_replicate() and mesh.shape[axis] > 1 for axis in axes)


def _refusal(what: str, batch: BatchAxes) -> ShardingError:
    return ShardingError(
        f"local_batches: {what} {batch.mesh.name_axes(batch.axes)}. There each rank has a batch of "
        "its own, so only data_parallel and fully_sharded can use it."
    )


def _inside(name: str, hook: Any, batch: BatchAxes) -> Hook:
    """`hook` with its axes counted in the inner mesh."""
    others = batch.others
    if isinstance(hook, plans.GatherLayers):
        return dataclasses.replace(hook, batch=batch)
    if isinstance(hook, SplitBatch):
        hook = SplitBatch(tuple((others.index(axis), dim) for axis, dim in hook.dims))
    elif isinstance(hook, Redistribute):
        hook = dataclasses.replace(hook, placements=_without(batch, hook.placements))
    elif (axis := getattr(hook, "axis", None)) is None:
        return _OnMesh(hook, batch.inner or batch.mesh)
    elif axis in batch.axes:
        raise _refusal(f'the plan has "{name}" communicate over', batch)
    else:
        hook = dataclasses.replace(hook, axis=others.index(axis))
    return _OnMesh(hook, batch.inner)


def _without(batch: BatchAxes, placements: Any) -> Any:
    """An activation's layout, of which the batch axes' part holds already."""
    given = getattr(placements, "placements", placements)
    listed = list(given) if isinstance(given, (tuple, list)) else []
    ndim = MAX_DIMS if any(map(as_placement, listed)) else len(listed)
    by_axis = placements_on(batch.mesh, placements, getattr(placements, "_ndim", None) or ndim)
    return tuple(by_axis[axis] for axis in batch.others)


@dataclass(frozen=True)
class _OnMesh:
    """With no mesh there is nothing for the hook to move."""

    hook: Hook
    mesh: Mesh | None

    def install(self, module: nn.Module, target: Target) -> None:
        if self.mesh:
            self.hook.install(module, target._replace(mesh=self.mesh))


@dataclass(frozen=True)
class _OwnBuffers:
    """Buffers may follow a rank's own batch, as running statistics do, so they leave the mesh."""

    batch: BatchAxes

    def install(self, module: nn.Module, target: Target) -> None:
        own = set(module.buffers(recurse=False))
        if any(map(self._is_outside, own)):
            replace_tensors(target.root, self._moved)

    def _is_outside(self, x: Tensor) -> bool:
        is_buffer = isinstance(x, ShardedTensorBase) and not isinstance(x, nn.Parameter)
        return is_buffer and x._spec.mesh is self.batch.mesh is not self.batch.inner  # type: ignore[attr-defined]

    def _moved(self, name: str, x: Any) -> Tensor:
        if not self._is_outside(x):
            return x
        return x._local if x._spec.is_replicated else self.batch.alias(x)


def on_buffer(owner: nn.Module, name: str, x: Any) -> Tensor | None:
    """Torch calls this before it assigns a buffer. One made from a weight leaves the mesh too."""
    if torch.compiler.is_compiling() or not isinstance(x, ShardedTensorBase) or is_replacing.get():
        return None
    for batch in map(batch_axes.mark_of, late_parameters.roots_of(owner)):
        if batch and x._spec.mesh is batch.mesh is not batch.inner:
            own = moves.copy_as(x.detach(), batch.inside(x._spec), _BUFFER)
            return own if batch.inner else own._local
    return None


@dataclass(frozen=True)
class _Mark:
    batch: BatchAxes

    def install(self, module: nn.Module, target: Target) -> None:
        self.batch.mark(module)
        for each in module.modules():
            generation.install(each, self.batch)
