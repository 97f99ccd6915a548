"""Remember a finished reduction, so that a Partial is reduced once for all its aliases."""

from __future__ import annotations

from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import symbolic
from hyper_dtensor.runtime import holder
from hyper_dtensor.runtime.aliasing.cells import is_linked, regate, state_of
from hyper_dtensor.runtime.holder import Cell, Held

_MAX_SUMS = 64


def remember(x: Held, total: Tensor) -> None:
    """Keep the shard of `x` after its reduction, until the next write to any alias."""
    cell, spec = holder.cell_of(x), x._spec
    state = state_of(cell)
    if state.is_blind:
        return
    cell.version = _compat.version(cell.root)
    covers_root = (spec.numel, spec.dtype) == (cell.spec.numel, cell.spec.dtype)
    if covers_root and spec.is_dense and cell.spec.is_dense:
        cell.total = total
    if cell.total is None and len(state.sums) < _MAX_SUMS:
        state.sums[spec, symbolic.offset_of(x)] = total
    regate(cell)


def reduced(x: Held) -> Held:
    """`x` with its reduction done, to be read only, if that is remembered. Otherwise `x`."""
    cell, spec = x._cell, x._spec
    if cell is None or not cell.gate or not spec.partial:
        return x
    local, total = x._local, cell.total
    if total is not None and spec.dtype == total.dtype:
        offset = local.storage_offset() - cell.root.storage_offset() + total.storage_offset()
        with _compat.below_autograd():
            total = total.as_strided(local.shape, local.stride(), offset)
    else:
        total = state_of(cell).sums.get((spec, symbolic.offset_of(x)))
    return x if total is None else holder.new(total, spec.reduced)


def known_total(x: Held) -> Held:
    """Like `reduced`, for callers that may not communicate to settle `x` first."""
    cell = x._cell
    is_current = cell and not is_linked(x) and cell.version == _compat.version(cell.root)
    return reduced(x) if is_current else x


def forget(cell: Cell) -> None:
    cell.total = None
    state_of(cell).sums.clear()
    regate(cell)
