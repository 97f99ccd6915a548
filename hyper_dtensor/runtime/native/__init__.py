"""Native replay of warm plans."""

from __future__ import annotations

from typing import Any

is_loaded = False


def prepare() -> None:
    from hyper_dtensor.runtime import storage

    storage.guard_index_tensors()


def teach(runner: Any, args: Any) -> None: ...


def forget() -> None: ...
