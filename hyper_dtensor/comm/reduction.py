"""Restates a reduction as one that backends do correctly, and reduces gathered pieces locally."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hyper_dtensor._compat import compiler
from hyper_dtensor.comm.backends import Backend

OPS = ("sum", "avg", "max", "min", "product")
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}
_PAIRWISE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


class Restated(NamedTuple):
    """`restore` turns the reduction of `values` by `op` into the one that was asked for."""

    values: Tensor
    op: str
    restore: Callable[[Tensor], Tensor] | None = None


def restate(flat: Tensor, op: str, ranks: int, backend: Backend) -> Restated:
    """Complex sums become two values per element. Reads only the dtype, so all ranks agree."""
    dtype = flat.dtype
    if dtype in backend.reduces and (op == "sum" or (dtype is torch.int64 and op == "max")):
        return Restated(flat, op)
    ordered = op in ("max", "min")
    if op not in OPS:
        raise ValueError(f"op: expected one of {', '.join(OPS)}, not {op!r}")
    if ordered and dtype.is_complex:
        raise RuntimeError(f"{op} is not defined for {dtype}")

    def via(values: Tensor, inner_op: str, back: Callable[[Tensor], Tensor]) -> Restated:
        values, inner_op, first = restate(values, inner_op, ranks, backend)
        return Restated(values, inner_op, (lambda t: back(first(t))) if first else back)

    if wider := _wider(dtype, op, backend):
        return via(flat.to(wider), op, lambda t: t.to(dtype))
    if dtype == torch.uint64:
        top = torch.iinfo(torch.int64).min if ordered else 0
        return via(flat.view(torch.int64) ^ top, op, lambda t: (t ^ top).view(dtype))
    if op == "avg":
        exact = dtype.is_floating_point or dtype.is_complex
        return via(flat, "sum", lambda t: t.div_(ranks, rounding_mode=None if exact else "trunc"))
    if dtype.is_complex and op == "sum":
        pairs = torch.view_as_real(flat.resolve_conj()).view(-1)
        return via(pairs, op, lambda t: torch.view_as_complex(t.view(-1, 2)))
    if ordered and dtype.is_floating_point:
        # Backends lose NaN in MIN and MAX. Integers that sort alike, with NaN as the winner, don't.
        limits = torch.iinfo(_BITS[dtype])
        keys = _sortable(flat.view(_BITS[dtype]))
        keys.masked_fill_(flat.isnan(), limits.max if op == "max" else limits.min)
        return via(keys, op, lambda t: _sortable(t).view(dtype))
    return Restated(flat, op)


def _wider(dtype: torch.dtype, op: str, backend: Backend) -> torch.dtype | None:
    if dtype.is_complex:
        return torch.complex64 if dtype.itemsize < 8 else None
    if dtype.is_floating_point:
        overflows = op == "avg" and dtype == torch.float16
        # HCCL has no bfloat16 product.
        unfit = overflows or op in ("max", "min", "product") or dtype not in backend.reduces
        return torch.float32 if unfit and dtype.itemsize < 4 else None
    if dtype.itemsize < 4 and (op == "avg" or dtype not in backend.reduces):
        return torch.int32
    return torch.int64 if dtype == torch.uint32 else None


def _sortable(bits: Tensor) -> Tensor:
    """A float's bits as an integer with the float's order, and back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def fold(pieces: Tensor, count: int, op: str) -> Tensor:
    """Reduce `count` equal pieces one by one, so that ranks on any processor get the same bits."""
    rows = pieces.view(count, pieces.numel() // count)
    if op == "max" and not pieces.is_floating_point():  # exact in any order
        return rows.amax(0)
    first, *rest = rows.unbind()
    if first.itemsize < 4 and first.is_floating_point():  # rounded once, not at every piece
        return fold(pieces.float(), count, op).to(first.dtype)
    combine = _PAIRWISE[op]
    total: Tensor = combine(first, rest.pop(0)) if rest else first.clone()
    for piece in rest:
        total = combine(total, piece, out=None if compiler.is_traced(total) else total)
    return total


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of flat tensors. With `out`, autocast leaves it alone."""
    if compiler.is_traced(pieces[0]):
        return torch.cat(list(pieces))
    return torch.cat(list(pieces), out=pieces[0].new_empty(sum(map(len, pieces))))
