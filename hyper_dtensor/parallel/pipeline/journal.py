"""Show each micro-batch the model as it has left it, though later ones have started since.

A program may set a module's attributes or freeze parameters for one micro-batch, as in switching
adapters. Its backward pass, which may recompute, and its later stages must still find them so.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from hyper_dtensor._compat.modules import own_buffers

_ABSENT = object()
_NUMBERS = int, float
_is_trained, _is_leaf = operator.attrgetter("requires_grad"), operator.attrgetter("is_leaf")


class Change(NamedTuple):
    """Of an item in a module's table of attributes or buffers, or of a parameter's flag."""

    kind: str  # the name of the module's class
    holder: dict[str, Any] | Tensor
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.kind}.{self.key}"

    @property
    def resumes_statistics(self) -> bool:
        """In evaluation mode, a norm's backward reads the running statistics themselves."""
        if self.key != "training" or not self.new or isinstance(self.holder, Tensor):
            return False
        return dict(self.holder["_buffers"].items()).get("running_mean") is not None

    def put(self, value: Any) -> None:
        if isinstance(self.holder, Tensor):
            self.holder.requires_grad_(value)
        elif value is _ABSENT:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


class Journal:
    """The changes to some modules, by micro-batch."""

    def __init__(self) -> None:
        self.has_changes = False  # after the first micro-batch, which may set things up
        self._modules: dict[nn.Module, None] = {}
        self._tables: list[dict[str, Any]] = []  # two for each module
        self._copies: list[dict[str, Any]] = []
        self._parameters: list[Tensor] = []
        self._flags: list[bool] = []
        self._entries: list[tuple[int, Change]] = []
        self._counters: set[tuple[int, str]] = set()

    def watch(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._modules:
                self._modules[module] = None
                self._tables += (tables := (vars(module), own_buffers(module)))
                self._copies += map(dict, tables)

    def watch_flags(self, parameters: Iterable[Tensor]) -> None:
        self._parameters += (leaves := list(filter(_is_leaf, parameters)))
        self._flags += map(_is_trained, leaves)

    def look(self) -> list[Change]:
        """What has changed since the last look."""
        found = []
        if (flags := list(map(_is_trained, self._parameters))) != self._flags:
            states = zip(self._parameters, self._flags, flags, strict=True)
            found = [Change("Parameter", x, "requires_grad", a, b) for x, a, b in states if a != b]
            self._flags = flags
        if not _have_same_values(self._tables, self._copies):
            modules = list(self._modules)
            for i, (now, before) in enumerate(zip(self._tables, self._copies, strict=True)):
                if not _have_same_values([now], [before]):
                    found += _differences(type(modules[i // 2]).__name__, now, before)
                    self._copies[i] = dict(now)
        return found

    def record(self, index: int) -> list[Change]:
        """The changes since the last look are those of that micro-batch."""
        changes = self.look()
        self._entries += [(index, each) for each in changes]
        self._counters |= {(id(each.holder), each.key) for each in changes}
        self.has_changes |= bool(changes and index)
        return changes

    def recount(self) -> Change | None:
        """A number or buffer that has changed since the last look and in a record too."""
        again = [each for each in self.look() if (id(each.holder), each.key) in self._counters]
        buffers = set(map(id, self._tables[1::2] if again else ()))
        return next((e for e in again if type(e.new) in _NUMBERS or id(e.holder) in buffers), None)

    def forget_up_to(self, index: int) -> None:
        """No earlier micro-batch is under way."""
        self._entries = [entry for entry in self._entries if entry[0] > index]

    @contextlib.contextmanager
    def as_of(self, index: int) -> Iterator[None]:
        """A context without the changes of later micro-batches."""
        later = [change for number, change in self._entries if number > index]
        self._put([(change, change.old) for change in reversed(later)])
        try:
            yield
        finally:
            self._put([(change, change.new) for change in later])

    def _put(self, values: list[tuple[Change, Any]]) -> None:
        for change, value in values:
            change.put(value)
        if values:
            self.look()


def _have_same_values(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> bool:
    ours, theirs = (itertools.chain.from_iterable(map(dict.values, each)) for each in (a, b))
    return list(map(len, a)) == list(map(len, b)) and all(map(operator.is_, ours, theirs))


def _differences(kind: str, now: dict[str, Any], before: dict[str, Any]) -> list[Change]:
    found = []
    for key in now | before:
        old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
        is_equal = old is new or (type(old) is type(new) in (*_NUMBERS, str) and old == new)
        if not (is_equal or key == "forward" or key.startswith("_hyper_dtensor")):
            found.append(Change(kind, now, key, old, new))
    return found
