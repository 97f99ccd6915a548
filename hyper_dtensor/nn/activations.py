"""Hooks that bring a submodule's inputs and outputs into a layout."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout import convert
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import placements_on, resolve
from hyper_dtensor.layout.placement import as_placement
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.nn.draft import blaming
from hyper_dtensor.runtime import boundary
from hyper_dtensor.runtime.watch import Cause

Pin = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class ToLayout:
    """A pin for all mesh axes. `subject` is its key in the plan."""

    subject: str
    mesh: Mesh
    placements: Any

    def __post_init__(self) -> None:
        given = getattr(self.placements, "placements", self.placements)
        listed = list(given) if isinstance(given, (tuple, list)) else []
        by_axis = any(map(as_placement, listed))
        ndim = getattr(self.placements, "_ndim", None) or convert.MAX_DIMS
        with blaming(f'"{self.subject}"'):  # all that can be checked with no tensor
            placements_on(self.mesh, self.placements, ndim if by_axis else len(listed))

    def __call__(self, x: Tensor) -> Tensor:
        with blaming(f'"{self.subject}" on shape {list(x.shape)}'):
            dims, partial = resolve(self.mesh, self.placements, x.shape)
        goal = Spec(self.mesh, dims, partial, x.stride(), x.dtype)
        cause = Cause("shard_module", f'the plan has "{self.subject}"', is_explicit=True)
        moved: Tensor = boundary.redistribute(x, goal, cause)
        return moved


def check_port(module: nn.Module, port: str, subject: str) -> None:
    """A port is "input" or "output", for the first tensor, or one with ".position" or ".name"."""
    if not (found := re.fullmatch(r"(input|output)(?:\.(\w+))?", port)):
        raise ShardingError(
            f'plan: "{subject}": after the colon comes "input" or "output", '
            'or one of them with a position or name, such as "input.mask" or "output.1"'
        )
    if found[1] == "input" and found[2] and not found[2].isdigit():
        parameters = inspect.signature(module.forward).parameters
        if found[2] not in parameters and not any(
            p.kind == p.VAR_KEYWORD for p in parameters.values()
        ):
            raise ShardingError(
                f'plan: "{subject}": {type(module).__name__}.forward has no argument '
                f'"{found[2]}", only {", ".join(parameters)}'
            )


def attach(module: nn.Module, port: str, pin: Pin) -> None:
    side, _, key = port.partition(".")
    place: str | int = int(key) if key.isdigit() else key
    if side == "output":
        module.register_forward_hook(_OutputHook(place, pin))
        return
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    module.register_forward_pre_hook(_InputHook(place, pin, names), with_kwargs=True)


@dataclasses.dataclass(eq=False)
class _InputHook:
    place: str | int
    pin: Pin
    names: list[str]  # of the arguments that can come by position

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        place = self.place
        if place == "":
            in_order = [*range(len(args)), *(n for n in self.names if n in kwargs), *kwargs]
            given = {**dict(enumerate(args)), **kwargs}
            place = next((key for key in in_order if isinstance(given[key], Tensor)), 0)
        if place in self.names[: len(args)]:
            place = self.names.index(place)
        elif isinstance(place, int) and len(args) <= place < len(self.names):
            place = self.names[place]
        if isinstance(place, int) and place < len(args):
            return (*args[:place], map_tensors(self.pin, args[place]), *args[place + 1 :]), kwargs
        if place in kwargs:
            return args, {**kwargs, place: map_tensors(self.pin, kwargs[place])}
        return None  # an optional argument


@dataclasses.dataclass(eq=False)
class _OutputHook:
    place: str | int
    pin: Pin

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and self.place in ("", 0):
            return self.pin(output)
        parts, place = _parts(output), self.place
        if place == "":
            place = next((key for key, x in parts.items() if isinstance(x, Tensor)), 0)
        if isinstance(place, int) and place not in parts and place < len(parts):
            place = list(parts)[place]
        if place not in parts:
            raise ShardingError(
                f"plan: the output of {type(module).__name__} has no part {place!r}: "
                f"it is a {type(output).__name__} with {list(parts)}"
            )
        return _rebuilt(output, {place: map_tensors(self.pin, parts[place])})


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `fn` applied to its tensors. A container in which nothing changes is kept."""
    if isinstance(value, Tensor):
        return fn(value)
    mapped = ((key, old, map_tensors(fn, old)) for key, old in _parts(value).items())
    changes = {key: new for key, old, new in mapped if new is not old}
    return _rebuilt(value, changes) if changes else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for part in _parts(value).values() for x in tensors_in(part)]


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _rebuilt(value: Any, changes: Mapping[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = {**_parts(value), **changes}.values()
        return getattr(type(value), "_make", type(value))(items)
    new = copy.copy(value)
    for key, part in changes.items():
        if isinstance(value, (Mapping, list)):
            new[key] = part  # type: ignore[index]
        else:
            object.__setattr__(new, key, part)
    return new
