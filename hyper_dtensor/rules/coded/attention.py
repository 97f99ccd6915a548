"""Attention where the rows of ops/attention.yaml would gather or leave ranks idle.

A split sequence trades places with heads or batch in an all-to-all, and the results trade back.
Key heads are repeated where a group of query heads spans several ranks.
"""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from hyper_dtensor.layout.dim import Dim, axes_of, nested, whole
from hyper_dtensor.layout.reshape import regroup
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Composite, Decision
from hyper_dtensor.rules.registry import rule
from hyper_dtensor.rules.shards import moved, spec_of

_KERNELS = [
    f"_scaled_dot_product_{name}"
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
]
_SEQUENCE = 2


@rule(*_KERNELS, *(f"{name}_backward" for name in _KERNELS))
def attention(call: Call) -> Decision | None:
    schema, query, key = call.schema, call["query"], call["key"]
    if call["dropout_p"] or call.get("return_debug_mask") or 0 in query.shape + key.shape:
        return None
    _ = call.outputs
    if query.ndim != 4 or query.shape[0] != key.shape[0] or query.shape[1] % key.shape[1]:
        return None
    batch, heads = _spread(query, key)
    copies, key_heads = _key_heads(heads, query.shape[1], key.shape[1])
    if copies == 1 and not query.is_split(_SEQUENCE) and not key.is_split(_SEQUENCE):
        return None

    def run(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        named = schema.bind(args, kwargs)
        homes = []
        for name, split in (("query", heads), ("key", key_heads), ("value", key_heads)):
            x = named[name]
            if name != "query" and copies > 1:
                x = x.repeat_interleave(copies, 1)
            homes.append(spec_of(x))
            named[name] = moved(x, spec_of(x).placed([batch, split, *map(whole, x.shape[2:])]))
        given, keywords = schema.unbind(named)
        results = list(schema.op(*given, **keywords))
        # Forward, the first result lies like the query. Backward, three lie like the inputs.
        for i in range(3 if schema.packet.endswith("_backward") else 1):
            results[i] = _back(results[i], homes[i], copies if i else 1)
        return tuple(results)

    return Composite(run)


def _spread(query: Spec, key: Spec) -> tuple[Dim, Dim]:
    """The query's batch and heads, split further by the axes that split a sequence."""
    batch, heads = query.dims[:2]
    for axis in axes_of(query.dims[_SEQUENCE]) + axes_of(key.dims[_SEQUENCE]):
        if axis not in axes_of(batch) + axes_of(heads):
            count = query.mesh.shape[axis]
            options = [(batch, nested(heads, axis, count)), (nested(batch, axis, count), heads)]
            batch, heads = min(options, key=lambda o: math.prod(f.largest for f in o[0] + o[1]))
    return batch, heads


def _key_heads(heads: Dim, queries: int, keys: int) -> tuple[int, Dim]:
    """The fewest copies of each key head such that no rank needs another's, and their split."""
    group = queries // keys
    for copies in (n for n in range(1, group) if group % n == 0):
        found = regroup([heads], (keys * copies, group // copies))
        if found and not axes_of(found[1]):
            return copies, found[0]
    return group, heads


def _back(x: Tensor | None, home: Spec, copies: int) -> Tensor | None:
    if x is not None and home.is_split(_SEQUENCE):
        x = moved(x, spec_of(x).placed([*home.dims[:3], whole(x.shape[3])]))
    return x if x is None or copies == 1 else x.unflatten(1, (-1, copies)).sum(2)
