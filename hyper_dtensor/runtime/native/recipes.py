"""Say a `Plan` in the terms of recipe.h, if it needs no collective and no Python."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.plan.route import Step
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.schema import flatten
from hyper_dtensor.runtime.execute import Runner, counts_own_writes
from hyper_dtensor.runtime.moving import transfer

KEEP, NARROW, NARROW_AND_PACK, ZEROS, BLANK = range(5)
_MAX_ARGUMENTS = 64

Action = tuple[int, Sequence[int], Spec | None]  # its kind, where a narrowing starts, the result


class Lesson(NamedTuple):
    by_type: int  # a bit per argument
    written: int
    is_view: bool
    asks_autograd: bool
    inputs: list[Spec]
    decomposes: bool = False  # torch's own definition runs, and the rest doesn't apply
    actions: Sequence[Action | None] = ()
    arguments: Sequence[tuple[int, Any]] = ()
    outputs: Sequence[Spec | None] = ()
    returns_self: bool = False
    counts_writes: bool = False
    is_idle: bool = False


def outline(call: Call) -> Lesson:
    """The part of a lesson from which the key is made."""
    schema = call.schema

    def mask(names: Collection[str]) -> int:
        return sum(1 << i for i, name in enumerate(schema.arguments) if name in names)

    inputs = [operand.spec for operand in call.operands]
    masks = mask(schema.by_type), mask(schema.written)
    return Lesson(*masks, schema.is_view, schema.asks_autograd, inputs)


def lesson_of(runner: Runner) -> Lesson | None:
    plan, schema = runner.plan, runner.schema
    if plan.outputs is None or not runner.is_regular or plan.outward:
        return None
    if len(schema.arguments) > _MAX_ARGUMENTS or any(s.dtype.is_complex for s in plan.inputs):
        return None
    returns_self = schema.returned == schema.arguments[:1]
    if any(schema.returned) and not (returns_self and plan.call.operands[0].item is None):
        return None
    if schema.is_view:
        if any(plan.inward) or len(schema.returned) > 1:
            return None
    elif plan.is_idle:
        if plan.written or not _is_one_sum(plan.outputs, plan.call.results):
            return None
    elif plan.kernel or not all(isinstance(v, int) for v in flatten([*plan.arguments.values()])):
        return None
    actions = [
        (BLANK, (), spec) if i in runner.blanks else _action(steps, spec, i in runner.packs)
        for i, (steps, spec) in enumerate(zip(plan.inward, plan.inputs, strict=True))
    ]
    if None in actions or any(plan.inward[i] for i in plan.written):
        return None
    return outline(plan.call)._replace(
        actions=actions,
        arguments=[(schema.arguments.index(name), v) for name, v in plan.arguments.items()],
        outputs=plan.outputs,
        returns_self=returns_self,
        counts_writes=counts_own_writes(schema),
        is_idle=plan.is_idle and not schema.is_view,
    )


def _is_one_sum(outputs: Sequence[Spec | None], results: Sequence[Any]) -> bool:
    if len(results) != 1 or isinstance(results[0], list) or outputs[0] is None:
        return False
    return all(op == "sum" for _, op in outputs[0].partial)


def _action(steps: Sequence[Step], spec: Spec, packs: bool) -> Action | None:
    if any(step.kind not in ("slice", "spread") for step in steps):
        return None
    found: Action = (KEEP, (), None)
    for step in steps:
        if step.kind == "slice":
            runs = sorted(transfer.overlap(step)[0].runs, key=lambda run: run.dim)
            if found[0] != KEEP or len(runs) != spec.ndim or any(r.picks is not None for r in runs):
                return None
            found = (NARROW_AND_PACK if packs else NARROW, [run.start for run in runs], spec)
        elif step.src.dims != step.dst.dims or any(op != "sum" for _, op in step.dst.partial):
            return None
        elif not transfer.contributes(step):
            return ZEROS, (), spec
    return found
