"""Make a recipe's family: plan its call again on traced sizes, and keep the trace.

The trace holds exactly where planning would decide alike. So a recipe that C++ derives from it is
the one that Python would give, and ranks agree whatever their caches hold.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hyper_dtensor import _compat
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.planner import op_plan, owned
from hyper_dtensor.planner.traced_call import TracedCall, is_traceable, view_of
from hyper_dtensor.planner.tracing import Trace, require
from hyper_dtensor.planner.view_geometry import Geometry
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.schema import flatten, map_leaves
from hyper_dtensor.runtime.execution.runner import Runner
from hyper_dtensor.runtime.native import recipes
from hyper_dtensor.runtime.native.recipes import Recipe

Replan = Callable[[Iterator[Any]], Recipe | None]  # from the numbers, in the order of key.h


class Family(NamedTuple):
    program: list[int]
    outputs: list[int]  # the instructions that give the numbers of the recipe's steps


Generalize = Callable[[Recipe, Sequence[int]], Family | None]


def of_call(call: Call) -> Generalize | None:
    def replan(numbers: Iterator[Any]) -> Recipe | None:
        def traced(name: str, value: Any) -> Any:
            if isinstance(value, Spec):
                found = value.with_numbers(numbers)
                shard_strides.extend(itertools.islice(numbers, value.ndim * schema.is_view))
                return found
            return next(numbers) if name in schema.sized and value is not None else value

        schema, shard_strides = call.schema, []  # type: ignore[var-annotated]
        arguments = {
            name: map_leaves(lambda each, name=name: traced(name, each), value)  # type: ignore[misc]
            for name, value in call.arguments.items()
        }
        plan = owned.plan(traced_call := TracedCall(call, arguments))
        if not isinstance(plan, op_plan.OpPlan):
            return recipes.recipe_of_mean(traced_call, plan.totals) if plan.totals else None
        if (recipe := recipes.recipe_of(Runner(plan))) and schema.is_view:
            ints = list(_view_numbers(plan, tuple(shard_strides)))
            return recipe._replace(steps=[recipe.steps[0]._replace(ints=ints)])
        return recipe

    if not is_traceable(call.schema) or (call.schema.is_view and not call.first.is_here):
        return None
    return lambda example, numbers: _family(replan, example, numbers)


def of_move(source: Spec, goal: Spec, copies: bool) -> Generalize:
    def replan(numbers: Iterator[Any]) -> Recipe | None:
        own, wanted = source.with_numbers(numbers), goal.with_numbers(numbers)
        require(own.shape == wanted.shape)
        return recipes.recipe_of_move(own, wanted, "", copies)

    return lambda example, numbers: _family(replan, example, numbers)


def _view_numbers(plan: op_plan.OpPlan, strides: tuple[int, ...]) -> Iterator[int]:
    """For each result, its offset on one device, and its shard's offset and strides."""
    call, shard = plan.call, Geometry(plan.inputs[0].local_shape, strides)
    if plan.kernel:  # which calls methods that `Geometry` has too
        found = plan.kernel(shard)
        shards = found if isinstance(found, list) else [found]
    else:
        shards = view_of(shard, call.schema, {**call.arguments, **plan.arguments})
    for whole, spec, view in zip(call.outputs, plan.outputs or (), shards, strict=True):
        assert whole and spec
        require(view.shape == spec.local_shape)
        yield from (whole.offset, view.offset, *view.strides)


def _family(replan: Replan, example: Recipe, numbers: Sequence[int]) -> Family | None:
    trace = Trace()
    try:
        with _compat.no_dispatch_modes():
            left = iter([trace.input(*each) for each in enumerate(numbers)])
            recipe = replan(left)
        if recipe is None or list(left) or _outline(recipe) != _outline(example):
            return None
        outputs = [trace.address(n) for n in flatten(list(_numbers(recipe)))]
        return Family(trace.program, outputs)
    except Exception:  # a rule may use a size in ways that only a real integer allows
        return None
    finally:
        trace.close()


def _outline(recipe: Recipe) -> list[Any]:
    """All but the numbers, which a family takes from its example."""
    steps = [
        (step.kind, step.number, [spec and (spec.form, spec.is_dense) for spec in step.specs])
        for step in recipe.steps
    ]
    return [recipe.combines_losses, *steps]


def _numbers(recipe: Recipe) -> Iterator[Sequence[int]]:
    for step in recipe.steps:
        for spec in filter(None, step.specs):
            yield from (spec.numbers, spec.shape, spec.local_shape, spec.local_strides)
        yield step.ints
