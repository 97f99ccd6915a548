"""`strict()`: make implicit collectives an error."""

from __future__ import annotations

import contextlib

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.named import source_text
from hyper_dtensor.runtime import watch


class Strict(watch.Observer):
    def permit(self, cause: watch.Cause, routes: watch.Routes) -> None:
        if cause.is_explicit:
            return
        lines = [f"{cause.op} needs a collective, and strict() forbids it."]
        for name, steps in routes:
            for step in steps:
                if step.communicates:
                    axes = ", ".join(f'"{step.src.mesh.names[axis]}"' for axis in step.axes)
                    lines.append(f"  {name}  {step.src}  needs {step.kind} over mesh axis {axes}")
                    fix = f"{name}.redistribute(mesh, {source_text(steps[-1].dst)})"
        raise ShardingError("\n".join([*lines, f"Move it first: {fix}"]))


def strict() -> contextlib.AbstractContextManager[None]:
    """A context in which an implicit collective raises `ShardingError`."""
    return watch.observing(Strict())


def is_strict() -> bool:
    return any(isinstance(observer, Strict) for observer in watch.observers())
