"""Observers of collectives and fallbacks, such as `strict()` and `explain()`.

They are asked only where something communicates, so they cost other ops nothing.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hyper_dtensor import _compat
from hyper_dtensor.plan.planner import Plan
from hyper_dtensor.plan.route import Step
from hyper_dtensor.rules.call import Call

Routes = Sequence[tuple[str, Sequence[Step]]]  # by the name of the tensor that moves

_KEY = "hyper_dtensor.observers"
_outer = threading.local()


class Cause(NamedTuple):
    """Why tensors move. With a `plan`, they are its operands."""

    op: str
    reason: str
    is_explicit: bool = False
    plan: Plan | None = None


class Observer:
    def permit(self, cause: Cause, routes: Routes) -> None:
        """Routes that communicate are about to be taken. Raising stops them on every rank."""

    def collective(self, cause: Cause, steps: Sequence[tuple[str, Step]]) -> None:
        """One collective starts, for all of `steps`."""

    def fallback(self, call: Call) -> None:
        """An op gathers its operands because it has no rule."""


everywhere: list[Observer] = []  # those that watch all threads


def observers() -> Sequence[Observer]:
    return (*everywhere, *(_compat.get_inherited(_KEY) or ()))


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Watch this thread, and the backward passes that it starts."""
    before = _compat.get_inherited(_KEY)
    _compat.set_inherited(_KEY, (*(before or ()), observer))
    try:
        yield
    finally:
        _compat.set_inherited(_KEY, before)


def permit(cause: Cause, routes: Routes) -> None:
    for observer in observers():
        observer.permit(cause, routes)


def outer_op(default: str) -> str:
    """The op that the user called, while other ops are doing its work."""
    return getattr(_outer, "op", None) or default


@contextlib.contextmanager
def on_behalf_of(op: str) -> Iterator[None]:
    before = getattr(_outer, "op", None)
    _outer.op = before or op
    try:
        yield
    finally:
        _outer.op = before
