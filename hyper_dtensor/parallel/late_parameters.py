"""Give the plan's layouts to parameters and submodules that join a model after it was sharded.

That happens as they are assigned, which every rank does, and before an optimizer can see them.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from hyper_dtensor._compat import modules
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.parallel.apply import apply, check_ranks_agree, is_replacing, named_tensors
from hyper_dtensor.parallel.plan_builder import PlanBuilder, ReadyPlan, ResolvedPlan, Target
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase

_PLANS = "_hyper_dtensor_plans"  # on every module of a sharded model, oldest first


@dataclasses.dataclass(frozen=True, eq=False)
class _AppliedPlan:
    """One call of `shard_module`. It becomes None in a pickle, and in a copy of just a part."""

    root: weakref.ref[nn.Module]
    mesh: Mesh
    shared: dict[Any, Any]
    steps: Sequence[ReadyPlan]
    source: int | None

    def __deepcopy__(self, memo: dict[int, Any]) -> _AppliedPlan | None:
        if not isinstance(root := memo.get(id(self.root())), nn.Module):
            return None
        shared = copy.deepcopy(self.shared, memo)
        return dataclasses.replace(self, root=weakref.ref(root), shared=shared)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def remember(steps: Sequence[ReadyPlan], target: Target, source: int | None) -> None:
    plan = _AppliedPlan(weakref.ref(target.root), target.mesh, target.shared, steps, source)
    for module in target.root.modules():
        _note(module, plan)


def meshes_of(root: nn.Module) -> set[Mesh]:
    """Those on which `shard_module` has put `root` or parts of it."""
    return {plan.mesh for each in root.modules() for plan in vars(each).get(_PLANS, ()) if plan}


def roots_of(module: nn.Module) -> list[nn.Module]:
    """The models around `module` that `shard_module` was given."""
    roots = (plan.root() for plan in vars(module).get(_PLANS, ()) if plan)
    return [root for root in roots if root is not None]


def _note(module: nn.Module, plan: _AppliedPlan) -> None:
    if plan not in (plans := vars(module).get(_PLANS, ())):
        vars(module)[_PLANS] = (*plans, plan)


def on_registration(owner: nn.Module, name: str, value: Any) -> Any:
    """Torch calls this before it assigns a parameter or a submodule, and assigns the result."""
    plans = vars(owner).get(_PLANS)
    if not plans or value is None or is_replacing.get():
        return None
    is_module = isinstance(value, nn.Module)
    if not is_module and not _is_whole(value):
        return None
    table = modules.own_children(owner) if is_module else modules.own_parameters(owner)
    roots = {plan: root for plan in plans if plan and (root := plan.root()) is not None}
    known = {x for root in roots.values() for x in named_tensors(root).values()}
    given = named_tensors(value).values() if is_module else [value]
    new = {x for x in given if _is_whole(x) and x not in known}  # a tied weight keeps its layout
    # A copy of a sharded module has come with its hooks.
    bare = {each for each in value.modules() if _PLANS not in vars(each)} if is_module else set()
    before = dict(table)
    table[name] = value  # so that the plans find it under its name
    try:
        names = {
            plan: [key for key, x in named_tensors(root).items() if x in new]
            for plan, root in roots.items()
        }
        for plan, root in roots.items():
            _update(plan, root, names[plan], bare)
            for module in value.modules() if is_module else ():
                _note(module, plan)
    except BaseException:
        table.clear()
        table.update(before)
        raise
    return table[name]


def _is_whole(x: Tensor) -> bool:
    """A tensor that is split already has the layout that the program wants."""
    return not isinstance(x, ShardedTensorBase) or x._spec.is_replicated


def _update(plan: _AppliedPlan, root: nn.Module, names: list[str], bare: set[nn.Module]) -> None:
    if not names and not bare:
        return
    tensors = named_tensors(root)
    builder = PlanBuilder(root, plan.mesh, only={tensors[name] for name in names})
    found = builder.run(plan.steps)
    hooks = tuple((name, hook) for name, hook in found.hooks if builder.modules[name] in bare)
    if found.layouts:
        check_ranks_agree(found, root, plan.mesh)
    apply(ResolvedPlan(found.layouts, hooks), Target(root, plan.mesh, plan.shared), plan.source)
