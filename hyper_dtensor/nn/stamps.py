"""Tell whether a sharded tensor was written since a copy of it was made.

Autograd's version misses writes through `.data`, and all writes in inference mode.
"""

from __future__ import annotations

from hyper_dtensor import _compat
from hyper_dtensor.runtime import holder
from hyper_dtensor.runtime.aliasing import alias
from hyper_dtensor.runtime.holder import Held


def stamp(x: Held) -> tuple[int, int]:
    base = alias.lineage(holder.cell_of(x))[-1]
    return base.state.writes if base.state else 0, _compat.version(base.root)


def watched(x: Held) -> tuple[int, int]:
    """The stamp of `x`, which the next write to any of its aliases is sure to change."""
    alias.borrow(x)
    return stamp(x)
