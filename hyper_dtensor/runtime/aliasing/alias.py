"""Keep aliases in step where sharing memory can't: linked copies and remembered reductions.

A view that needs a collective is a copy, linked to its base. Writes to it go back at once, and it
is read again after the base changed. Every choice here follows from the ops that all ranks ran,
never from garbage collection, so the ranks agree on which collectives are due.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import symbolic
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.plan.route import route
from hyper_dtensor.runtime import buffers, holder
from hyper_dtensor.runtime.holder import COUNT, PENDING, READ, SUM, WRITE, Cell, Held
from hyper_dtensor.runtime.moving import transfer
from hyper_dtensor.runtime.watching import watch

Stamp = tuple[int, int]
_MAX_SUMS = 64


@dataclass(eq=False)
class Link:
    """`copy` holds the values of `source` in another layout, after `flip`, its own inverse."""

    source: Tensor
    source_spec: Spec
    copy: Tensor
    copy_spec: Spec
    flip: Callable[[Tensor], Tensor] | None
    seen: Stamp | None = None  # the base's stamp when they last agreed


@dataclass(eq=False)
class Loan:
    """A linked copy whose memory `to_local` gave out, with the links from it to the base."""

    links: list[Link]
    version: int


@dataclass(eq=False, slots=True)
class State:
    """The rarely needed part of a `Cell`."""

    writes: int = 0
    is_watched: bool = False  # there are linked copies
    is_blind: bool = False  # others may write the root, and no version counter would tell
    is_reshaped: bool = False  # autograd would mistake some views' elements: see reshaping.py
    parent: Cell | None = None
    link: Link | None = None
    loans: list[Loan] = field(default_factory=list)
    sums: dict[tuple[Spec, int], Tensor] = field(default_factory=dict)  # of parts of the root
    pending: Callable[[], None] | None = None  # waits for a collective that fills the root


def _state(cell: Cell) -> State:
    state: State | None = cell.state
    if state is None:
        state = cell.state = State()
    return state


def _regate(cell: Cell) -> None:
    state = _state(cell)
    reads = bool(state.link or state.loans or state.sums or state.pending)
    is_summed, is_pending = cell.total is not None, state.pending is not None
    writes = reads or state.is_watched or state.is_reshaped
    gate = READ * reads | WRITE * writes | SUM * is_summed | PENDING * is_pending
    cell.gate = gate | cell.gate & COUNT


def lineage(cell: Cell) -> list[Cell]:
    """The cell, the one that it is a copy of, and so on up to the base."""
    found = [cell]
    while found[-1].state and found[-1].state.parent:
        found.append(found[-1].state.parent)
    return found


def _stamp(base: Cell) -> Stamp:
    """Our writes are counted here. Those through `to_local` are counted by torch."""
    return _state(base).writes, _compat.version(base.root)


def is_linked(x: Tensor) -> bool:
    return isinstance(x, Held) and x._cell is not None and len(lineage(x._cell)) > 1


def is_flipped(x: Held) -> bool:
    """Whether `x` is a conjugate or negated view."""
    return x._cell is not None and any(cell.state.link.flip for cell in lineage(x._cell)[:-1])


def is_pending(x: Held) -> bool:
    return x._cell is not None and bool(x._cell.gate & PENDING)


def is_outdated(x: Held) -> bool:
    """Whether `settle` has work to do before the shard of `x` holds its values."""
    if x._cell is None or not x._cell.gate:
        return False
    *copies, base = lineage(x._cell)
    return bool(_state(base).pending) or any(c.state.link.seen != _stamp(base) for c in copies)


def link(cell: Cell, source: Held, flip: Callable[[Tensor], Tensor] | None = None) -> None:
    """Record that the root of `cell` is an up-to-date copy of `source`."""
    state, parent = _state(cell), holder.cell_of(source)
    base = lineage(parent)[-1]
    if state.is_watched:  # its own copies now look to `base`, whose stamp must be new to them
        _state(base).writes += state.writes + 1
    state.parent = parent
    state.link = Link(source._local, source._spec, cell.root, cell.spec, flip, _stamp(base))
    _state(base).is_watched = True
    _regate(base)
    _regate(cell)


def set_pending(cell: Cell, wait: Callable[[], None] | None) -> None:
    """Until it is cleared, any use of the cell's tensors calls `wait` first."""
    _state(cell).pending = wait
    if wait:
        cell.gate |= READ | WRITE | PENDING
    else:
        _regate(cell)


def wait_for(cell: Cell) -> None:
    if cell.gate & PENDING:
        cell.state.pending()
        set_pending(cell, None)


def mark_reshaped(cell: Cell) -> None:
    base = lineage(cell)[-1]
    _state(base).is_reshaped = True
    _regate(base)


def is_reshaped(x: Tensor) -> bool:
    if not isinstance(x, Held) or x._cell is None or not x._cell.gate & WRITE:
        return False
    return _state(lineage(x._cell)[-1]).is_reshaped


def count_writes(x: Held) -> Tensor:
    """A plain tensor whose version grows with every later write to `x` or an alias of it.

    That is how autograd and other sharded tensors learn of a write to memory that they share.
    """
    base = x._cell
    if base is None or base.gate != COUNT:  # else it is no copy, and counts already
        base = lineage(holder.cell_of(x))[-1]
        _give_counter(base)
        base.gate |= COUNT
    return base.root


def _give_counter(cell: Cell) -> None:
    if cell.root.is_inference():
        cell.root = _compat.with_version_counter(cell.root)


def writes_to(x: Held) -> int:
    """Changes with every write after the first call. Unlike autograd's, it sees `.data` too."""
    return _compat.version(count_writes(x))


def identity(x: Held) -> object:
    """Stands for the memory that `x` views, without keeping that alive."""
    return _state(holder.cell_of(x))


def adopt(x: Held) -> None:
    """Record that the shard of `x` is memory that its maker still has."""
    if x._local.is_inference():
        _state(holder.cell_of(x)).is_blind = True
    else:
        count_writes(x)


def settle(x: Tensor, op: str) -> None:
    """Bring the memory of `x` up to date, before `op` reads or writes it."""
    if not isinstance(x, Held) or (own := x._cell) is None or not own.gate & ~COUNT:
        return
    *copies, base = cells = lineage(own)
    wait_for(base)
    if _state(base).loans:
        _collect_loans(base, op)
    for cell in reversed(copies):
        found = cell.state.link
        if found.seen != _stamp(base):
            cause = watch.Cause(op, "a view that is a copy is read again after its base changed")
            value = _carry(cause, found, found.source, found.source_spec, found.copy_spec)
            buffers.assign(found.copy, value)
            found.seen = _stamp(base)
            _forget(cell)
    if cells[0].version != _compat.version(cells[0].root):
        _forget(cells[0])


def wrote(x: Tensor, op: str) -> None:
    """Pass a write to the memory of `x` on to all that depends on it."""
    if not isinstance(x, Held) or x._cell is None or not x._cell.gate:
        return
    cells = lineage(x._cell)
    _write_back([cell.state.link for cell in cells[:-1]], cells[-1], op)
    for cell in cells[:-1]:
        _forget(cell)


def _write_back(links: list[Link], base: Cell, op: str) -> None:
    cause = watch.Cause(op, "a write to a view that is a copy goes back to its base")
    for found in links:
        value = _carry(cause, found, found.copy, found.copy_spec, found.source_spec)
        if found.source_spec.overlaps:  # only one of an element's copies may have been written
            changed = (value != found.source) & ((value == value) | (found.source == found.source))
            with _compat.below_autograd():
                found.source.index_put_(changed.nonzero(as_tuple=True), value[changed])
        else:
            buffers.assign(found.source, value)
    state = _state(base)
    state.writes += 1
    if base.gate & COUNT:
        torch.autograd.graph.increment_version(base.root)
    _forget(base)
    if not any(found.source_spec.overlaps for found in links):
        for found in links:
            found.seen = _stamp(base)


def _carry(cause: watch.Cause, found: Link, shard: Tensor, src: Spec, dst: Spec) -> Tensor:
    (value,) = transfer.run(cause, [transfer.Move("view", shard, route(src, dst))])
    return found.flip(value) if found.flip else value


# Shards in users' hands


def lend(x: Held) -> Tensor:
    """The shard of `x`, as a tensor whose writes the root's version counter sees."""
    settle(x, "to_local")
    if count_writes(x) is x._local:
        return x._local.detach()
    cell = holder.cell_of(x)
    *copies, base = lineage(cell)
    if copies:
        _give_counter(cell)
        links, loans = [each.state.link for each in copies], _state(base).loans
        links[0].copy = cell.root
        if not any(loan.links[0] is links[0] for loan in loans):
            loans.append(Loan(links, _compat.version(cell.root)))
            _regate(base)
    return _compat.with_version_counter(x._local, cell.root)


def _collect_loans(base: Cell, op: str) -> None:
    state = _state(base)
    for loan in state.loans:
        version = _compat.version(loan.links[0].copy)
        if version != loan.version:
            loan.version = version
            if any(found.seen != _stamp(base) for found in loan.links):
                raise ShardingError(
                    "a write through to_local() went to an outdated copy: the tensor is a view "
                    "that needed a collective, and its base has changed. Call to_local() again."
                )
            _write_back(loan.links, base, op)
            for found in loan.links:
                found.seen = None  # their remembered reductions go when they are next read
    state.loans = [loan for loan in state.loans if _compat.is_shared(loan.links[0].copy)]
    _regate(base)


# Remembered reductions


def remember(x: Held, total: Tensor) -> None:
    """Keep the shard of `x` after its reduction, until the next write to any alias."""
    cell, spec = holder.cell_of(x), x._spec
    state = _state(cell)
    if state.is_blind:
        return
    cell.version = _compat.version(cell.root)
    covers_root = (spec.numel, spec.dtype) == (cell.spec.numel, cell.spec.dtype)
    if covers_root and spec.is_dense and cell.spec.is_dense:
        cell.total = total
    if cell.total is None and len(state.sums) < _MAX_SUMS:
        state.sums[spec, symbolic.offset_of(x)] = total
    _regate(cell)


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
        total = _state(cell).sums.get((spec, symbolic.offset_of(x)))
    return x if total is None else holder.new(total, spec.reduced)


def known_total(x: Held) -> Held:
    """Like `reduced`, for callers that may not communicate to settle `x` first."""
    cell = x._cell
    is_current = cell and not is_linked(x) and cell.version == _compat.version(cell.root)
    return reduced(x) if is_current else x


def _forget(cell: Cell) -> None:
    cell.total = None
    _state(cell).sums.clear()
    _regate(cell)
