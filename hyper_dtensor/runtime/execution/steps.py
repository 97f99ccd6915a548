"""The steps that an op's plan runs as. Each changes a `Frame`.

Steps are data too: `native/recipes.py` hands a list to the C++ interpreter if that knows them all.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import compiler, groups, symbolic
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.spec import Spec, same_strides
from hyper_dtensor.planner import route
from hyper_dtensor.planner.op_plan import OpPlan
from hyper_dtensor.rules.schema import flatten, map_leaves, unflatten
from hyper_dtensor.runtime.aliasing import linked_views, reduction_cache
from hyper_dtensor.runtime.collectives import launch, local_steps, transfer
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.execution.frame import Frame
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import moves

_offset_of: Callable[[Tensor], Any] = Tensor.storage_offset  # without the subclass's override


class Step(Protocol):
    def run(self, frame: Frame) -> None: ...


class Slot(NamedTuple):
    """Where a frame has the plan's operand `number`."""

    number: int
    title: str
    place: Any  # a position, or a keyword
    item: int | None  # in a list

    def tensor(self, frame: Frame) -> Any:
        found = (frame.args if type(self.place) is int else frame.kwargs)[self.place]
        return found if self.item is None else found[self.item]

    def shard(self, frame: Frame) -> Any:
        found = (frame.shards if type(self.place) is int else frame.keywords)[self.place]
        return found if self.item is None else found[self.item]

    def put(self, frame: Frame, shard: Tensor) -> None:
        values: Any = frame.shards if type(self.place) is int else frame.keywords
        if self.item is None:
            values[self.place] = shard
        else:
            values[self.place][self.item] = shard


def cause_of(plan: OpPlan) -> observers.Cause:
    schema, reason = plan.call.schema, "its operands don't fit"
    if plan.is_fallback:
        reason = f"{schema.name} has no rule, so it runs replicated"
    return observers.Cause(observers.outer_op(schema.packet), reason, plan=plan)


# Before the kernel


@dataclass
class Permit:
    """Ask the observers about the way back too, so that a refused op has written nothing."""

    plan: OpPlan

    def run(self, frame: Frame) -> None:
        plan, titles = self.plan, [operand.title for operand in self.plan.call.operands]
        routes = [*enumerate(plan.inward), *plan.outward.items()]
        observers.permit(cause_of(plan), [(titles[i], steps) for i, steps in routes])


@dataclass
class Redistribute:
    """Take operands along routes that communicate, in as few collectives as can be."""

    plan: OpPlan
    slots: Sequence[Slot]

    def run(self, frame: Frame) -> None:
        plan, slot = self.plan, self.slots[0]
        shard = slot.shard(frame)
        has_company = self.slots[1:] or reduction_cache.losses_behind(slot.tensor(frame))
        if has_company or observers.active() or groups.profiling() or compiler.is_traced(shard):
            return self._run_together(frame)
        for k, step in enumerate(plan.inward[slot.number]):
            if not step.communicates:
                shard = local_steps.take(step, shard)
                continue
            (shard,) = launch.start([step], [shard], observers.outer_op(plan.call.schema.packet))()
            if k == 0 and step.gives_total and slot.number not in plan.written:
                reduction_cache.remember(slot.tensor(frame), shard)
        slot.put(frame, shard)

    def _run_together(self, frame: Frame) -> None:
        plan, slots = self.plan, self.slots
        titles, tensors = [s.title for s in slots], [s.tensor(frame) for s in slots]
        routes = [plan.inward[s.number] for s in slots]
        written = [k for k, s in enumerate(slots) if s.number in plan.written]
        shards = moves.fetch(cause_of(plan), titles, tensors, routes, written)
        for slot, shard in zip(slots, shards, strict=True):
            slot.put(frame, shard)


@dataclass
class Rearrange:
    """Take an operand along a route with no collective, such as to a slice of itself."""

    plan: OpPlan
    slot: Slot
    route: Sequence[route.Step]

    def run(self, frame: Frame) -> None:
        shard = self.slot.shard(frame)
        if compiler.is_traced(shard):
            move = transfer.Move(self.slot.title, shard, self.route)
            (shard,) = transfer.run(cause_of(self.plan), [move])
        else:
            for step in self.route:
                shard = local_steps.take(step, shard)
        self.slot.put(frame, shard)


@dataclass
class LinkCopy:
    """A view that the shard can't give is taken of a linked copy of the first argument."""

    plan: OpPlan

    def run(self, frame: Frame) -> None:
        plan, cause, x = self.plan, cause_of(self.plan), frame.args[0]
        linked_views.refresh(x, cause.op)
        move = transfer.Move(plan.call.operands[0].title, x._local, plan.inward[0])
        copy = linked_views.linked_copy(x, transfer.run(cause, [move])[0], plan.inputs[0])
        frame.args, frame.shards[0] = (copy, *frame.args[1:]), copy._local


@dataclass
class ReportFallback:
    plan: OpPlan
    warn: Callable[[str], None]

    def run(self, frame: Frame) -> None:
        for observer in observers.active():
            observer.fallback(self.plan.call)
        self.warn(self.plan.call.schema.name)


@dataclass
class Pack:
    """Some kernels assume that a tensor which is dense on one device has no gaps."""

    slot: Slot
    spec: Spec

    def run(self, frame: Frame) -> None:
        self.slot.put(frame, buffers.packed(self.slot.shard(frame), self.spec))


@dataclass
class Blank:
    """For an operand whose values don't matter, and whose shard has the wrong shape."""

    slot: Slot
    spec: Spec

    def run(self, frame: Frame) -> None:
        self.slot.put(frame, buffers.blank(self.spec, self.slot.shard(frame).device))


@dataclass
class CloneOut:
    """The kernel may resize an `out=` argument, so it gets a copy."""

    slot: Slot

    def run(self, frame: Frame) -> None:
        if isinstance(self.slot.tensor(frame), ShardedTensorBase):
            self.slot.put(frame, self.slot.shard(frame).clone())


@dataclass
class SetArguments:
    """Spell out the defaults, and give sizes and the like their values for this rank's shard."""

    defaults: Sequence[Any]  # of all positional arguments
    keyword_defaults: Mapping[str, Any]
    values: Mapping[int | str, Any]  # by position or keyword

    def run(self, frame: Frame) -> None:
        frame.shards += self.defaults[len(frame.shards) :]
        frame.keywords = {**self.keyword_defaults, **frame.keywords}
        for place, value in self.values.items():
            values: Any = frame.shards if type(place) is int else frame.keywords
            values[place] = value


# The kernel


@dataclass
class RunKernel:
    kernel: Callable[..., Any]

    def run(self, frame: Frame) -> None:
        frame.result = self.kernel(*frame.shards, **frame.keywords)


@dataclass
class RunWithConjugates:
    """For a kernel that may conjugate lazily, which `__torch_dispatch__` switches off."""

    kernel: Callable[..., Any]
    resolves: bool  # whether its results are new tensors

    def run(self, frame: Frame) -> None:
        with _compat.lazy_conjugates():
            result = self.kernel(*frame.shards, **frame.keywords)
            frame.result = map_leaves(buffers.resolved, result) if self.resolves else result


class SkipKernel:
    """This rank's shard is empty. So are its results, or they hold a reduction's identity."""

    def __init__(self, plan: OpPlan, first: Slot) -> None:
        call, self.plan, self.first = plan.call, plan, first
        self.numbers = [None] * len(call.outputs)  # such as attention's sequence lengths
        if not all(call.outputs):
            results = flatten(call.probe().blank_results())
            self.numbers = [None if isinstance(each, Tensor) else each for each in results]

    def run(self, frame: Frame) -> None:
        call, device = self.plan.call, self.first.shard(frame).device
        outputs = zip(call.outputs, self.plan.outputs or (), self.numbers, strict=True)
        leaves = (
            buffers.neutral(spec or whole.spec, device) if whole else number
            for whole, spec, number in outputs
        )
        if self.plan.is_absent and call.schema.is_view:  # aliases, which native code can replay
            shard = self.first.shard(frame)
            leaves = (
                shard.view(0) if x is not None and x.dtype == shard.dtype else x for x in leaves
            )
        results = call.like_results(leaves)
        frame.result = results[0] if len(results) == 1 else tuple(results) or None


# Writes


@dataclass
class CopyResult:
    """For an in-place op whose rule's kernel was written for the functional form."""

    slot: Slot

    def run(self, frame: Frame) -> None:
        if frame.result is not (shard := self.slot.shard(frame)):
            shard.copy_(frame.result)


@dataclass
class MoveBack:
    """Bring operands that were written in another layout back to their own."""

    plan: OpPlan
    slots: Sequence[Slot]

    def run(self, frame: Frame) -> None:
        plan, slots = self.plan, self.slots
        routes = [transfer.Move(s.title, s.shard(frame), plan.outward[s.number]) for s in slots]
        for slot, value in zip(slots, transfer.run(cause_of(plan), routes), strict=True):
            target = wrapper.local_of(slot.tensor(frame))
            buffers.assign(target, value.clone() if _compat.is_alias(value, target) else value)


@dataclass
class CopyOut:
    slot: Slot

    def run(self, frame: Frame) -> None:
        x, value = self.slot.tensor(frame), self.slot.shard(frame)
        if isinstance(x, ShardedTensorBase):
            if x.shape != value.shape:
                x.resize_(value.shape).as_strided_(value.shape, value.stride())
            x.copy_(value)


@dataclass
class PropagateWrites:
    op: str
    slots: Sequence[Slot]
    follows_collective: bool  # which may have left a total on an operand that is also written

    def run(self, frame: Frame) -> None:
        if frame.states or self.follows_collective:  # else nothing has an alias
            op = observers.outer_op(self.op)
            for slot in self.slots:
                linked_views.propagate_write(slot.tensor(frame), op)


# Results


@dataclass
class NoteLosses:
    slots: Sequence[Slot]

    def run(self, frame: Frame) -> None:
        if isinstance(frame.result, ShardedTensorBase) and not _compat.is_tracing():
            reduction_cache.note_losses(frame.result, [slot.tensor(frame) for slot in self.slots])


class Wrap:
    """Make the kernel's results sharded tensors, having checked that they are as planned."""

    def __init__(self, plan: OpPlan) -> None:
        call, self.plan = plan.call, plan
        pairs = zip(call.schema.returned, call.results, strict=True)
        is_new = [not name for name, r in pairs for _ in (r if type(r) is list else [r])]
        outputs = zip(is_new, plan.outputs or (), strict=True)
        self.specs = [spec if wanted else None for wanted, spec in outputs]
        self.is_single = len(call.results) == 1 and type(call.results[0]) is not list
        self.is_nested = len(call.results) > 1 and list in map(type, call.results)
        self.is_as_planned = True  # so far

    def run(self, frame: Frame) -> None:
        result = frame.result
        if self.is_single:
            frame.result = self._wrap(result, self.specs[0])
        elif self.is_nested:
            frame.result = unflatten(result, map(self._wrap, flatten(result), self.specs))
        else:
            collect = list if type(result) is list else tuple
            frame.result = collect(map(self._wrap, result, self.specs))

    def _wrap(self, shard: Any, spec: Spec | None) -> Any:
        if shard is None or spec is None:
            return shard
        if (shard.shape, shard.stride(), shard.dtype) == spec.dense_geometry:
            return wrapper.new(shard, spec)
        plan = self.plan
        if shard.is_meta or compiler.is_traced(shard):  # the plan follows the real kernel
            shard = shard.to(spec.dtype)
        is_whole = not any(each.used_axes for each in (spec, *plan.inputs))
        if is_whole and not plan.kernel and not self._matches(shard, spec):
            self.is_as_planned = False  # the real kernel knows better than the meta kernel
            return wrapper.as_sharded(spec.mesh, shard)
        _check(plan, shard, spec)
        return wrapper.new(buffers.packed(shard, spec), spec)

    def _matches(self, shard: Tensor, spec: Spec) -> bool:
        if (shard.shape, shard.dtype) != (spec.shape, spec.dtype):
            return False
        is_trusted = self.plan.call.has_real_strides
        return is_trusted or same_strides(spec.shape, shard.stride(), spec.strides)


class WrapViews:
    """Make the kernel's results views of the first argument, at one device's offsets."""

    def __init__(self, plan: OpPlan) -> None:
        call, self.plan = plan.call, plan
        pairs = zip(plan.outputs or (), call.outputs, strict=True)
        self.views = [(spec, whole and whole.offset) for spec, whole in pairs]
        self.is_single = len(call.results) == 1 and type(call.results[0]) is not list

    def run(self, frame: Frame) -> None:
        base, result = frame.args[0], frame.result
        if not isinstance(base, ShardedTensorBase):
            return
        if self.is_single:
            frame.result = self._wrap(base, result, *self.views[0])
        else:
            pairs = zip(result, self.views, strict=True)
            frame.result = type(result)(self._wrap(base, shard, *view) for shard, view in pairs)

    def _wrap(self, base: ShardedTensorBase, shard: Any, spec: Spec | None, offset: Any) -> Any:
        if spec is None:
            return shard
        if shard.shape != spec.local_shape:
            _check(self.plan, shard, spec)
        start, old, new = _offset_of(base), self.plan.inputs[0].dtype, spec.dtype
        if old is not new:
            if new.itemsize > old.itemsize and start * old.itemsize % new.itemsize:
                raise RuntimeError(
                    f"to view {old} as {new}, storage_offset() must be aligned to it"
                )
            start = start * old.itemsize // new.itemsize
        return wrapper.view(base, shard, spec, start + offset)


@dataclass
class WrapReplicated:
    """The op ran on whole tensors, and its results are taken as they come."""

    plan: OpPlan

    def run(self, frame: Frame) -> None:
        call, base = self.plan.call, frame.args[0] if frame.args else None

        def wrap(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_quantized:
                return leaf
            if leaf.is_nested:
                return leaf
            spec = wrapper.spec_on(call.mesh, leaf)
            if call.schema.is_view and isinstance(base, ShardedTensorBase):
                return wrapper.view(base, leaf, spec, symbolic.offset_of(leaf))
            return wrapper.new(leaf, spec)

        frame.result = map_leaves(wrap, frame.result)


@dataclass
class ReturnArguments:
    """An op returns the very objects that it has written, or else nothing."""

    places: Sequence[Any]  # for each result a position, a keyword, or None if it is new

    def run(self, frame: Frame) -> None:
        places = self.places
        if places in ((), (0,)):
            frame.result = frame.args[0] if places else None
            return
        given: dict[Any, Any] = {**dict(enumerate(frame.args)), **frame.kwargs}
        if len(places) == 1:
            frame.result = given[places[0]]
        else:
            frame.result = tuple(map(given.get, places, frame.result))


def _check(plan: OpPlan, shard: Tensor, spec: Spec) -> None:
    name = plan.call.schema.name
    if shard.dtype != spec.dtype:
        raise ShardingError(
            f"{name} returned {shard.dtype}, but its meta kernel gives {spec.dtype}"
        )
    if shard.shape != spec.local_shape:
        raise ShardingError(
            f"the rule of {name} is wrong: it promises {spec}, whose shard here is "
            f"{spec.local_shape}, but the op returned {shard.dtype} {tuple(shard.shape)}"
        )
