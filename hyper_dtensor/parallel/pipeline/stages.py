"""Have each layer of a pipelined model run on its stage."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import compiler, modules, observing, side_effects, transforms
from hyper_dtensor.comm.world import World
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.parallel.fsdp.stand_in import parameter_of
from hyper_dtensor.parallel.pipeline import moving, python_state, skipping, traces
from hyper_dtensor.parallel.pipeline.moving import Site
from hyper_dtensor.parallel.pipeline.partition import is_within
from hyper_dtensor.runtime.collectives import sends
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.redistribute import owners

_CONSTANTS = frozenset({type(None), bool, str})
_STAGE = "_hyper_dtensor_stage"  # on each layer


class Driver(Protocol):
    """What the parts of a model need of a running `forward_backward`."""

    draws: int  # so far
    messages: int
    alone: str | None  # the layer that only this rank is running
    lessons: dict[tuple[Part, Hashable], list[tuple[Hashable, skipping.Outline | None]]]
    vetoes: dict[Part, str]  # with what the layer has left behind, if that is the reason
    skipped: set[Part]

    def enter(self, pipeline: Pipeline, stage: int | None) -> bool:
        """May pause. Gives whether layers may be watched and skipped."""

    def survey(self, part: Part) -> Survey: ...

    def check_hooks(self, part: Part) -> None:
        """Before one of this rank's own layers. It may raise, so nothing must be open yet."""

    def follow(self, part: Part) -> None:
        """This rank is about to run the code of another stage's layer."""

    def borrowed(self, key: Hashable, x: Tensor, site: Site) -> Tensor: ...

    def on_gradient(self, is_skipping: bool) -> None: ...

    def note_graph(self, part: Part, nodes: dict[Any, bool]) -> None: ...


class Pipeline:
    """What the parts of one model share."""

    def __init__(self, root: nn.Module, mesh: Mesh, axis: int, chunks: int, skips: bool) -> None:
        self.root = root
        self.mesh, self.axis, self.chunks, self.skips = mesh, axis, chunks, skips
        self.name, self.ranks = mesh.names[axis], mesh.shape[axis]
        self.layers: list[Part] = []
        self.forget()
        self._register()

    def forget(self) -> None:
        self.can_overlap = False  # the last micro-batch needed nothing from a stage behind it
        self.has_upstream_gradients = False
        self.has_changes = False  # the last call's micro-batches have set attributes or flags
        self.knowledge: dict[tuple[Part, Hashable], skipping.Knowledge] = {}

    def outer_modules(self) -> list[nn.Module]:
        """Those that are in no layer."""
        found = [self.root]
        for module in found:
            found += [each for each in module.children() if _STAGE not in vars(each)]
        return found

    def _register(self) -> None:
        live().add(self)
        comm.this_rank().setdefault("pipeline axes", {})[self.mesh, self.axis] = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "knowledge": {}, "can_overlap": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()


def live() -> weakref.WeakSet[Pipeline]:
    found: weakref.WeakSet[Pipeline] = comm.this_rank().setdefault("pipelines", weakref.WeakSet())
    return found


def axes_in_use() -> list[tuple[Mesh, int]]:
    """Of all pipelines so far, since ranks may differ in which of them they have freed."""
    known = comm.known_meshes()
    return [each for each in comm.this_rank().get("pipeline axes", ()) if each[0] in known]


def stage_of(module: nn.Module) -> int | None:
    return vars(module).get(_STAGE)


def install(pipeline: Pipeline, stages: Mapping[str, int], others: Sequence[str]) -> None:
    """`stages` is by layer name, and `others` names the modules with parameters outside them."""
    root = pipeline.root
    for name, stage in stages.items():
        vars(root.get_submodule(name))[_STAGE] = stage
    if pipeline.ranks > 1:
        for name, stage in stages.items():
            pipeline.layers.append(Part(name, root.get_submodule(name), pipeline, stage))
        for layer in dict.fromkeys(map(root.get_submodule, others)):
            Part("", layer, pipeline, None)


def holders(found: Mapping[str, nn.Module], layers: Sequence[str]) -> list[str]:
    """The modules with parameters of their own that are neither in a layer nor around one."""
    return [
        name
        for name, module in found.items()
        if next(module.parameters(recurse=False), None) is not None
        and not any(is_within(name, layer) or is_within(layer, name) for layer in layers)
    ]


class _Setup(NamedTuple):
    hook_makers: set[str]
    mode: Hashable


class Survey:
    """What a layer consists of, during one `forward_backward`.

    Its `setup` is read at its first call, since the program may change that until then. Where
    stages interleave, it is read before the first pause, while all ranks still see the same.
    """

    def __init__(self, part: Part) -> None:
        self.modules, found = modules.contents_of(part.module)
        self.parameters = list(map(parameter_of, found))
        self.is_owned = all(map(_has_one_home, self.parameters))
        is_dry = bool(found) and self.parameters[0].is_meta
        self.device = torch.device("meta") if is_dry else comm.device_of(part.site.mesh)
        indices = (vars(each).get("layer_idx") for each in self.modules)
        self.is_skipped_in_backward = False
        self.cache_index = next((i for i in indices if type(i) is int), None)

    @functools.cached_property
    def setup(self) -> _Setup:
        is_training = bytes([bool(each.training) for each in self.modules])
        mode = is_training, python_state.switches_of(self.modules)
        return _Setup(hook_makers(self.modules, self.parameters), mode)


def hook_makers(found: Sequence[nn.Module], parameters: Sequence[Tensor] = ()) -> set[str]:
    """The other packages that have put hooks on them."""
    makers = {getattr(hook, "__module__", "") for hook in side_effects.hooks_of(found, parameters)}
    return {str(each).partition(".")[0] for each in makers} - {"hyper_dtensor"}


def _has_one_home(x: Tensor) -> bool:
    """Adding to a gradient that the user has put elsewhere takes other ranks."""
    if not (isinstance(x, ShardedTensorBase) and x._spec.owners):
        return False
    if not x.is_leaf or (grad := x.grad) is None:
        return True
    return isinstance(grad, ShardedTensorBase) and grad._spec.owners == x._spec.owners


class Part:
    """Takes the place of the method that runs a module with its hooks.

    A layer has a `stage`. Any other part runs where its parameters are or, if its input is further
    along, borrows them. So does the second user of a tied weight.
    """

    def __init__(self, name: str, module: nn.Module, pipeline: Pipeline, stage: int | None) -> None:
        self.name, self.module, self.pipeline, self.stage = name, module, pipeline, stage
        self.site = Site(pipeline.mesh, pipeline.axis, (stage or 0) % pipeline.ranks)
        self.has_set_up = False  # something, as a table that a longer input will make it grow
        self.slots = [  # of the parameters that it may have to borrow
            (each, key)
            for each in ([module] if stage is None else module.modules())
            for key, x in each.named_parameters(recurse=False, remove_duplicate=False)
            if stage is None or moving.owner_of(x, pipeline.name) != self.site.rank
        ]
        self.__wrapped__ = getattr(module, modules.CALL_WITH_HOOKS)
        vars(module)[modules.CALL_WITH_HOOKS] = self

    @modules.not_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _begin(self, args, kwargs)
        if call is None:
            return self.__wrapped__(*args, **kwargs)
        if call.is_skipped:
            return call.output
        try:
            call.output = self.__wrapped__(*call.args, **call.kwargs)
        finally:
            _restore(call)
        return _finish(call)

    def site_for(self, inputs: Sequence[Tensor]) -> Site | None:
        if self.stage is not None:
            return self.site
        mesh, axis, name = self.site.mesh, self.site.axis, self.pipeline.name
        own = [modules.own_parameters(module).get(key) for module, key in self.slots]
        # Token ids are smaller than the table that they would fetch.
        found = {
            moving.owner_of(x, name) for x in (*own, *filter(Tensor.is_floating_point, inputs))
        }
        if not (ranks := [rank for rank in found if rank is not None]):
            return None
        return Site(mesh, axis, max(ranks, key=lambda rank: sends.position(mesh, axis, rank)))


def _scan(values: Any, tensors: list[Tensor], objects: list[Any], kinds: list[Any]) -> None:
    """A mutable container is the layer's to read, so what is in it moves only when it is used."""
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            kinds.append(value)
        elif isinstance(value, Tensor):
            tensors.append(value)
            kinds.append(Tensor)
        elif kind is tuple:
            kinds.append((tuple, len(value)))
            _scan(value, tensors, objects, kinds)
        elif kind is int or kind is float:  # which may switch something on, as a dropout rate does
            kinds.append((kind, bool(value)))
        else:
            objects.append(value)
            kinds.append(kind)


def _replaced(value: Any, new: Mapping[int, Tensor]) -> Any:
    if type(value) is tuple:
        return tuple(_replaced(each, new) for each in value)
    return new.get(id(value), value)


class _Call:
    """One call of a part."""

    output: Any = None
    is_skipped = False
    lesson: tuple[Part, Hashable] | None = None
    outline: skipping.Outline | None = None
    passage: skipping.Passage | None = None
    watch: traces.Watch | None = None
    cache: Any = None

    def __init__(self, part: Part, site: Site, driver: Driver | None, args: Any, kwargs: Any):
        self.part, self.site, self.driver, self.args, self.kwargs = part, site, driver, args, kwargs
        self.inputs: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor, int]] = []  # each with its original and version
        self.loans: list[tuple[dict[str, Any], str, Tensor]] = []

    def substitute(self, new: Mapping[int, Tensor]) -> None:
        self.args = _replaced(self.args, new)
        self.kwargs = {key: _replaced(value, new) for key, value in self.kwargs.items()}
        self.inputs = [new.get(id(x), x) for x in self.inputs]

    def bring(self, inputs: list[Tensor]) -> None:
        """What needs a gradient comes to the stage even if all ranks have it."""
        site, new, self.inputs = self.site, {}, inputs
        wanted = site.owners
        for x in inputs:
            if isinstance(x, ShardedTensorBase) and (spec := x._spec).mesh is site.mesh:
                if spec.owners == wanted:
                    continue
                is_away = bool(spec.used_axes) and not owners.is_at(spec, wanted)
            else:
                is_away = False
            is_tracked = x.requires_grad and torch.is_grad_enabled() and x.layout == torch.strided
            if (is_away or is_tracked) and id(x) not in new:
                new[id(x)] = copy = moving.brought(x, site, moving.INPUT)
                self.copies.append((copy, x, _compat.version(copy)))
        if new:
            self.substitute(new)

    def borrow(self) -> None:
        for module, key in self.part.slots:
            table = modules.own_parameters(module)
            owner = moving.owner_of(x := table.get(key), self.part.pipeline.name)
            if x is None or owner in (None, self.site.rank) or x._spec.mesh is not self.site.mesh:
                continue
            if self.driver and torch.is_grad_enabled():
                table[key] = self.driver.borrowed((module, key, self.site), x, self.site)
            else:
                table[key] = moving.brought(x, self.site, moving.INPUT)
            self.loans.append((table, key, x))
            self.copies.append((table[key], x, _compat.version(table[key])))

    def restore(self) -> None:
        for table, key, x in self.loans:
            table[key] = x
        if self.watch:
            self.watch.close()
        if self.driver:
            self.driver.alone = None

    def finish(self) -> Any:
        if self.outline:
            return self._leave()
        if self.lesson:
            self._note_lesson()
        for copy, x, version in self.copies:
            if _compat.version(copy) != version:
                with torch.set_grad_enabled(torch.is_grad_enabled() and not x.is_leaf):
                    x.copy_(copy)
            elif any(copy is each for each in self.inputs):
                for key in traces.user_hooks(copy):  # they are for the gradient from all its users
                    x.register_hook(_compat.gradient_hooks(copy).pop(key))
        for x in skipping.parts_of(self.output)[1]:
            is_new = isinstance(x, ShardedTensorBase) and not any(x is y for y in self.inputs)
            if is_new and x.grad_fn is not None and x._spec.owners == self.site.owners:
                x.register_hook(_FetchGradient(self.site))
                _compat.put_last_first(_compat.gradient_hooks(x))  # as where `Leave` fetches it
        return self.output

    # Skipping

    def consider_skipping(self, driver: Driver, objects: list[Any], kinds: list[Any]) -> None:
        part = self.part
        survey = driver.survey(part)
        if survey.setup.hook_makers or not survey.is_owned:
            return
        self.survey, self.objects = survey, objects
        for value in objects:
            if skipping.unused_cache(value, survey.cache_index):
                self.cache = value
        tensors = skipping.kind_of(self.inputs, self.site.mesh.device)
        trains = any(x.requires_grad for x in survey.parameters)  # in this micro-batch
        key: Any = (
            part,
            (survey.setup.mode, trains, self.cache is None, tensors, *self.kwargs, *kinds),
        )
        known = part.pipeline.knowledge.get(key)
        self.outline = known.find(self.inputs) if known else None
        if self.outline and not part.pipeline.skips:
            self.outline = None
            return
        if self.outline and self.site.is_here and hook_makers(survey.modules):
            raise _refusal(part, "has hooks")
        if self.outline:
            self._enter(driver, self.outline)
        elif known and known.is_hopeless:
            return
        elif _compat.backward_id() < 0 or (not known and key not in driver.lessons):
            self.lesson = key  # a checkpoint's second call would keep what it recomputes
        else:
            return
        if not self.is_skipped:
            self.before = driver.draws, driver.messages
            if self.site.is_here and (self.lesson or _compat.backward_id() < 0):
                # These hold references to arguments, so they come before those are counted.
                self.contents = python_state.Contents(objects)
                self.surroundings = self.lesson and python_state.Surroundings(survey.modules)
                self.watch = traces.Watch(survey.modules, self.inputs, self.site.mesh)
                self.references = list(map(side_effects.python_references, self.inputs))

    def _enter(self, driver: Driver, outline: skipping.Outline) -> None:
        inputs, survey, tracked = self.inputs, self.survey, []
        self.passage = passage = skipping.Passage(self.site, outline, inputs, driver.on_gradient)
        self.given = inputs
        if torch.is_grad_enabled():
            tracked, survey.is_skipped_in_backward = [x for x in inputs if x.requires_grad], True
        driver.skipped.add(self.part)
        if self.site.is_here:
            self.entered = skipping.Enter.apply(passage, *tracked) if tracked else ()
            self.substitute(dict(zip(map(id, tracked), self.entered, strict=True)))
            driver.alone = self.part.name
            return
        if outline.draws:
            traces.draw_keys(comm.device_of(self.site.mesh), outline.draws)
        is_dry = not survey.parameters and any(x.is_meta for x in inputs)
        anchor = _anchor(torch.device("meta") if is_dry else survey.device)
        new = skipping.skip(passage, anchor, tracked) if passage.specs else ()
        self.output, self.is_skipped = outline.filled(inputs, new), True
        self._drop_cache()

    def _drop_cache(self) -> None:
        if self.cache is not None:
            self.cache.layers[self.survey.cache_index] = skipping.UnreadEntry(skipping.refuse_read)

    def _leave(self) -> Any:
        outline, passage, driver = self.outline, self.passage, self.driver
        assert outline and passage and driver
        self._drop_cache()
        fault = self.watch and self._left_behind(outline.draws, ())
        if not skipping.fits(self.output, outline, self.inputs, passage):
            fault = "returned other shapes, types or tensors"
        if fault:
            raise _refusal(self.part, fault)
        pairs = zip(skipping.parts_of(self.output)[1], outline.results, strict=True)
        new = [x for x, result in pairs if result and result.is_new]
        return outline.filled(
            self.given, new and skipping.Leave.apply(passage, *new, *self.entered)
        )

    def _left_behind(self, draws: int, allowed: Sequence[Any]) -> str | None:
        assert self.watch
        returned = set(map(id, skipping.parts_of(self.output)[1])) | self.watch.held_for_backward()
        now = list(map(side_effects.python_references, self.inputs))
        counts = zip(map(id, self.inputs), self.references, now, strict=True)
        if World.simulated and World.simulated.size > self.part.pipeline.ranks:
            # Other ranks may have run meanwhile, and may share the plain ones.
            returned |= {id(x) for x in self.inputs if not isinstance(x, ShardedTensorBase)}
        if any(new > old and key not in returned for key, old, new in counts):
            return "kept an argument"
        if trace := self.watch.left_behind(returned | set(map(id, allowed)), draws):
            return trace
        if self.surroundings and (trace := self.surroundings.changed()):
            return trace
        return "wrote to an argument" if self.contents.have_changed() else None

    def _note_lesson(self) -> None:
        driver, part = self.driver, self.part
        assert driver and self.lesson
        draws, entry = driver.draws - self.before[0], None
        if self.cache is not None:
            entry = self.cache.layers[self.survey.cache_index]
        cached = skipping.cached_values(self.objects) if self.watch else []
        if self.watch and (trace := self._left_behind(draws, cached)):
            driver.vetoes[part] = trace
        elif cached and entry is None and self._left_behind(draws, ()):
            driver.vetoes.setdefault(part, "")
        outline = skipping.outline_of(self.output, self.inputs, self.site, draws)
        if driver.messages != self.before[1]:
            outline = None
        if self.watch and outline:
            if (nodes := self._own_graph()) is None:
                driver.vetoes.setdefault(part, "")
            else:
                driver.note_graph(part, nodes)
        driver.lessons.setdefault(self.lesson, []).append((skipping.sizes_of(self.inputs), outline))
        if entry is not None:
            fetch = functools.partial(_read_entry, weakref.ref(driver), part, entry)
            self.cache.layers[self.survey.cache_index] = skipping.UnreadEntry(fetch)

    def _own_graph(self) -> dict[Any, bool] | None:
        """None unless its results are tied to the rest of the program only by its arguments."""
        parts = [x for x in skipping.parts_of(self.output)[1] if x is not None]
        new = [x for x in parts if not any(x is y for y in self.inputs)]
        if any(traces.shares_memory(x, self.inputs) for x in new):
            return None
        tracked = [x for x in self.inputs if x.requires_grad and torch.is_grad_enabled()]
        return traces.closed_graph(new, tracked, self.survey.parameters)


def _refusal(part: Part, fault: str) -> ShardingError:
    return ShardingError(
        f'the layer "{part.name}" {fault}, unlike in earlier calls. The ranks of other stages have '
        f"skipped it, and so have missed that. {skipping.OPT_OUT}"
    )


def _read_entry(reference: weakref.ref[Driver], part: Part, entry: Any) -> Any:
    if driver := reference():
        driver.vetoes.setdefault(part, "")
    return entry


@functools.lru_cache(64)
def _anchor(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device, requires_grad=True)


class _FetchGradient:
    """One message, where each of the ops that read the gradient would send it again."""

    __torch_unserializable__ = True

    def __init__(self, site: Site) -> None:
        self.site = site

    def __call__(self, grad: Tensor | None) -> Any:
        if driver := comm.this_rank().get(comm.SCHEDULE):
            driver.on_gradient(is_skipping=False)
        return moving.gradient_at(self.site, grad)


def _start(part: Part, args: Any, kwargs: Any) -> _Call | None:
    driver: Driver | None = comm.this_rank().get(comm.SCHEDULE)
    if driver and driver.alone:
        return None
    may_skip = driver.enter(part.pipeline, part.stage) if driver else False
    inputs: list[Tensor] = []
    objects: list[Any] = []
    kinds: list[Any] = []
    _scan((*args, *kwargs.values()), inputs, objects, kinds)
    if (site := part.site_for(inputs)) is None:
        return None
    if driver and part.stage is not None and site.is_here:
        driver.check_hooks(part)
    call = _Call(part, site, driver, args, kwargs)
    call.bring(inputs)
    if part.slots:
        call.borrow()
    elif driver and may_skip and part.stage is not None:
        call.consider_skipping(driver, objects, kinds)
    if driver and part.stage is not None and not (site.is_here or call.is_skipped):
        driver.follow(part)
    return call


@compiler.never_compiled
def _begin(part: Part, args: Any, kwargs: Any) -> _Call | None:
    """Under `torch.func`, each op sends what it needs by itself."""
    if transforms.are_active():
        return None
    with observing.no_function_modes():
        return _start(part, args, kwargs)


_restore = modules.uncompiled(_Call.restore)
_finish = modules.unobserved(_Call.finish)
