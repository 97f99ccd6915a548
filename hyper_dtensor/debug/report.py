"""What `explain()` found, as data, as text and as JSON."""

from __future__ import annotations

import dataclasses
import json
import linecache
import os
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MAX_DISTINCT = 10_000


@dataclass(frozen=True)
class Collective:
    kind: str  # all_reduce, reduce_scatter, all_gather, all_to_all, scatter or broadcast
    axis: str | tuple[str, ...]  # a tuple for one collective over several mesh axes
    nbytes: int  # the larger of a rank's input and output, on the rank that has the most
    op: str  # as the dispatcher names it: "addmm" for `F.linear`
    reason: str
    source: str  # file:line, which in backward is that of the forward call
    module: str = ""
    call: str = ""  # the torch function at `source`: "linear"
    operands: str = ""  # the sharded tensors that `call` was given
    is_backward: bool = False
    is_explicit: bool = False  # asked for, as by `redistribute`

    @property
    def axes(self) -> str:
        return self.axis if isinstance(self.axis, str) else " and ".join(self.axis)


@dataclass(frozen=True)
class Fallback:
    """An op that gathered its operands and ran replicated, for want of a rule."""

    op: str
    operands: str
    source: str
    module: str = ""


@dataclass
class _Group:
    """Events that differ at most in their module."""

    count: int = 0
    modules: dict[str, None] = dataclasses.field(default_factory=dict)


class Report:
    """`collectives` and `fallbacks` are in program order. Printing groups the repeats."""

    def __init__(self, keeps_order: bool = True) -> None:
        """Without `keeps_order` both lists stay empty, so that a whole run fits in memory."""
        self._keeps_order = keeps_order
        self.collectives: list[Collective] = []
        self.fallbacks: list[Fallback] = []
        self._counts: Counter[Collective | Fallback] = Counter()
        self._dropped = 0
        self._lock = threading.Lock()

    def add(self, event: Collective | Fallback) -> None:
        with self._lock:
            if self._keeps_order:
                events: list[Any] = (
                    self.collectives if isinstance(event, Collective) else self.fallbacks
                )
                events.append(event)
            elif len(self._counts) >= MAX_DISTINCT and event not in self._counts:
                self._dropped += 1
                return
            self._counts[event] += 1

    @property
    def nbytes(self) -> int:
        return sum(event.nbytes * group.count for event, group in self._groups(Collective))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each distinct collective and fallback with its `count` as JSON, largest first."""
        events = sorted(self._counts.items(), key=lambda each: -_nbytes(each[0]) * each[1])
        found = {
            name: [{**vars(e), "count": count} for e, count in events if isinstance(e, kind)]
            for name, kind in (("collectives", Collective), ("fallbacks", Fallback))
        }
        Path(path).write_text(json.dumps(found, indent=1) + "\n", encoding="utf-8")

    def _groups(self, kind: type) -> list[tuple[Any, _Group]]:
        groups: dict[Any, _Group] = {}
        for event, count in list(self._counts.items()):
            if isinstance(event, kind):
                group = groups.setdefault(dataclasses.replace(event, module=""), _Group())
                group.count += count
                group.modules[event.module] = None
        return sorted(groups.items(), key=lambda each: -_nbytes(each[0]) * each[1].count)

    def __repr__(self) -> str:
        groups = self._groups(Collective)
        count = sum(group.count for _, group in groups)
        lines = [f"{count} collective{'s' * (count != 1)}, {size_text(self.nbytes)} per rank"]
        for each, group in groups:
            sizes = f"{group.count} x {size_text(each.nbytes)}"
            title = f"{each.kind} over {each.axes}, {sizes}, for {_purpose(each)}"
            lines += ["", f"{size_text(each.nbytes * group.count):>9}  {title}"]
            lines += _indented(each.reason, *_location(each.source, group))
            if each.operands and each.call != each.op:
                lines += _indented(f"  {each.call}({each.operands})")
        if fallbacks := self._groups(Fallback):
            lines += ["", "These ops have no rule, and ran replicated:"]
        for each, group in fallbacks:
            lines.append(f"{group.count:>7} x  {each.op}({each.operands})")
            lines += _indented(*_location(each.source, group))
        if self._dropped:
            lines += ["", f"{self._dropped} more came after {MAX_DISTINCT} distinct ones."]
        return "\n".join(lines)


def _nbytes(event: Collective | Fallback) -> int:
    return event.nbytes if isinstance(event, Collective) else 0


def _purpose(each: Collective) -> str:
    if each.is_backward:
        return f"the backward of {each.call}" if each.call else "backward"
    return (
        each.op
        if each.call in ("", each.op.rpartition(":")[2]) or each.is_explicit
        else f"{each.op} in {each.call}"
    )


def _indented(*lines: str) -> list[str]:
    return [" " * 11 + line for line in lines]


def _location(source: str, group: _Group) -> list[str]:
    first, *rest = [name for name in group.modules if name] or [""]
    inside = f", in {first}" * bool(first) + f" and {len(rest)} more" * bool(rest)
    file, _, line = source.rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    return [f"at {source}{inside}", *[f"  {text}"] * bool(text)]


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1000:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.3g} TiB"
