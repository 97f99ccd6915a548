"""Run micro-batches through a pipeline in a schedule's order.

Every rank runs all of a micro-batch's program, and waits only for what is sent to it. So a schedule
is just each rank's order of forward and backward passes. That is safe as long as data flows one
way. Where it doesn't, micro-batches take turns, in one order on all ranks, which is always safe.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import modules, observing
from hyper_dtensor.comm import channels
from hyper_dtensor.comm.user_frames import user_level
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.parallel import batch_axes
from hyper_dtensor.parallel.fsdp import hooks
from hyper_dtensor.parallel.fsdp.stand_in import parameter_of
from hyper_dtensor.parallel.pipeline import moving, schedules, skipping, stages, traces
from hyper_dtensor.parallel.pipeline.journal import Journal
from hyper_dtensor.parallel.pipeline.pausing import Pausable
from hyper_dtensor.parallel.pipeline.postponed import Postponed
from hyper_dtensor.parallel.pipeline.stages import Part, Pipeline, Survey
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import leaf_hooks
from hyper_dtensor.runtime.handlers.rng import agreement, counter
from hyper_dtensor.runtime.observe import observers

_EXACT_DRAWS = (
    "random numbers are drawn in one device's order, which stages_per_rank changes. Within "
    "hd.shard_random() each micro-batch has its own"
)
_SHARED_STATE = "{}, which with stages_per_rank would be mixed up between micro-batches"
_THREADED = {"transformers"}  # whose hooks collect for each thread by itself
_STATISTICS = "a {} goes back to training, and writes statistics that earlier micro-batches read"
_COUNTER = "both forward and backward change {}, and would do so in another order"


@dataclass(eq=False)
class _Microbatch:
    index: int
    value: Any
    loss: Any = None
    passes: int = 0  # that are over: 1 after forward, 2 after backward
    has_entered: bool = False  # a layer
    level: int = 0  # the furthest stage that forward has entered; backward retraces it
    marks: list[tuple[int, int]] = field(default_factory=list)  # each level's first autograd node
    chunk: int = 0  # of this rank, that it may run
    thread: Pausable | None = None
    generator_state: Any = None  # its own, where it has one
    graphs: list[tuple[Part, dict[Any, bool]]] = field(default_factory=list)  # of its lessons
    sends: tuple[list[Callable[[], None]], ...] = field(default_factory=lambda: ([], []))


class Driver:
    """One call of `forward_backward`. It learns of a pipeline when `loss_fn` enters one."""

    def __init__(self, loss_fn: Callable[[Any], Any], values: Sequence[Any], schedule: str) -> None:
        self.loss_fn, self.schedule = loss_fn, schedule
        self.microbatches = [_Microbatch(i, value) for i, value in enumerate(values)]
        self.current = self.microbatches[0]
        self.pipelines: list[Pipeline] = []  # the first decides the order
        self.name = ""  # of its mesh axis
        self.overlaps = False
        self.obstacle: str | None = None  # why the latest micro-batch couldn't have overlapped
        self.is_checked = any(each.needs_all_ranks for each in observers.active())
        self.draws = self.messages = 0
        self.alone: str | None = None
        self.lessons: dict[Any, list[Any]] = {}
        self.vetoes: dict[Part, str] = {}
        self.surveys: dict[Part, Survey] = {}
        self.skipped: set[Part] = set()
        self.journal = Journal()
        self._oldest = 0  # no earlier micro-batch is under way
        self._postponed = Postponed()

    def run(self) -> list[Any]:
        """The detached losses, in their own layouts."""
        comm.this_rank()[comm.SCHEDULE] = self
        try:
            self._run_all()
            self._await_sends(self.microbatches, False, True)
            self._confer(is_last=True)
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            del comm.this_rank()[comm.SCHEDULE]
        self._settle()
        return [each.loss for each in self.microbatches]

    # The order

    def _run_all(self) -> None:
        looped = [each for each in stages.live() if each.chunks > 1]
        self._device = comm.device_of(looped[0].mesh) if looped else None
        for microbatch in self.microbatches:
            self.obstacle, start = None, self._generator_state()
            self._choose_order()
            self._advance(microbatch, False)
            if self.overlaps:
                return self._overlap(self.microbatches[microbatch.index :], start)
            if self._has_drawn(start) and not counter.is_enabled():
                self.obstacle = self.obstacle or _EXACT_DRAWS
            self._advance(microbatch, True)
            self._await_sends([microbatch], False, True)
            if self.pipelines:
                self._after_turn(microbatch)

    def _choose_order(self) -> None:
        may_overlap = bool(self.pipelines) and self.pipelines[0].can_overlap
        self.overlaps = may_overlap and not self.is_checked and not self._shared_state()

    def _shared_state(self) -> str | None:
        """With several stages on a rank, one forward pass starts before the last has ended."""
        if (pipeline := self.pipelines[0]).chunks == 1:
            return None
        for (part, _), known in pipeline.knowledge.items():
            if known.trace.startswith(("kept", "set")):
                return _SHARED_STATE.format(f'the layer "{part.name}" {known.trace}')
        for part in pipeline.layers:
            if self.survey(part).setup.hook_makers - _THREADED:
                return _SHARED_STATE.format(f'the layer "{part.name}" has hooks')
        return None

    def survey(self, part: Part) -> Survey:
        if part not in self.surveys:
            self.surveys[part] = Survey(part)
        return self.surveys[part]

    def _after_turn(self, microbatch: _Microbatch) -> None:
        if self.lessons:
            self._confer(is_last=False)
        found = self._line().gather(self.obstacle or self._shared_state(), "forward_backward")
        if peers := _gathering_peers(self.pipelines[0].root):
            found = comm.gather_objects(peers, "forward_backward", next(filter(None, found), None))
        self.obstacle = next(filter(None, found), None)
        self.pipelines[0].can_overlap = not self.obstacle
        if self.obstacle and microbatch.index and not self.is_checked:  # the first may set up
            message = f"the pipeline runs one micro-batch at a time, because {self.obstacle}"
            warnings.warn(message, stacklevel=user_level())

    def _line(self) -> channels.Channels:
        return channels.channels_of(self.pipelines[0].mesh, self.pipelines[0].axis)

    def _overlap(self, rest: list[_Microbatch], start: Tensor | None) -> None:
        pipeline = self.pipelines[0]
        ranks, chunks = pipeline.ranks, pipeline.chunks
        rank = pipeline.mesh.coordinate[pipeline.axis]
        lag = ranks if chunks == 1 else 3 * ranks  # by then, earlier stages have the gradients
        is_forked = chunks > 1 and start is not None and counter.is_enabled()
        if is_forked:
            self._fork_generator(rest, start)
        for index, chunk, is_backward in schedules.actions(
            self.schedule, rank, ranks, chunks, len(rest)
        )[1:]:
            self._advance(rest[index], is_backward)
            if is_backward and not chunk:
                self._await_sends([rest[index]], False)
                self._await_sends(rest[index - lag : index - lag + 1] * (index >= lag), True)
            elif not (is_backward or is_forked) and self._has_drawn(start):
                self._note_obstacle(_EXACT_DRAWS, is_fatal=True)
        if is_forked:
            self._generator().set_state(rest[-1].generator_state)

    def _advance(self, microbatch: _Microbatch, is_backward: bool) -> None:
        """Run a pass up to this rank's next stage. One with frozen stages may be over already."""
        if microbatch.passes > is_backward:
            return
        self.current, self._postponed.microbatch = microbatch, microbatch.index
        with self.journal.as_of(microbatch.index):
            self._resume(microbatch, is_backward)
            if is_backward:
                if change := self.journal.recount():
                    self._note_obstacle(_COUNTER.format(change), is_fatal=True)
            elif not self.pipelines or self.pipelines[0].chunks == 1:
                self._record(microbatch)
            elif changes := self.journal.look():
                self._note_obstacle(_SHARED_STATE.format(f"forward sets {changes[0]}"), True)
        while self._oldest < microbatch.index and self.microbatches[self._oldest].passes == 2:
            self._oldest += 1
            self.journal.forget_up_to(self._oldest)

    def _record(self, microbatch: _Microbatch) -> None:
        for change in self.journal.record(microbatch.index):
            if change.resumes_statistics:
                self._note_obstacle(_STATISTICS.format(change.kind), is_fatal=True)

    def _resume(self, microbatch: _Microbatch, is_backward: bool) -> None:
        if self._device is None:
            return self._backward(microbatch) if is_backward else self._forward(microbatch)
        if microbatch.thread is None:
            microbatch.thread = Pausable(functools.partial(self._both, microbatch), self._device)
        is_forked = microbatch.generator_state is not None and not is_backward
        if is_forked:
            self._generator().set_state(microbatch.generator_state)
        microbatch.thread.resume()
        if is_forked:
            microbatch.generator_state = self._generator_state()

    def _both(self, microbatch: _Microbatch) -> None:
        self._forward(microbatch)
        assert microbatch.thread
        microbatch.thread.pause()
        self._backward(microbatch)

    def _forward(self, microbatch: _Microbatch) -> None:
        with torch.profiler.record_function(f"hyper_dtensor::forward {microbatch.index}"):
            microbatch.loss = loss = self.loss_fn(microbatch.value)
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss_fn: it must return a tensor, not {type(loss).__name__}")
        if microbatch.graphs:
            self.vetoes = (
                dict.fromkeys(traces.entered_sideways(loss, microbatch.graphs), "") | self.vetoes
            )
            microbatch.graphs.clear()
        microbatch.passes, microbatch.chunk = 1, 0

    def _backward(self, microbatch: _Microbatch) -> None:
        loss, microbatch.loss = microbatch.loss, microbatch.loss.detach()
        is_last = microbatch is self.microbatches[-1]
        with (
            contextlib.nullcontext() if is_last else leaf_hooks.accumulating(),
            torch.profiler.record_function(f"hyper_dtensor::backward {microbatch.index}"),
        ):
            torch.autograd.backward(loss)
        microbatch.passes = 2

    def _await_sends(self, microbatches: Sequence[_Microbatch], *passes: bool) -> None:
        for waits in (each.sends[is_backward] for each in microbatches for is_backward in passes):
            while waits:
                waits.pop(0)()

    # Where a micro-batch is

    def enter(self, pipeline: Pipeline, stage: int | None) -> bool:
        if pipeline not in self.pipelines:
            self.pipelines.append(pipeline)
            if not self.name:
                self.name = pipeline.name
                self._choose_order()
            self._watch(pipeline)
        first, microbatch = self.pipelines[0], self.current
        if stage is not None and not microbatch.has_entered and first.chunks > 1:
            microbatch.has_entered = True
            self._record(microbatch)  # so far, micro-batches have run in their order
        if pipeline is not first and _geometry(pipeline) != _geometry(first):
            self._note_obstacle("loss_fn uses pipelines of different shapes", is_fatal=True)
            return False
        if stage is not None and microbatch.passes:
            self._reach(min(stage, microbatch.level))
        elif stage is not None and stage > microbatch.level:
            self._reach(stage)
            microbatch.marks.append((observing.next_node_number(), stage))
        return (pipeline.skips or pipeline.chunks > 1) and not self.is_checked

    def _watch(self, pipeline: Pipeline) -> None:
        """Other stages' attributes are left out while they are skipped and nothing changes."""
        self.journal.watch(outer := pipeline.outer_modules())
        own = (x for each in outer for x in modules.own_parameters(each).values() if x is not None)
        self.journal.watch_flags(map(parameter_of, own))
        is_thorough = not self.overlaps or not pipeline.skips or pipeline.has_changes
        for part in pipeline.layers:
            self.journal.watch_flags(self.survey(part).parameters)
            if is_thorough or part.site.is_here:
                self.journal.watch(self.survey(part).modules)

    def follow(self, part: Part) -> None:
        self.journal.watch(self.survey(part).modules)

    def check_hooks(self, part: Part) -> None:
        interleaves = self.overlaps and part.pipeline.chunks > 1
        if interleaves and stages.hook_makers(self.survey(part).modules) - _THREADED:
            self._note_obstacle(_SHARED_STATE.format(f'the layer "{part.name}" has hooks'), True)

    def _reach(self, level: int) -> None:
        microbatch, pipeline = self.current, self.pipelines[0]
        microbatch.level = level
        if microbatch.thread and self.overlaps:
            while microbatch.chunk < self._chunk(pipeline.mesh.coordinate[pipeline.axis]):
                microbatch.chunk += 1
                with hooks.paused():
                    microbatch.thread.pause()

    def _retrace(self) -> None:
        """In backward, the level is that of the forward op whose node is running."""
        microbatch = self.current
        if microbatch.passes and microbatch.thread and (node := _compat.current_node()):
            count = bisect.bisect(microbatch.marks, (observing.node_number(node), 1 << 30))
            self._reach(min(microbatch.marks[count - 1][1] if count else 0, microbatch.level))

    def _chunk(self, rank: int) -> int:
        """How often that rank has paused in this pass, by the time that it gets here."""
        pipeline, microbatch = self.pipelines[0], self.current
        last, ranks = pipeline.chunks - 1, pipeline.ranks
        if not last:
            return 0
        if microbatch.passes:
            return max(0, last - max(0, -((rank - microbatch.level) // ranks)))
        return max(0, (microbatch.level - rank) // ranks)

    def position(self, rank: int) -> int:
        self._retrace()
        return self._position(rank)

    def _position(self, rank: int) -> int:
        ranks = self.pipelines[0].ranks
        return self._chunk(rank) * ranks + (-rank if self.current.passes else rank)

    # What passes between ranks

    def lane(self, source: int, targets: Sequence[int]) -> Hashable:
        """Micro-batches pass each pair of chunks in order, so a lane's messages are in order."""
        self._count_message()
        pipeline, is_backward = self.pipelines[0], bool(self.current.passes)
        if self.position(source) > min(map(self._position, targets)):
            is_harmless = is_backward and pipeline.chunks == 1  # if forward flows one way
            pipeline.has_upstream_gradients |= is_harmless
            is_safe = self.schedule == "gpipe" or not pipeline.has_upstream_gradients
            if not is_harmless:
                where = "in backward" if is_backward else f"at {comm.user_line()}"
                reason = f"a stage needs a value from a later one, {where}"
                self._note_obstacle(reason, is_fatal=pipeline.chunks > 1 or not is_safe)
            elif self.obstacle and not is_safe:  # an earlier stage may have stalled
                self._note_obstacle(self.obstacle, is_fatal=True)
        return is_backward, self._chunk(source), self._chunk(targets[0])

    def await_later(self, wait: Callable[[], None]) -> None:
        self.current.sends[bool(self.current.passes)].append(wait)

    def meets(self, mesh: Mesh, what: str) -> None:
        """All ranks of `mesh` are about to wait for each other."""
        if not self.name or self.name in mesh.names:
            self._count_message()
            self._note_obstacle(f"all stages meet for {what}, at {comm.user_line()}", is_fatal=True)

    def _count_message(self) -> None:
        self.messages += 1
        if self.alone:
            raise ShardingError(
                f'the layer "{self.alone}" needs other stages, unlike in earlier calls, but their '
                f"ranks have skipped it. {skipping.OPT_OUT}"
            )

    def _note_obstacle(self, reason: str, is_fatal: bool) -> None:
        self.obstacle = self.obstacle or reason
        if self.overlaps and is_fatal:
            raise ShardingError(
                f"the pipeline has several micro-batches under way, and can't go on: {reason}. "
                "Earlier micro-batches had no such need. Do it outside loss_fn, or every time."
            )
        if self.overlaps:  # it keeps its order, which ranks with other batches may share
            warnings.warn(f"the pipeline stalls, because {reason}", stacklevel=user_level())

    def on_gradient(self, is_skipping: bool) -> None:
        self._retrace()  # so that ranks pause at one point, whether or not they skip the layer
        if not self.current.passes:  # as for a gradient penalty
            if is_skipping:
                raise ShardingError(
                    "loss_fn takes a gradient, unlike in earlier calls, through layers that the "
                    f"ranks of other stages have skipped. {skipping.OPT_OUT}"
                )
            self.vetoes = {p: "" for each in self.pipelines for p in each.layers} | self.vetoes

    def note_graph(self, part: Part, nodes: dict[Any, bool]) -> None:
        if not self.current.passes:
            self.current.graphs.append((part, nodes))

    def borrowed(self, key: Hashable, x: Tensor, site: moving.Site) -> Tensor:
        if traces.is_hooked(parameter_of(x)):  # each micro-batch's whole gradient must pass
            return moving.brought(x, site, moving.INPUT)
        copy, user = self._postponed.loan(key, x, site), weakref.ref(self.current)
        return moving.lent(x, copy, lambda: getattr(user(), "passes", 0) > 0)

    def postpone(self, leaf: Tensor) -> None:
        """The leaf's gradient is on another stage. A checkpoint's leaves can leave it there."""
        if not isinstance(leaf, nn.Parameter):
            return
        self._postponed.fetch_gradient(leaf)
        for part, survey in self.surveys.items():
            if survey.is_skipped_in_backward and any(x is leaf for x in survey.parameters):
                raise ShardingError(
                    f'another stage uses a parameter of the layer "{part.name}", unlike in earlier '
                    f"calls, but its ranks have skipped that layer. {skipping.OPT_OUT}"
                )

    # Random numbers

    def takes_draw(self, mesh: Mesh, source: torch.Generator) -> bool:
        """Whether the ranks' generators will be compared at the end, and need not be now."""
        if self.name not in mesh.names:
            return False
        self.draws += 1
        self._postponed.compare(mesh, source)
        return True

    def _generator(self) -> torch.Generator:
        assert self._device
        return _compat.default_generator(self._device)

    def _generator_state(self) -> Tensor | None:
        is_readable = self._device and agreement.has_readable_state(self._device)
        return self._generator().get_state() if is_readable else None

    def _has_drawn(self, start: Tensor | None) -> bool:
        """Only where it matters: several stages on a rank change the order of forward ops."""
        if start is None or not self.pipelines or self.pipelines[0].chunks == 1:
            return False
        return not torch.equal(start, self._generator().get_state())

    def _fork_generator(self, microbatches: list[_Microbatch], start: Any) -> None:
        """The first has begun already, with the generator's own stream."""
        source = self._generator()
        microbatches[0].generator_state = source.get_state()
        for each in microbatches[1:]:
            seed = agreement.digest(_compat.as_bytes(start) + str(each.index).encode())
            each.generator_state = source.manual_seed(seed).get_state()

    # The end

    def _confer(self, is_last: bool) -> None:
        """Owners tell what their lessons have shown, and how their parameters' gradients lie."""
        if not self.pipelines:
            return
        parts = [part for each in self.pipelines for part in each.layers]
        vetoes = {i: self.vetoes[part] for i, part in enumerate(parts) if part in self.vetoes}
        gradients = {
            i: list(map(_gradient_layout, self.surveys[part].parameters))
            for i, part in enumerate(parts)
            if is_last and part in self.skipped and part.site.is_here
        }
        found = self._line().gather((vetoes, gradients), "the end of forward_backward")
        vetoed = {parts[i]: why for i, why in sorted(e for v, _ in found for e in v.items())}
        for key, lessons in self.lessons.items():
            part = key[0]
            part.has_set_up |= vetoed.get(part, "").startswith("set")
            known = part.pipeline.knowledge.setdefault(key, skipping.Knowledge())
            known.learn(lessons, vetoed.get(part), by_size=part.has_set_up)
        self.lessons.clear()
        self.vetoes.clear()
        told = {parts[i]: layouts for _, gradients in found for i, layouts in gradients.items()}
        for part in (part for part in self.skipped if is_last and not part.site.is_here):
            own = self.surveys[part].parameters
            layouts = told.get(part) or [x.requires_grad for x in own]  # a dry run tells nothing
            for x, layout in zip(own, layouts, strict=True):
                if layout:
                    _adopt_gradient(x, layout)

    def _settle(self) -> None:
        """What all stages do together, once they are at one place in the program again."""
        for pipeline in self.pipelines:
            pipeline.has_changes = self.journal.has_changes
        if self.overlaps and (reason := self._shared_state()):
            self._note_obstacle(reason, is_fatal=True)
        self._postponed.settle()

    def _fail(self, error: BaseException) -> None:
        message = str(error)
        if not isinstance(error, channels.PeerFailure):
            message = f"{type(error).__name__}: {error}"
        for mesh, axis in [(p.mesh, p.axis) for p in self.pipelines[:1]] or stages.axes_in_use():
            place = f"position {mesh.coordinate[axis]} of {mesh.name_axes([axis])}"
            channels.channels_of(mesh, axis).fail(
                f"The pipeline stage on rank {mesh.rank_at(mesh.coordinate)}, {place}, failed in "
                f"micro-batch {self.current.index} with {message}"
            )
        for microbatch in self.microbatches:
            if microbatch.thread:
                microbatch.thread.cancel()
        for pipeline in stages.live():
            pipeline.forget()


def _gathering_peers(root: nn.Module) -> Mesh | None:
    """Ranks with other batches that gather weights with this one, and so must keep its order."""
    for module, batch in batch_axes.marked(root):
        specs = (x._spec for x in module.parameters() if isinstance(x, ShardedTensorBase))
        if batch.count > 1 and any(spec.sharded_axes.intersection(batch.axes) for spec in specs):
            return batch.across
    return None


def _gradient_layout(x: Any) -> Any:
    """False for no gradient, and True for one that lies as `x` does."""
    if x.grad is None or x.grad._spec is x._spec:
        return x.grad is not None
    spec = x.grad._spec
    return spec.dims, spec.partial, spec.strides, spec.dtype, spec.owners


def _adopt_gradient(x: Any, layout: Any) -> None:
    spec = x._spec if layout is True else Spec(x._spec.mesh, *layout)
    if x.grad is None or x.grad._spec is not spec:
        _compat.tensor_base.grad.__set__(x, skipping.absent(spec, x.device))


def _geometry(pipeline: Pipeline) -> Hashable:
    return pipeline.mesh, pipeline.axis, pipeline.chunks
