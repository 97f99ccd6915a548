"""`shard_module`: carry out a plan on a module, in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from hyper_dtensor import comm
from hyper_dtensor.layout.mesh_keyword import either_mesh_keyword
from hyper_dtensor.layout.placement import Replicate
from hyper_dtensor.parallel import (
    foreign_wrappers,
    global_factories,
    input_check,
    late_parameters,
    optimizer_state,
    quantized,
    quantized_formats,
)
from hyper_dtensor.parallel.apply import apply, check_ranks_agree, successor
from hyper_dtensor.parallel.fsdp import stand_in
from hyper_dtensor.parallel.local_batches import computing_mesh, on_buffer, with_contract
from hyper_dtensor.parallel.plan_builder import PlanBuilder, Target, flattened, split_further
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.factories import distribute_tensor

M = TypeVar("M", bound=nn.Module)
_building: ContextVar[tuple[DeviceMesh, int | None] | None] = ContextVar("building", default=None)


@either_mesh_keyword
def shard_module(
    module: M | Callable[[], M],
    mesh: DeviceMesh,
    plan: Any = None,
    *,
    src_data_rank: int | None = 0,
    local_batches: bool = False,
) -> M:
    """Shards a module in place, or as a function builds it, and returns it.

    Every rank must call this. The whole plan is checked first, so a bad one changes nothing.
    Parameters and submodules that are assigned later get the plan's layouts too.

    Args:
        module: An `nn.Module`, or a function that builds one. Each parameter is then sharded as
            it is made, so no rank holds the whole model.
        mesh: The mesh to spread it over.
        plan: A dict from name patterns to placements, a plan from `hd.plans`, or a list of those.
            What it doesn't mention is replicated. A key such as "layers.*.mlp:input" or
            "head:output" gives the layout of a submodule's input or output.
        src_data_rank: The position in the mesh of the rank whose values count. With None, each
            rank cuts its own copy.
        local_batches: Whether the model follows DDP's contract along the axes of `data_parallel`
            and `fully_sharded`: each rank passes its own batch and gets its own results, and
            gradients are averaged. Training frameworks need this.

    Raises:
        TypeError: If `module` or `plan` is none of the above.
        ShardingError: If a pattern matches nothing, a layout doesn't fit its tensor, or the ranks'
            modules or plans differ.

    Example:
        >>> model = hd.shard_module(nn.Linear(4, 6), mesh, {"weight": ("tp", None)})
        >>> model.weight.shape, model.weight.to_local().shape
        (torch.Size([6, 4]), torch.Size([3, 4]))
    """
    home, steps = comm.mesh_of(mesh), flattened(plan)
    _hook_registrations()
    is_built_here = callable(module) and not isinstance(module, nn.Module)
    root: Any = _build(module, mesh, src_data_rank) if is_built_here else module
    if not isinstance(root, nn.Module):
        raise TypeError(
            f"module: expected an nn.Module or a function that makes one, not {type(root).__name__}"
        )
    steps = with_contract([each.spelled_out(root, home) for each in steps], root, local_batches)
    with quantized.packed(root):
        builder = PlanBuilder(root, home)
        if is_built_here:
            builder.forget_layouts()
        resolved, target = builder.run(steps), Target(root, home, {})
        del builder  # which would keep the whole tensors alive
        check_ranks_agree(resolved, root, home)
    if computing := computing_mesh(resolved, home):
        input_check.install(root, computing)
    apply(resolved, target, src_data_rank)
    global_factories.watch(root)
    late_parameters.remember(steps, target, src_data_rank)
    return root  # type: ignore[return-value]


def _build(make: Callable[[], Any], mesh: DeviceMesh, source: int | None) -> Any:
    """Call `make` with every parameter spread over all ranks, since its name is not yet known."""
    token = _building.set((mesh, source))
    try:
        with comm.device_of(comm.mesh_of(mesh)):
            return make()
    finally:
        _building.reset(token)


@functools.cache
def _hook_registrations() -> None:
    """The hooks stay, because other threads may be running torch's loop over the hooks."""
    register_module_parameter_registration_hook(_spread)  # type: ignore[arg-type]
    register_module_parameter_registration_hook(late_parameters.on_registration)
    register_module_parameter_registration_hook(stand_in.on_registration)
    register_module_module_registration_hook(late_parameters.on_registration)
    register_module_buffer_registration_hook(on_buffer)  # type: ignore[arg-type]
    optimizer_state.check_each_optimizer()
    input_check.note_optimizer_steps()
    register_module_module_registration_hook(foreign_wrappers.on_registration)
    register_module_module_registration_hook(quantized.guard_adapter)


def _spread(owner: nn.Module, name: str, x: Tensor) -> Tensor | None:
    if (
        not (building := _building.get())
        or isinstance(x, ShardedTensorBase)
        or nn.parameter.is_lazy(x)
    ):
        return None
    if name == "weight" and (packed := quantized.pack(owner, x)) is not None:
        x = packed
    elif quantized.obstacle(name, x) or (
        name == "weight" and quantized_formats.is_4bit_layer(owner)
    ):
        return None  # it is still to be quantized, or else the plan refuses it
    mesh, source = building
    home = comm.mesh_of(mesh)
    placements = split_further([Replicate()] * mesh.ndim, x.shape, home, home.axes)
    return successor(x, distribute_tensor(x.detach(), mesh, placements, src_data_rank=source))
