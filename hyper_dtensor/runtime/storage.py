"""Ops that address one device's storage or change a tensor's metadata in place."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.spec import Spec, dense_strides, same_strides
from hyper_dtensor.rules.schema import Schema, overloads, schema_of
from hyper_dtensor.runtime import alias, buffers, holder, moves, watch
from hyper_dtensor.runtime.execute import linked_copy
from hyper_dtensor.runtime.holder import Held


def handler(schema: Schema) -> Callable[[Schema, dict[str, Any]], Any] | None:
    if found := _HANDLERS.get(schema.packet):
        return lambda _, named: found(*named.values())
    return _view_in_place if schema.has_tag("inplace_view") else None


def _view_in_place(schema: Schema, named: dict[str, Any]) -> Any:
    """`t_`, `squeeze_` and the like: become the view."""
    x = named["self"]
    for op in overloads(schema.packet.removesuffix("_")):
        if schema_of(op).arguments == schema.arguments:
            holder.rebind(x, op(*named.values()))
            return x
    raise ShardingError(f"{schema.name} is not supported on a sharded tensor")


def _base(x: Held) -> Held:
    """The tensor that owns the storage of `x` on one device."""
    cell = alias.lineage(holder.cell_of(x))[-1]
    with torch.inference_mode(x.is_inference()):
        base = holder.new(cell.root, cell.spec)
    base._cell = cell
    return base


def _length(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements of storage that a tensor spans."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def _as_strided(x: Held, size: list[int], stride: list[int], offset: int | None) -> Held:
    start = int(x.storage_offset())
    offset = start if offset is None else offset
    if (tuple(size), offset, len(stride)) == (x.shape, start, x.ndim) and min(
        stride, default=0
    ) >= 0:
        if same_strides(size, stride, x.stride()):
            return holder.view(x, x._local.detach(), x._spec.with_strides(stride), start)
    if any(cell.state.link.flip for cell in alias.lineage(holder.cell_of(x))[:-1]):
        raise ShardingError("as_strided is not supported on a conjugate view; use resolve_conj()")
    base = _base(x)
    spec, local = base._spec, base._local
    length = _length(spec.shape, spec.strides)
    # On the meta device this raises what one device raises, before any collective.
    torch.empty(0, device="meta").new_empty(
        length * spec.dtype.itemsize // x.dtype.itemsize
    ).as_strided(size, stride, offset)
    if (
        _length(size, stride)
        and (offset + _length(size, stride)) * x.dtype.itemsize > length * spec.dtype.itemsize
    ):
        raise RuntimeError(
            f"as_strided: size {size}, stride {stride} and offset {offset} are out of bounds"
        )
    if not spec.is_replicated or not same_strides(spec.shape, local.stride(), spec.strides):
        cause = watch.Cause(watch.outer_op("as_strided"), "it addresses the whole storage")
        whole = local.new_zeros(length).as_strided(spec.shape, spec.strides)
        buffers.assign(whole, moves.moved(base, spec.gathered(), cause)._local)
        base = linked_copy(base, whole, spec.gathered())
    flat = base._local.as_strided((length,), (1,))
    if flat.dtype != x.dtype:
        flat = flat.view(torch.uint8)
        flat = flat[: len(flat) - len(flat) % x.dtype.itemsize].view(x.dtype)
    shard = flat.as_strided(size, stride, flat.storage_offset() + offset)
    return holder.view(base, shard, Spec.replicated(spec.mesh, size, stride, x.dtype), offset)


def _resize(x: Tensor, size: Sequence[int], memory_format: torch.memory_format | None) -> Tensor:
    if not isinstance(x, Held):
        return x.resize_(size, memory_format=memory_format)
    if tuple(size) == x.shape and memory_format is None:
        return x
    if memory_format == torch.preserve_format:
        raise RuntimeError("resize_ doesn't support torch.preserve_format")
    strides = torch.empty(size, device="meta", memory_format=memory_format).stride()
    if math.prod(size) == x.numel() > 0 and x.is_contiguous() and strides == dense_strides(size):
        holder.rebind(x, x.view(size))  # type: ignore[arg-type]
        return x
    base = _base(x)
    needed = (int(x.storage_offset()) + math.prod(size)) * x.dtype.itemsize
    if needed > _length(base.shape, base.stride()) * base.dtype.itemsize:
        _grow(base, -(-needed // base.dtype.itemsize))
    holder.rebind(x, _as_strided(x, list(size), list(strides), None))
    return x


def _grow(base: Held, length: int) -> None:
    """Make `base` a linked copy of the start of a longer storage, which its views then share."""
    spec = base._spec
    cause = watch.Cause(watch.outer_op("resize_"), "it addresses the whole storage")
    values = moves.moved(base, spec.gathered(), cause)._local
    longer = holder.held_on(spec.mesh, values.new_empty(length))
    start = _as_strided(longer, list(spec.shape), list(spec.strides), 0)
    buffers.assign(start._local, values)
    alias.link(holder.cell_of(base), start)


def _resize_as(x: Tensor, other: Tensor, memory_format: torch.memory_format | None) -> Tensor:
    if memory_format != torch.preserve_format:
        return _resize(x, other.shape, memory_format)
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    found = next((f for f in formats if other.is_contiguous(memory_format=f)), formats[0])
    return _resize(x, other.shape, found)


def _set(x: Tensor, source: Any = None, *geometry: Any) -> Tensor:
    if source is None:
        source = x.new_empty(0)
    if not isinstance(x, Held) or not isinstance(source, Tensor):
        raise ShardingError("set_ needs a sharded tensor to set, and a tensor as its source")
    if source.dtype != x.dtype:
        raise RuntimeError(f"set_: can't set a tensor of {x.dtype} to one of {source.dtype}")
    source = holder.held_on(x._spec.mesh, source)
    if geometry:
        offset, size, stride = geometry
        start = source.storage_offset() + offset
        source = _as_strided(source, size, stride or list(dense_strides(size)), start)
    holder.rebind(x, source)
    return x


def _is_set_to(x: Tensor, other: Tensor) -> bool:
    if not isinstance(x, Held) or not isinstance(other, Held):
        return False
    bases = [alias.lineage(holder.cell_of(t))[-1] for t in (x, other)]
    geometry = [(t.shape, t.stride(), t.storage_offset()) for t in (x, other)]
    return bases[0] is bases[1] and geometry[0] == geometry[1]


def _flipped(flip: Callable[[Tensor], Tensor], x: Held) -> Held:
    """A lazy conjugate or negation, as a linked copy that holds the real values."""
    spec = x._spec
    if any(op not in ("sum", "avg") for _, op in spec.partial):
        spec = spec.reduced
    shard = moves.moved(x, spec, watch.Cause(watch.outer_op("conj"), "it is not linear"))._local
    return linked_copy(x, flip(buffers.compact(shard, shard)).expand(shard.shape), spec, flip)


def _on_shard(op: Callable[..., Any], x: Held, *args: Any) -> Any:
    return op(x._local, *args)


_HANDLERS: dict[str, Callable[..., Any]] = {
    "as_strided": _as_strided,
    "resize_": _resize,
    "resize_as_": _resize_as,
    "set_": _set,
    "is_set_to": _is_set_to,
    "is_same_size": lambda x, other: x.shape == other.shape,
    "_has_compatible_shallow_copy_type": lambda x, other: type(x) is type(other),
    "_conj": functools.partial(_flipped, torch.conj_physical),
    "_neg_view": functools.partial(_flipped, torch.neg),
    "is_pinned": functools.partial(_on_shard, torch.ops.aten.is_pinned.default),
    "record_stream": functools.partial(_on_shard, torch.ops.aten.record_stream.default),
}


@functools.cache
def guard_index_tensors() -> Any:
    """`tensor_split` reads its indices' memory before any dispatch, so it gets them gathered."""
    op = torch.ops.aten.tensor_split.tensor_indices_or_sections

    def kernel(x: Tensor, indices: Tensor, dim: int = 0) -> Any:
        cause = watch.Cause("tensor_split", "it needs the values of its indices")
        indices = moves.gathered(indices, cause)
        if indices.device.type != "cpu" or indices.dtype != torch.int64 or indices.ndim > 1:
            raise RuntimeError("tensor_split takes a 0-d or 1-d int64 tensor on the CPU")
        return torch.tensor_split(x, indices.tolist(), dim)

    return _compat.intercept(op, kernel, lambda _, indices, *__: isinstance(indices, Held))
