"""Tensor parallelism: which dim of a column or row layer is split, and a model's own `tp_plan`."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import nn

from hyper_dtensor.comm.user_frames import user_level
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.placement import Shard
from hyper_dtensor.parallel import adapters, io_hooks, quantized
from hyper_dtensor.parallel.activations import TensorParallelBlock
from hyper_dtensor.parallel.plan_builder import ByAxis, PlanBuilder, Target


class Style(NamedTuple):
    is_row: bool
    parts: int = 1


def own_styles(builder: PlanBuilder) -> dict[str, Style]:
    """Entries that only reduce or gather are left out, since ops do that by themselves."""
    return {
        name: Style("rowwise" in style, 2 if "packed" in style else 1)
        for name, style in builder.declared("tp_plan").items()
        if "colwise" in style or "rowwise" in style
    }


def split(builder: PlanBuilder, axis: int, styles: Mapping[str, Style]) -> None:
    """`styles` is by the name of a layer, or of a weight that is laid out as `nn.Linear`'s is."""
    builder.tensor_parallel_axes.add(axis)
    chosen: dict[str, ByAxis] = {}
    for name, style, is_adapter in _unwrapped(builder, styles):
        dims = dict(_dims(builder, name, style.is_row))
        chosen |= {each: {axis: Shard(dim, blocks=style.parts)} for each, dim in dims.items()}
        if not dims or name not in builder.modules:
            continue
        if style.is_row:
            builder.add_io_hook(name, "output", ReduceOutput(axis, is_adapter=is_adapter))
        else:
            builder.add_io_hook(name, "input", GatherInput(axis, is_adapter))
    builder.place(chosen)


def _unwrapped(
    builder: PlanBuilder, styles: Mapping[str, Style]
) -> Iterator[tuple[str, Style, bool]]:
    """The layers inside PEFT's wrappers, and whether each is an adapter's."""
    skipped = []
    for name, style in styles.items():
        parts = list(adapters.parts_of(name, builder.modules.get(name), style.is_row))
        if any(quantized.packing_of(builder.modules.get(part)) for part, _ in parts):
            skipped.append(name)
        else:
            yield from ((part, style, is_adapter) for part, is_adapter in parts)
    if skipped and not builder.is_update:
        message = f'tensor_parallel: quantized layers stay whole, such as "{skipped[0]}"'
        warnings.warn(f"{message}. Use fully_sharded over that axis too.", stacklevel=user_level())


def split_sequence(builder: PlanBuilder, axis: int, dim: int) -> None:
    for key, (name, hook) in builder.io_hooks.items():
        if isinstance(hook, ReduceOutput) and hook.axis == axis:
            builder.io_hooks[key] = name, replace(hook, sequence_dim=dim)


@dataclass(frozen=True)
class GatherInput:
    """A column layer's input is whole along the mesh axis."""

    axis: int
    is_adapter: bool = field(default=False, repr=False)

    def install(self, module: nn.Module, target: Target) -> None:
        block = _block(target, self.axis, self.is_adapter)
        io_hooks.attach_to_tensor_input(module, block.before_column)
        module.register_forward_hook(block.after_column, prepend=True)


@dataclass(frozen=True)
class ReduceOutput:
    """A row layer's output is summed over the mesh axis, which then splits any `sequence_dim`."""

    axis: int
    sequence_dim: int | None = None
    is_adapter: bool = field(default=False, repr=False)

    def install(self, module: nn.Module, target: Target) -> None:
        block = _block(target, self.axis, self.is_adapter)
        block.sequence_dim = self.sequence_dim
        io_hooks.attach(module, "output", block.leave)


def _block(target: Target, axis: int, is_adapter: bool) -> TensorParallelBlock:
    """Adapters have their own, so that the column layers around them still share one gather."""
    if (key := (TensorParallelBlock, axis, is_adapter)) not in target.shared:
        target.shared[key] = TensorParallelBlock(target.mesh, axis)
        target.root.register_forward_hook(target.shared[key].forget, always_call=True)
    block: TensorParallelBlock = target.shared[key]
    return block


def _dims(builder: PlanBuilder, name: str, is_row: bool) -> Iterator[tuple[str, int]]:
    if name in builder.parameters:
        yield name, max(builder.parameters[name].ndim - 2 + is_row, 0)
        return
    layer, prefix = builder.modules[name], f"{name}." * bool(name)
    weight = builder.parameters.get(f"{prefix}weight")
    if weight is None or weight.ndim < 2:
        if builder.is_update:  # such as an adapter that has wrapped the layer
            return
        raise ShardingError(
            f'plan: "{name}" is a {type(layer).__name__}, which has no weight matrix to split'
        )
    yield f"{prefix}weight", 1 - output_dim(layer) if is_row else output_dim(layer)
    if not is_row and f"{prefix}bias" in builder.parameters:
        yield f"{prefix}bias", 0


def output_dim(layer: nn.Module) -> int:
    """Of its weight. `nf` marks the linear layers of `transformers` whose weight is [in, out]."""
    is_table = isinstance(layer, (nn.Embedding, nn.EmbeddingBag))
    return int(is_table or getattr(layer, "transposed", False) is True or hasattr(layer, "nf"))
