"""The tensors inside tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat

_ATOMS = (type(None), bool, int, float, str)


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `fn` applied to its tensors. A container in which nothing changes is kept."""
    return _mapped(fn, value)[0]


def _mapped(fn: Callable[[Tensor], Any], value: Any) -> tuple[Any, bool]:
    """Also says whether anything changed, since dynamo can't compare containers by identity."""
    if isinstance(value, Tensor):
        new = fn(value)
        return new, new is not value
    found = {key: _mapped(fn, part) for key, part in parts_of(value).items()}
    changes = {key: new for key, (new, is_changed) in found.items() if is_changed}
    return (rebuilt(value, changes), True) if changes else (value, False)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for part in value if type(value) is tuple else parts_of(value).values():
        if isinstance(part, Tensor):
            found.append(part)
        elif type(part) not in _ATOMS:
            found += tensors_in(part)
    return found


def is_strided(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested


def parts_of(value: Any) -> Mapping[Any, Any]:
    if value is None or isinstance(value, (int, float, str)):
        return {}
    if isinstance(value, (dict, Mapping)):
        return value
    if isinstance(value, (tuple, list)):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def rebuilt(value: Any, changes: Mapping[Any, Any]) -> Any:
    if isinstance(value, tuple):
        items = {**parts_of(value), **changes}.values()
        return getattr(type(value), "_make", type(value))(items)
    new = value.copy() if type(value) in (dict, list) else copy.copy(value)  # dynamo needs this
    _assign(new, changes)
    return new


def updated(value: Any, changes: Mapping[Any, Any]) -> Any:
    """`value` itself with other parts, or a copy if it is immutable."""
    if not _is_mutable(value):
        return rebuilt(value, changes)
    _assign(value, changes)
    return value


def _assign(container: Any, changes: Mapping[Any, Any]) -> None:
    for key, part in changes.items():
        if isinstance(container, (Mapping, list)):
            container[key] = part  # type: ignore[index]
        else:
            object.__setattr__(container, key, part)


def _is_mutable(container: Any) -> bool:
    if isinstance(container, (Mapping, list, tuple)):
        return isinstance(container, (MutableMapping, list))
    return not type(container).__dataclass_params__.frozen


class Substitution:
    """Puts `fn(x)` in the place of tensors for the length of a call, unnoticed by either side.

    Mutable containers are changed in place, so what the callee stores in them reaches the caller. A
    tensor that is found twice gets one substitute. `writes_to` counts the writes to a tensor.
    """

    def __init__(
        self, fn: Callable[[Tensor], Tensor], writes_to: Callable[[Tensor], int] = _compat.version
    ) -> None:
        self._fn, self._writes_to = fn, writes_to
        self._substitutes: dict[Tensor, Tensor] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._containers: list[Any] = []
        # Dynamo can neither compare containers by identity nor count writes, so these stay empty.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._stamps: dict[Tensor, int] = {}

    @property
    def needs_restoring(self) -> bool:
        return bool(self._containers or self._stamps)

    def apply(self, value: Any) -> Any:
        """`value` with substitutes. Only immutable containers are copied."""
        return self._applied(value)[0]

    def _applied(self, value: Any) -> tuple[Any, bool]:
        if isinstance(value, Tensor):
            new = self._substitute(value)
            return new, new is not value
        if isinstance(value, Mapping) and not _is_mutable(value):  # it has no known constructor
            return value, False
        found = {key: self._applied(part) for key, part in parts_of(value).items()}
        changes = {key: new for key, (new, is_changed) in found.items() if is_changed}
        if not changes:
            return value, False
        new = updated(value, changes)
        if _is_mutable(value):
            self._containers.append(value)
            return value, False
        if not torch.compiler.is_dynamo_compiling():
            self._copies[id(new)] = new, value
        return new, True

    def _substitute(self, x: Tensor) -> Tensor:
        if x in self._originals:  # in a container that is reached twice
            return x
        if x not in self._substitutes:
            self._substitutes[x] = new = self._fn(x)
            if new is not x:
                self._originals[new] = x
                if not torch.compiler.is_compiling():
                    self._stamps[new] = self._writes_to(new)
        return self._substitutes[x]

    def restore(self) -> None:
        """Put the originals back, wherever in their containers the callee has left them."""
        for container in self._containers:
            found = {key: self._original(part) for key, part in parts_of(container).items()}
            _assign(container, {key: old for key, (old, is_changed) in found.items() if is_changed})

    def _original(self, part: Any) -> tuple[Any, bool]:
        if not torch.compiler.is_dynamo_compiling() and id(part) in self._copies:
            return self._copies[id(part)][1], True
        if isinstance(part, (Tensor, tuple)):
            return _mapped(lambda x: self._originals.get(x, x), part)
        return part, False

    def keep_writes(self) -> None:
        """Copy in-place writes to the originals. That may communicate, so not after an error."""
        for new, stamp in self._stamps.items():
            if self._writes_to(new) == stamp or new.shape != (old := self._originals[new]).shape:
                continue
            # A leaf can have been written only with no gradient.
            with torch.no_grad() if old.is_leaf and old.requires_grad else contextlib.nullcontext():
                if new.dtype != old.dtype:  # what was left alone keeps its precision
                    new = torch.where(new != old.to(new.dtype), new.to(old.dtype), old)
                old.copy_(new)
