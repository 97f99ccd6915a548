"""Say a plan's steps in the terms of the C++ interpreter, if it knows them all."""

from __future__ import annotations

import copy
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.planner import owned, route
from hyper_dtensor.planner.op_plan import OpPlan
from hyper_dtensor.planner.tracing import Size
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.kernels.lookup import InOwnRange
from hyper_dtensor.rules.schema import Schema, flatten
from hyper_dtensor.runtime.collectives import launch, local_steps
from hyper_dtensor.runtime.collectives.packing import Side
from hyper_dtensor.runtime.execution import steps
from hyper_dtensor.runtime.execution.runner import Runner
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import moves

_MAX_ARGUMENTS = 64

# In the order of `Step::Kind` in recipe.h.
Kind = enum.IntEnum(
    "Kind",
    "NARROW PACK ZEROS BLANK COLLECTIVE REMEMBER SET_BOOL SET_INT SET_INTS LOCATE_ROWS "
    "LOCATE_CLASSES RUN_KERNEL SKIP_KERNEL MASK_ROWS DIVIDE_TOTALS COUNT_WRITES BUMP_VERSIONS WRAP "
    "COPY SHARE TAKE_VIEW TAKE_VIEWS RETURN_SELF DECOMPOSE",
    start=0,
)


class NativeStep(NamedTuple):
    kind: Kind
    number: int = 0  # of an operand, or of an argument
    specs: Sequence[Spec | None] = ()
    ints: Sequence[int] = ()  # all else that depends on sizes
    function: Callable[..., Tensor] | None = None  # which runs a collective on a flat buffer


class Facts(NamedTuple):
    """What the C++ cache needs to make a call's key. The masks have a bit per argument."""

    by_type: int = 0
    sized: int = 0
    written: int = 0
    is_view: bool = False
    asks_autograd: bool = False


class Recipe(NamedTuple):
    facts: Facts
    inputs: list[Spec]
    steps: Sequence[NativeStep]
    combines_losses: bool = False
    generalize: Callable[..., Any] | None = None  # see families.py


class _NeedsPython(Exception):
    pass


@functools.cache
def _facts(schema: Schema) -> Facts:
    def mask(names: Collection[str]) -> int:
        return sum(1 << i for i, name in enumerate(schema.arguments) if name in names)

    masks = mask(schema.by_type), mask(schema.sized), mask(schema.written)
    return Facts(*masks, schema.is_view, schema.asks_autograd)


def recipe(call: Call, native_steps: Sequence[NativeStep]) -> Recipe:
    return Recipe(_facts(call.schema), [operand.spec for operand in call.operands], native_steps)


def recipe_of(runner: Runner) -> Recipe | None:
    try:
        _require(len(runner.schema.arguments) <= _MAX_ARGUMENTS)
        _require(not lazy.is_worthwhile(runner.plan))
        found = [each for step in runner.steps for each in _translated(runner, step)]
    except _NeedsPython:
        return None
    if runner.schema.bumps_own_versions:
        found.append(NativeStep(Kind.BUMP_VERSIONS))
    combines_losses = isinstance(runner.steps[-1], steps.NoteLosses)
    return recipe(runner.call, found)._replace(combines_losses=combines_losses)


def recipe_of_mean(call: Call, totals: Mapping[str, int]) -> Recipe | None:
    """Of a `Composite` with those `totals`, which one collective reduces."""
    summing = copy.copy(call)
    summing.arguments = {**call.arguments, **totals}
    plan = owned.plan(summing)
    found = recipe_of(Runner(plan)) if isinstance(plan, OpPlan) else None
    if not found or found.combines_losses:
        return None
    *before, last = found.steps
    total, count = last.specs
    if not total or total is not count or not total.partial:
        return None
    both = Spec.replicated(call.mesh, (2,), (1,), total.dtype)
    label = functools.partial(observers.outer_op, call.schema.packet)
    move, *more = _moved(0, route.route(both.placed(both.dims, total.partial), both), label, False)
    before[:0] = (_set(call.schema, *argument) for argument in totals.items())
    after = move._replace(kind=Kind.DIVIDE_TOTALS), last._replace(specs=[total.reduced] * 2)
    return None if more else found._replace(steps=[*before, *after])


def recipe_of_move(source: Spec, goal: Spec, label: str, copies: bool) -> Recipe | None:
    """As `moves.copy_densely` if it `copies`, and otherwise as `moves.read_in`."""
    parts = route.route(source, goal)
    try:
        _require(goal.is_here)
        found = list(_moved(0, parts, lambda: label, remembers=not copies))
    except _NeedsPython:
        return None
    kind, spec = (Kind.COPY, goal) if copies else (Kind.SHARE, moves.spec_after(parts, goal))
    return Recipe(Facts(), [source], [*found, NativeStep(kind, specs=[spec])])


def _require(condition: Any) -> None:
    if not condition:
        raise _NeedsPython


def _translated(runner: Runner, step: steps.Step) -> Iterator[NativeStep]:
    plan, schema = runner.plan, runner.schema
    match step:
        case steps.SetArguments() | steps.RunKernel() | steps.SkipKernel() if schema.is_view:
            pass  # a view is replayed from where the first call's result lay, with no kernel
        case steps.Redistribute(slots=[slot]) | steps.Rearrange(slot=slot):
            _require(slot.number not in plan.written)
            label = functools.partial(observers.outer_op, schema.packet)
            yield from _moved(slot.number, plan.inward[slot.number], label, remembers=True)
        case steps.Pack(slot, spec):
            yield NativeStep(Kind.PACK, slot.number, [spec])
        case steps.Blank(slot, spec):
            yield NativeStep(Kind.BLANK, slot.number, [spec])
        case steps.SetArguments():
            yield from (_set(schema, *argument) for argument in plan.arguments.items())
        case steps.RunKernel(kernel=InOwnRange() as kernel):
            yield from _in_own_range(plan, kernel)
        case steps.RunKernel() if not plan.kernel:
            yield NativeStep(Kind.RUN_KERNEL)
        case steps.SkipKernel() if not plan.written:
            _require(len(schema.returned) == 1 and not isinstance(plan.call.results[0], list))
            (output,) = plan.outputs or ()
            _require(output and all(op == "sum" for _, op in output.partial))
            _require(not any(each.dtype.is_complex for each in plan.inputs))
            yield NativeStep(Kind.SKIP_KERNEL, specs=[output])
        case steps.PropagateWrites(slots=slots, follows_collective=follows):
            targets = [plan.call.operands[slot.number].spec for slot in slots]
            _require(not (follows and any(spec.partial for spec in targets)))
            yield NativeStep(Kind.COUNT_WRITES)
        case steps.Wrap(is_as_planned=True):
            yield NativeStep(Kind.WRAP, specs=step.specs)
        case steps.WrapViews() if len(schema.returned) == 1:
            kind = Kind.TAKE_VIEW if step.is_single else Kind.TAKE_VIEWS
            yield NativeStep(kind, specs=plan.outputs or ())
        case steps.ReturnArguments(places=()) | steps.NoteLosses():
            pass
        case steps.ReturnArguments(places=(0,)) if plan.call.operands[0].item is None:
            yield NativeStep(Kind.RETURN_SELF)
        case _:
            raise _NeedsPython


def _set(schema: Schema, name: str, value: Any) -> NativeStep:
    ints = flatten(value)
    _require(all(isinstance(each, (int, Size)) for each in ints))
    kind = Kind.SET_BOOL if type(value) is bool else Kind.SET_INT
    is_list = isinstance(value, (list, tuple))
    return NativeStep(Kind.SET_INTS if is_list else kind, schema.arguments.index(name), ints=ints)


def _in_own_range(plan: OpPlan, kernel: InOwnRange) -> Iterator[NativeStep]:
    number = [operand.name for operand in plan.call.operands].index(kernel.index)
    start, stop = kernel.factor.ends(plan.call.mesh.coordinate)
    _require(start < stop)
    ints = start, stop, kernel.factor.size
    if kernel.ignored is None:
        yield NativeStep(Kind.LOCATE_ROWS, number, ints=ints)
        yield NativeStep(Kind.RUN_KERNEL)
        yield NativeStep(Kind.MASK_ROWS, ints=[kernel.trailing])
    else:
        yield NativeStep(Kind.LOCATE_CLASSES, number, ints=(*ints, kernel.ignored))
        yield _set(plan.call.schema, "ignore_index", stop - start)
        yield NativeStep(Kind.RUN_KERNEL)


def _moved(
    number: int, parts: Sequence[route.Step], label: Callable[[], str], remembers: bool
) -> Iterator[NativeStep]:
    for part in parts:
        _require(part.src.owners == part.dst.owners and part.dst.is_here)
        if part.communicates:
            sent, received = launch.sides(part)
            ints = [part.kind != "all_reduce", *_pieces(sent), *_pieces(received)]
            function = launch.replayer(part, label)
            yield NativeStep(Kind.COLLECTIVE, number, [part.src, part.dst], ints, function)
            if remembers and part is parts[0] and part.gives_total:
                yield NativeStep(Kind.REMEMBER, number)
        elif part.kind == "slice":
            runs = sorted(local_steps.overlap(part)[0].runs, key=lambda run: run.dim)
            _require(len(runs) == part.dst.ndim and all(run.picks is None for run in runs))
            yield NativeStep(Kind.NARROW, number, [part.dst], [run.start for run in runs])
        else:
            _require(part.kind == "spread" and part.src.dims == part.dst.dims)
            _require(all(op == "sum" for _, op in part.dst.partial))
            if not local_steps.contributes(part):
                yield NativeStep(Kind.ZEROS, number, [part.dst])


def _pieces(side: Side) -> list[int]:
    """As `Side` in shards.h reads it. Pieces that make up the shard in order need no runs."""
    pieces = [] if side.is_flat else side.pieces
    _require(all(piece.is_strided for piece in pieces))
    runs = [n for piece in pieces for run in piece.runs for n in run[:4]]
    return [len(side.sizes), *side.sizes, len(side.pieces[0].runs), len(runs), *runs]
