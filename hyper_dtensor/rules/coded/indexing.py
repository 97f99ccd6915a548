"""Reads and writes at integer indices, along whole and split dims."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.binding import signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Composite, Decision, Label, Signature
from hyper_dtensor.rules.lookup import reading, writing
from hyper_dtensor.rules.registry import rule

aten = torch.ops.aten

_SMALL = 4096  # elements: a collective on fewer costs little but its latency


@rule("gather")
def gather(call: Call) -> Decision | None:
    facts = signature(call, "{dim:v}, {dim:i} -> {dim:i}", sum="v", linear="self")
    return reading(facts, call.dims("dim", call.first.ndim), 0)


@rule("index_select")
def index_select(call: Call) -> Decision | None:
    facts = signature(call, "{dim:v}, ~i -> {dim:i}", sum="v", linear="self")
    dims = call.dims("dim", call.first.ndim)
    return reading(facts, dims, call.first.ndim - 1 - dims[0] if dims else 0)


# Only a sum may take its updates from several ranks. Elsewhere their order or number matters.
_WRITES: dict[str, tuple[str, dict[str, str]]] = {
    "scatter_add": ("{dim:v}, {dim:i}, {dim:i}", dict(sum="i", once="self", linear="self src")),
    "index_add": ("{dim:v}, ~i, {dim:i}", dict(sum="i", once="self", linear="self source")),
    "scatter": ("{dim:v}, {dim:_}, {dim:_}", {}),
    "scatter_reduce": ("{dim:v}, {dim:_}, {dim:_}", {}),
    "index_copy": ("{dim:v}, ..., {dim:_}", {}),
    "index_reduce": ("{dim:v}, ..., {dim:_}", {}),
    "index_fill": ("{dim:v}, ..., ()", {}),
}


def _sums_updates(call: Call, count: int) -> bool:
    """Whether ranks may add their own updates. A few are cheaper to gather than a sum to finish."""
    return bool(call.first.partial) or call.first.numel <= max(count, _SMALL)


@rule(*_WRITES)
def write_along(call: Call) -> Decision | None:
    inputs, facts = _WRITES[call.schema.packet.removesuffix("_")]
    has_scalar = any(operand.spec.ndim == 0 for operand in call.operands)  # it has no "i" to split
    if has_scalar or not _sums_updates(call, call.operands[-1].spec.numel):
        inputs, facts = inputs.replace("~i", "...").replace(":i", ":_"), {}
    inputs = ",".join(inputs.split(",")[: len(call.schema.tensors)])  # the value may be a number
    found = signature(call, inputs + " -> {dim:v}", **facts)
    return writing(found, call.dims("dim", call.first.ndim))


def is_mask(index: Spec | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class _Subscript:
    """The labels of `x[indices]`: "v" is indexed, "i" runs over the indices and "k" is kept."""

    def __init__(self, call: Call) -> None:
        x = call.first
        self.dims = [d for d, index in enumerate(call["indices"]) if index is not None]
        shapes = [call["indices"][d].shape for d in self.dims]
        common = torch.broadcast_shapes(*shapes)
        runs: list[Label] = [("i", j) for j in range(len(common))]
        self.source = tuple(("v" if d in self.dims else "k", d) for d in range(x.ndim))
        self.sizes = dict(zip((*self.source, *runs), (*x.shape, *common), strict=True))
        self.indices = [self.aligned(runs, shape) for shape in shapes]
        kept = [label for label in self.source if label[0] == "k"]
        at = self.dims[0] if self.dims[-1] - self.dims[0] < len(self.dims) else 0
        self.result, self.trailing = (*kept[:at], *runs, *kept[at:]), len(kept) - at

    def aligned(self, labels: Sequence[Label], shape: Sequence[int]) -> tuple[Label | None, ...]:
        """The labels of a tensor that broadcasts to `labels`."""
        padded = [None] * len(shape) + list(labels)
        pairs = zip(padded[len(labels) :], shape, strict=True)
        return tuple(label if label and self.sizes[label] == n else None for label, n in pairs)

    def summed(self, letter: str) -> dict[Label, str]:
        return {label: "sum" for label in self.sizes if label[0] == letter}


@rule("index.Tensor", "_unsafe_index")
def index(call: Call) -> Decision | None:
    if any(map(is_mask, call["indices"])) or not any(call["indices"]):
        return None
    call.check()
    s = _Subscript(call)
    is_permuted = any(list(o.spec.order) != sorted(o.spec.order) for o in call.operands)
    if is_permuted and all(call.first.shape[d] for d in s.dims):  # the probe's indices are zeros
        call.correct_strides([range(operand.spec.ndim) for operand in call.operands])
    facts = Signature((s.source, *s.indices), (s.result,), s.sizes, s.summed("v"), frozenset({0}))
    return reading(facts, s.dims, s.trailing)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(call: Call) -> Decision | None:
    if any(map(is_mask, call["indices"])) or not any(call["indices"]):
        return None
    call.check()
    s = _Subscript(call)
    inputs = (s.source, *s.indices, s.aligned(s.result, call["values"].shape))
    if call["accumulate"] and _sums_updates(call, math.prod(s.sizes[x] for x in s.result)):
        terms = frozenset({0, len(inputs) - 1})
        facts = Signature(inputs, (s.source,), s.sizes, s.summed("i"), terms, frozenset({0}))
    else:
        facts = Signature(inputs, (s.source,), {k: n for k, n in s.sizes.items() if k[0] != "i"})
    return writing(facts, s.dims)


@rule("take")
def take(call: Call) -> Decision | None:
    if call.is_replicated:
        return signature(call, "each ... -> ...")
    return Composite(lambda x, index: aten.index(x.reshape(-1), [index]))


@rule("put")
def put(call: Call) -> Decision | None:
    def flat(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
        written = x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate)
        return written.view(x.shape)

    return signature(call, "each ... -> ...") if call.is_replicated else Composite(flat)
