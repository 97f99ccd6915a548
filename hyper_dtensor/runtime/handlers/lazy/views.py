"""Views of a lazy tensor share its empty storage, so they are right once it is filled."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyper_dtensor._compat import symbolic, unallocated
from hyper_dtensor.layout.spec import Spec, storage_length
from hyper_dtensor.planner.op_plan import OpPlan
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.handlers.lazy.calls import LazyCall
from hyper_dtensor.runtime.lazy import state as lazy


def view(call: LazyCall) -> Any:
    x, schema = call.tensors[0], call.schema
    own = lazy.of(x)
    if own is None or len(call.tensors) > 1 or not (lazy.unfilled(x) or own.is_filled):
        return NotImplemented
    described, plan = call.study.call, call.study.plan
    if not isinstance(plan, OpPlan) or plan.outputs is None or "::" in schema.packet:
        return NotImplemented
    if any(not out or out.spec.dtype != x.dtype for out in described.outputs):
        return NotImplemented
    is_list = type(described.results[0]) is list
    found = [
        _viewed(call, own, out.spec, out.offset, i if is_list else None)
        for i, out in enumerate(described.outputs)
        if out
    ]
    return found if is_list else found[0]


def as_strided(call: LazyCall) -> Any:
    """Its backward writes a gradient into flat zeros, as for a pooling to one position."""
    x, size, strides, offset = call.named.values()
    if (own := lazy.unfilled(x)) is None or len(size) != len(strides):
        return NotImplemented
    start = lazy.place_of(x)[1]
    offset = start if offset is None else offset
    if min((offset, *strides, *(n - 1 for n in size))) < 0:
        return NotImplemented
    if offset + storage_length(size, strides) > own.spec.numel:
        return NotImplemented
    return _viewed(call, own, Spec.replicated(call.mesh, size, strides, x.dtype), offset - start)


def _viewed(call: LazyCall, own: lazy.Lazy, spec: Spec, shift: int, item: int | None = None) -> Any:
    """A view of the call's operand, and a note of how to take it of the split tensor."""
    x, schema, name = call.tensors[0], call.schema, call.schema.tensors[0]
    parent, arguments = lazy.place_of(x), {**call.named, name: None}
    place = spec, parent[1] + shift

    def take(base: Tensor) -> Any:
        found = schema.run({**arguments, name: base})
        return found if item is None else found[item]

    if not own.is_filled and place != parent:
        own.views.setdefault(place, (parent, take))
    local = unallocated.unchecked_view(x._local, spec.shape, spec.strides, place[1])
    return wrapper.view(x, local, spec, symbolic.offset_of(x) + shift)
