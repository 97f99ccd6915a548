"""`shard_module`: carry out a plan on a module, in place."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_dtensor import comm
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.named import placements_on, resolve
from hyper_dtensor.nn import activations, patterns
from hyper_dtensor.nn.draft import Draft, ReadyPlan, blaming
from hyper_dtensor.runtime.create import distribute_tensor

M = TypeVar("M", bound=nn.Module)


def shard_module(
    module: M, mesh: DeviceMesh, plan: Any = None, *, src_data_rank: int | None = 0
) -> M:
    """Shard the parameters and buffers of `module` in place, and return it.

    `plan` is a dict from name patterns to placements, a ready plan from `hd.plans`, or a list of
    those. What it doesn't mention is replicated. A key such as "layers.*.mlp:input" or
    "head:output" gives the layout of a submodule's input or output. A bad plan changes nothing.

    Values come from the mesh's rank number `src_data_rank`, or with None from each rank's own copy.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module: expected an nn.Module, not {type(module).__name__}")
    draft = Draft(module, comm.mesh_of(mesh))
    for each in sorted(_listed(plan), key=lambda each: each.stage):
        each.edit(draft)
    names: dict[Tensor, list[str]] = {}
    for name, x in draft.tensors.items():
        names.setdefault(x, []).append(name)
        with blaming(_subject(name, x)):
            if resolve(draft.mesh, draft.placements[x], x.shape)[1]:
                raise ShardingError("a parameter or buffer can't be Partial")
    for x, aliases in names.items():
        source = None if x.is_meta else src_data_rank
        new: Tensor = distribute_tensor(x, mesh, draft.placements[x], src_data_rank=source)
        if isinstance(x, nn.Parameter):
            new = nn.Parameter(new, x.requires_grad)
        for name in aliases:
            owner, _, leaf = name.rpartition(".")
            setattr(draft.modules[owner], leaf, new)
    for (owner_module, port), pin in draft.pins.items():
        activations.attach(owner_module, port, pin)
    for finish in draft.finishers:
        finish()
    return module


def _subject(name: str, x: Tensor) -> str:
    return f'"{name}" of shape {list(x.shape)}'


def _listed(plan: Any) -> list[ReadyPlan]:
    if plan is None:
        return []
    if isinstance(plan, ReadyPlan):
        return [plan]
    if isinstance(plan, Mapping):
        return [ReadyPlan("a dict", functools.partial(_follow, plan))]
    if isinstance(plan, (list, tuple)):
        return [each for part in plan for each in _listed(part)]
    raise TypeError(
        "plan: expected a dict from name patterns to placements, a plan from hd.plans, "
        f"or a list of those, not {plan!r}"
    )


def _follow(plan: Mapping[str, Any], draft: Draft) -> None:
    tensors: dict[str, list[str]] = {}
    ports: dict[str, list[str]] = {}
    for key in plan:
        if isinstance(key, str) and ":" in key:
            pattern, _, port = key.partition(":")
            owners = patterns.select(pattern, "submodule", draft.modules)
            ports[key] = [f"{owner}:{port}" for owner in owners]
        else:
            what = "parameter or buffer"
            tensors[key] = patterns.select(key, what, draft.parameters, draft.buffers)
    chosen = {}
    for name, key in patterns.winners(tensors).items():
        x = draft.tensors[name]
        with blaming(_subject(name, x) + f', matched by "{key}"' * (key != name)):
            chosen[name] = dict(enumerate(placements_on(draft.mesh, plan[key], x.ndim)))
    draft.place(chosen)
    for name, key in patterns.winners(ports).items():
        owner, _, port = name.partition(":")
        activations.check_port(draft.modules[owner], port, key)
        draft.pins[draft.modules[owner], port] = activations.ToLayout(key, draft.mesh, plan[key])
