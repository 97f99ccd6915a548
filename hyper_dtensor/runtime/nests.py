"""The tensors inside tuples, lists, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_tensors(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `fn` applied to its tensors. A container in which nothing changes is kept."""
    if isinstance(value, Tensor):
        return fn(value)
    mapped = ((key, old, map_tensors(fn, old)) for key, old in parts_of(value).items())
    changes = {key: new for key, old, new in mapped if new is not old}
    return rebuilt(value, changes) if changes else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for part in parts_of(value).values() for x in tensors_in(part)]


def parts_of(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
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
    new = copy.copy(value)
    for key, part in changes.items():
        if isinstance(value, (Mapping, list)):
            new[key] = part
        else:
            object.__setattr__(new, key, part)
    return new
