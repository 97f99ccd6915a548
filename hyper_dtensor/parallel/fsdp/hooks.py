"""Divide a model into fully sharded layers, and have each call gather its own."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import modules
from hyper_dtensor.parallel import input_check
from hyper_dtensor.parallel.fsdp import mixed_precision
from hyper_dtensor.parallel.fsdp.schedule import Layer, Options, Schedule
from hyper_dtensor.parallel.fsdp.weight import Slot
from hyper_dtensor.runtime.core.containers import Substitution
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import widening

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def listed_layers(module: nn.Module) -> list[nn.Module]:
    """The items of the outermost containers that have parameters."""
    found = []
    for child in module.children():
        if not isinstance(module, _CONTAINERS) or isinstance(child, _CONTAINERS[:2]):
            found += listed_layers(child)
        elif next(child.parameters(), None) is not None:
            found.append(child)
    return found


class _Entry:
    """Takes the place of a method that runs a module. Unlike hooks, it cleans up after Ctrl-C.

    A layer has one around its hooks and one around `forward`. Its submodules get the second, for
    when they are called directly or recomputed alone. Those step aside while the layer runs, so
    that all layers can share one compiled graph.
    """

    def __init__(self, module: nn.Module, name: str, layer: Layer, division: _Division) -> None:
        self.module, self.layer, self.division = module, layer, division
        self.casts_inputs = False
        self.compiled: Any = None
        self.__wrapped__ = getattr(module, name)
        self.is_own = name in vars(module)  # as opposed to its class's
        vars(module)[name] = self

    def __getattr__(self, name: str) -> Any:
        """What callers read of a method, such as its arguments' names."""
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @modules.not_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.layer
        run = self._with_cast_inputs if self.casts_inputs else self.compiled or self.__wrapped__
        if layer.running or layer.is_covered:
            with mixed_precision.mixing(layer.schedule.options.dtype):
                return run(*args, **kwargs)
        self.division.follow_changes()
        layer, call, casts = self.layer, _begin(self), []
        try:
            casts = layer.cast_transformed()
            with mixed_precision.mixing(layer.schedule.options.dtype):
                output = run(*args, **kwargs)
        finally:
            for slot, original, cast in casts:
                slot.put(original, instead_of=cast)
            _end(call)
        layer.finish(call.gathered, (args, kwargs), output)
        return output

    @modules.not_traced
    def _with_cast_inputs(self, *args: Any, **kwargs: Any) -> Any:
        substitution = Substitution(self._cast)
        try:
            args, kwargs = _apply(substitution, (args, kwargs))
            output = (self.compiled or self.__wrapped__)(*args, **kwargs)
        finally:
            _restore(substitution)
        _keep_writes(substitution)
        return output

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": None}

    def _cast(self, x: Tensor) -> Tensor:
        return mixed_precision.cast(x, self.layer.schedule.options.dtype)

    @modules.uncompiled
    def _hide(self) -> list[_Entry]:
        inner = self.division.inner[self.layer]
        hidden = [e for e in inner if not e.is_own and vars(e.module).get("forward") is e]
        for each in hidden:
            del vars(each.module)["forward"]
        return hidden


class _Call:
    """A layer that is running."""

    def __init__(self, entry: _Entry) -> None:
        self.entry, self.layer = entry, entry.layer
        self.enter()

    def enter(self) -> None:
        self.gathered, self.hidden, self.is_open = self.layer.enter(), self.entry._hide(), True

    def leave(self) -> None:
        if self.is_open:
            self.is_open = False
            for each in self.hidden:
                vars(each.module)["forward"] = each
            self.layer.leave(self.gathered)


class _Running(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call] = []


_running = _Running()


@modules.uncompiled
def _begin(entry: _Entry) -> _Call:
    _running.calls.append(call := _Call(entry))
    return call


@modules.uncompiled
def _end(call: _Call) -> None:
    _running.calls.pop()
    call.leave()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A context in which another thread may call the layers that this one is in."""
    for call in reversed(_running.calls):
        call.leave()
    yield
    for call in _running.calls:
        call.enter()


class _RootEntry(_Entry):
    """The ranks' calls are compared before the first gather, which comes before any hook."""

    @modules.not_traced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (check := input_check.taken_over(self.module)) is None:
            return _Entry.__call__(self, *args, **kwargs)
        try:
            _begin_check(check, self.module, args, kwargs)
            return _Entry.__call__(self, *args, **kwargs)
        finally:
            _end_check(check)


_begin_check = modules.uncompiled(input_check.InputCheck.begin)
_end_check = modules.uncompiled(input_check.InputCheck.end)
_apply = modules.uncompiled(Substitution.apply)
_restore = modules.uncompiled(Substitution.restore)
_keep_writes = modules.uncompiled(Substitution.keep_writes)


class _Division:
    """Which layer each module and parameter of a model belongs to.

    A parameter belongs to the innermost layer that contains every module that holds it. Where
    nothing is gathered, the root has them all too, so that its call need not stop at each layer.
    """

    def __init__(
        self,
        root: nn.Module,
        chosen: Collection[nn.Module],
        axes: Mapping[str, frozenset[str]],
        options: Options,
    ) -> None:
        self.root, self.schedule = root, Schedule(options)
        self.axes = dict(axes)  # by the parameters' names
        self.layers: dict[nn.Module, Layer] = {}
        self.entries: dict[nn.Module, _Entry] = {}  # around each `forward`
        self.inner: dict[Layer, list[_Entry]] = {}
        self.seen: tuple[list[nn.Module], list[Any]] = [], []
        self._divide({root, *chosen})

    @modules.uncompiled
    def follow_changes(self) -> None:
        """Between passes, take in the parameters and submodules that were added or removed."""
        is_between = not self.schedule.depth and _compat.backward_id() < 0
        if is_between and modules.members_of(self.seen[0]) != self.seen[1]:
            self.schedule.tidy()
            self._divide(())

    def _divide(self, new_layers: Collection[nn.Module]) -> None:
        paths: dict[str, list[Layer]] = {}  # by submodule name, from the outermost
        slots: dict[Tensor, Slot] = {}
        homes: dict[Tensor, list[Layer]] = {}
        known = {
            holder: slot.axes
            for layer in self.schedule.layers
            for slot in layer.slots
            for holder in slot.holders
        }
        usual = frozenset[str]().union(*self.axes.values())
        for prefix, module in self.root.named_modules(remove_duplicate=False):
            path = paths.get(prefix.rpartition(".")[0], [])
            if module in new_layers and module not in self.layers:
                self.layers[module] = Layer(self.schedule, path[-1] if path else None)
            if layer := self.layers.get(module):
                layer.slots, self.inner[layer], path = [], [], [*path, layer]
            paths[prefix] = path
            for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
                by_name = self.axes.get(full := f"{prefix}.{name}".lstrip("."), usual)
                slot = slots.setdefault(x, Slot([], known.get((module, name), by_name), full))
                slot.holders.append((module, name))
                homes[x] = [layer for layer in homes.get(x, path) if layer in path]
        for x, slot in slots.items():
            homes[x][-1].slots.append(slot)
            if isinstance(x, ShardedTensorBase):
                self.schedule.offload(x)
                if self.schedule.options.batch:
                    widening.mark_parameter(x)
        for prefix, module in self.root.named_modules():
            layer = paths[prefix][-1]
            has_weights = any(homes[x][-1] is layer for x in module.parameters())
            self._wrap(module, layer, has_weights)
        self.schedule.is_whole = self.schedule.options.are_aliases(slots)
        if self.schedule.is_whole:
            root = self.layers[self.root]
            root.slots = list(slots.values())
            self.inner[root] = [entry for each in self.inner.values() for entry in each]
        self.seen = (found := list(self.root.modules())), modules.members_of(found)

    def _compile(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """`Module.compile` for the innermost layers, whose weights are gathered between graphs."""
        inside = {each: self.layers[each] for each in module.modules() if each in self.layers}
        outer = {enclosing for layer in inside.values() for enclosing in layer.enclosing}
        for each, layer in inside.items():
            entry = self.entries[each]
            options = {**kwargs, "fullgraph": False} if layer in outer else kwargs
            entry.compiled = torch.compile(entry.__wrapped__, *args, **options)

    def _wrap(self, module: nn.Module, layer: Layer, has_weights: bool) -> None:
        options, entry = self.schedule.options, self.entries.get(module)
        # A module with a `forward` of its own may be run as a shallow copy, as experts are.
        if options.dtype and not entry and "forward" not in vars(module):
            mixed_precision.cover_methods(module, options.dtype)
        if module in self.layers:
            if not entry:
                entry = self.entries[module] = _Entry(module, "forward", layer, self)
                entry.casts_inputs = options.dtype is not None and options.cast_inputs
                kind = _RootEntry if module is self.root else _Entry
                kind(module, modules.CALL_WITH_HOOKS, layer, self)
                vars(module)["compile"] = functools.partial(self._compile, module)
        elif entry or has_weights or (options.dtype and any(True for _ in module.buffers())):
            entry = self.entries[module] = entry or _Entry(module, "forward", layer, self)
            entry.layer = layer
            self.inner[layer].append(entry)


def install(
    root: nn.Module,
    chosen: Collection[nn.Module],
    axes: Mapping[str, frozenset[str]],
    dtype: torch.dtype | None,
    **options: Any,
) -> None:
    """Make a layer of each of `chosen`, and one of the rest. `axes` is by parameter name.

    Layers gather what their modules hold when they are called, so also a parameter that is replaced
    or added later. One under a new name is gathered over all of the plan's axes.
    """
    _Division(root, chosen, axes, Options(dtype, **options))


def run_as_root(root: nn.Module, owner: Any, name: str) -> None:
    """Have that method of `owner` find the weights as the `forward` of the model `root` does."""
    if type(vars(owner).get(name)) is not _Entry:
        entry = vars(root)[modules.CALL_WITH_HOOKS]
        _Entry(owner, name, entry.layer, entry.division)


def is_installed(root: nn.Module) -> bool:
    calls = (vars(each).get(modules.CALL_WITH_HOOKS) for each in root.modules())
    return any(isinstance(call, _Entry) for call in calls)
