"""Reads and writes at integer indices, also along a split dim.

Every rank along that dim gets all the indices and serves those that fall in its shard. A read
leaves zeros for the others, so its result is an ordinary Partial. An index that is out of range
stays as it is, and the kernel's own check finds it on each of these ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.binding import signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Composite, Decision, Here, Label, Signature
from hyper_dtensor.rules.registry import rule

aten = torch.ops.aten

_COUNT_FROM_END = ("index", "index_put", "index_put_impl", "index_fill", "embedding_renorm")


def locate(x: Spec, d: int, index: Tensor, elsewhere: int, wraps: bool) -> tuple[Tensor, Tensor]:
    """Where in this rank's shard each index into dim `d` lies, and whether it does.

    Those of other ranks become `elsewhere`. With `wraps`, negative ones count from the end.
    """
    size = x.shape[d]
    valid = (index >= -size * wraps) & (index < size)
    held, local, stride = valid, torch.zeros_like(index), 1
    rest = index
    for f in reversed(x.dims[d]):
        span = f.span(x.mesh.coordinate)
        at = rest % f.size - span.start
        held = held & (at >= 0) & (at < len(span))
        local = local.add(at, alpha=stride)
        stride *= len(span)
        if len(x.dims[d]) > 1:
            rest = rest // f.size
    return torch.where(held, local, index.masked_fill(valid, elsewhere)), held


def with_spare(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy of `x` with one more position, of zeros, at the end of each of `dims`."""
    return torch.constant_pad_nd(x, [n for d in range(x.ndim) for n in (d in dims, 0)][::-1])


def _shared(x: Spec, dims: Sequence[int]) -> list[int]:
    """Those of `dims` of which this rank lacks a part."""
    return [d for d in dims if x.local_shape[d] < x.shape[d]]


def _translate(
    here: Here, named: dict[str, Any], dims: Sequence[int], elsewhere: Sequence[int]
) -> list[Tensor]:
    """Make the indices in `named`, which address `dims`, local. Returns which ones are held."""
    x, name = here.inputs[0], "index" if "index" in named else "indices"
    wraps = here.call.schema.packet.strip("_").removeprefix("unsafe_") in _COUNT_FROM_END
    is_list = isinstance(named[name], (list, tuple))
    indices = list(named[name]) if is_list else [named[name]]
    masks = []
    for d in _shared(x, dims):
        i = d if is_list else 0
        indices[i], held = locate(x, d, indices[i], elsewhere[d], wraps)
        masks.append(held)
    named[name] = indices if is_list else indices[0]
    return masks


def reading(facts: Signature | None, dims: Sequence[int], trailing: int) -> Signature | None:
    """`facts` for an op that reads `dims` of its first argument.

    `trailing` dims of the result come after those of the indices.
    """

    def kernel(here: Here) -> Callable[..., Tensor] | None:
        x, schema = here.inputs[0], here.call.schema
        empty = [d for d in dims if x.local_shape[d] == 0]

        def run(source: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            named = schema.bind((with_spare(source, empty) if empty else source, *args), kwargs)
            masks = _translate(here, named, dims, [0] * x.ndim)
            given, keywords = schema.unbind(named)
            out: Tensor = schema.op(*given, **keywords)
            for held in masks:  # adding -0.0 changes no value, not even -0.0
                out.masked_fill_(~held.view(held.shape + (1,) * trailing), -0.0)
            return out

        return run if _shared(x, dims) else None

    return facts and replace(facts, kernel=kernel, runs_empty=True)


def writing(facts: Signature | None, dims: Sequence[int]) -> Signature | None:
    """`facts` for an op that writes `dims` of its first argument.

    Other ranks' writes land in a spare position: leaving them out would wait for the device.
    """

    def kernel(here: Here) -> Callable[..., Tensor] | None:
        x, schema = here.inputs[0], here.call.schema
        shared, shard = _shared(x, dims), tuple(map(slice, x.local_shape))

        def run(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            named = schema.bind((with_spare(target, shared), *args), kwargs)
            _translate(here, named, dims, x.local_shape)
            given, keywords = schema.unbind(named)
            out = schema.op(*given, **keywords)[shard]
            return (target if schema.written else torch.empty_like(target)).copy_(out)

        return run if shared else None

    return facts and replace(facts, kernel=kernel, runs_empty=True)


@rule("embedding")
def embedding(call: Call) -> Decision | None:
    return reading(signature(call, "v e, * -> * e", sum="v", linear="weight"), [0], 1)


@rule("embedding_renorm")
def embedding_renorm(call: Call) -> Decision | None:
    return writing(signature(call, "v _, ... -> v _"), [0])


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


@rule(*_WRITES)
def write_along(call: Call) -> Decision | None:
    inputs, facts = _WRITES[call.schema.packet.removesuffix("_")]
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
    _ = call.outputs
    s = _Subscript(call)
    facts = Signature((s.source, *s.indices), (s.result,), s.sizes, s.summed("v"), frozenset({0}))
    return reading(facts, s.dims, s.trailing)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(call: Call) -> Decision | None:
    if any(map(is_mask, call["indices"])) or not any(call["indices"]):
        return None
    _ = call.outputs
    s = _Subscript(call)
    inputs = (s.source, *s.indices, s.aligned(s.result, call["values"].shape))
    if call["accumulate"]:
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
