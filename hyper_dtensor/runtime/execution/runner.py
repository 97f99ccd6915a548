"""Turn an `OpPlan` into a list of steps, and run that list in Python."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hyper_dtensor import _compat
from hyper_dtensor.comm.user_frames import user_level
from hyper_dtensor.errors import FallbackWarning
from hyper_dtensor.planner.op_plan import OpPlan
from hyper_dtensor.planner.route import communicate, route
from hyper_dtensor.rules.schema import Schema
from hyper_dtensor.runtime.execution import steps
from hyper_dtensor.runtime.execution.frame import Frame
from hyper_dtensor.runtime.execution.steps import Slot, Step

_FEW = 4
_TAKE_GAPS = ("mm", "bmm", "addmm", "copy_", "cat")
_warned: set[str] = set()


def warn_once(name: str) -> None:
    if name not in _warned:
        _warned.add(name)
        message = (
            f"{name} has no sharding rule for these arguments, "
            "so it gathers them and runs replicated"
        )
        warnings.warn(message, FallbackWarning, stacklevel=user_level())


class Runner:
    """The Python interpreter of one plan. `native/csrc/recipe.h` has the other."""

    def __init__(self, plan: OpPlan, warn: Callable[[str], None] = warn_once) -> None:
        self.plan, self.call, self.schema = plan, plan.call, plan.call.schema
        slots = [
            Slot(i, operand.title, _place(self.schema, operand.name), operand.item)
            for i, operand in enumerate(plan.call.operands)
        ]
        # With no planned outputs, the kernel decides the shape of an `out=` argument.
        names = [operand.name for operand in plan.call.operands]
        outs = [slots[i] for i in plan.written if names[i] in self.schema.outs and not plan.outputs]
        self.steps: list[Step] = [
            *_moves(plan, slots),
            *[steps.ReportFallback(plan, warn)] * plan.is_fallback,
            *map(steps.CloneOut, outs),
            *_kernel(plan, slots[0]),
            *_writes(plan, slots, outs),
            *_results(plan),
            *[steps.NoteLosses(slots)] * _combines_losses(plan),
        ]
        self._runs = [step.run for step in self.steps]

    def run(self, frame: Frame) -> Any:
        for run in self._runs:
            run(frame)
        return frame.result

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self.run(Frame(self.schema, args, kwargs))


def _place(schema: Schema, name: str) -> int | str:
    """torch passes by keyword only the arguments that can't come by position."""
    position = schema.arguments.index(name)
    return position if position < schema.positional else name


def _moves(plan: OpPlan, slots: list[Slot]) -> Iterator[Step]:
    schema = plan.call.schema
    if schema.is_view:
        yield from [steps.LinkCopy(plan)] * any(plan.inward)
        return
    if plan.outward and plan.communicates:
        yield steps.Permit(plan)
    if travelling := [slot for slot in slots if communicate(plan.inward[slot.number])]:
        yield steps.Redistribute(plan, travelling)
    if plan.is_absent:
        return
    takes_gaps = schema.has_tag("pointwise") or schema.packet in _TAKE_GAPS
    for slot, operand, needed in zip(slots, plan.call.operands, plan.inputs, strict=True):
        inward = plan.inward[slot.number]
        if slot.number in plan.unread and route(operand.spec, needed):
            yield steps.Blank(slot, needed)
        if inward and not communicate(inward):
            yield steps.Rearrange(plan, slot, inward)
        if inward and needed.is_dense and not takes_gaps:
            yield steps.Pack(slot, needed)


def _kernel(plan: OpPlan, first: Slot) -> Iterator[Step]:
    schema = plan.call.schema
    if plan.is_idle:
        yield steps.SkipKernel(plan, first)
        return
    if plan.kernel or plan.arguments:
        positional, keywords = schema.unbind(dict.fromkeys(schema.arguments) | {**schema.defaults})
        values = {_place(schema, name): value for name, value in plan.arguments.items()}
        yield steps.SetArguments(positional, keywords, values)
    kernel = plan.kernel or _compat.raw_call(schema.op)
    if plan.outputs is None or any(spec.dtype.is_complex for spec in plan.inputs):
        yield steps.RunWithConjugates(kernel, resolves=not (schema.is_view or schema.written))
    else:
        yield steps.RunKernel(kernel)


def _writes(plan: OpPlan, slots: list[Slot], outs: list[Slot]) -> Iterator[Step]:
    schema, written = plan.call.schema, [slots[i] for i in plan.written]
    returns_first = written and schema.returned == (plan.call.operands[plan.written[0]].name,)
    if plan.kernel and returns_first and not plan.is_idle:
        yield steps.CopyResult(written[0])
    in_place = [slot for slot in written if slot not in outs]
    if moved := [slot for slot in in_place if slot.number in plan.outward]:
        yield steps.MoveBack(plan, moved)
    if in_place:
        yield steps.PropagateWrites(schema.packet, in_place, plan.communicates)
    yield from map(steps.CopyOut, outs)


def _results(plan: OpPlan) -> Iterator[Step]:
    schema = plan.call.schema
    if not all(schema.returned):
        if plan.outputs is None:
            yield steps.WrapReplicated(plan)
        else:
            yield steps.WrapViews(plan) if schema.is_view else steps.Wrap(plan)
    if any(schema.returned) or not schema.returned:
        places = tuple(name and _place(schema, name) for name in schema.returned)
        yield steps.ReturnArguments(places)


def _combines_losses(plan: OpPlan) -> bool:
    """Whether the op leaves the reduction of a scalar or a few pending, as `loss / n` does."""
    results = [*(plan.outputs or ()), *(plan.inputs[i] for i in plan.written)]
    return not plan.call.schema.is_view and all(
        any(spec and spec.partial and spec.ndim <= 1 and spec.numel <= _FEW for spec in specs)
        for specs in (results, plan.inputs)
    )
