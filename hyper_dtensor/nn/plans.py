"""Ready plans for `shard_module`. Each decides only about its own mesh axes, so they compose."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.nn import columns as _columns
from hyper_dtensor.nn import experts as _experts
from hyper_dtensor.nn import patterns, wrapping
from hyper_dtensor.nn.draft import Draft, ReadyPlan, split_further

__all__ = [
    "data_parallel",
    "expert_parallel",
    "fully_sharded",
    "hybrid_sharded",
    "sequence_parallel",
    "tensor_parallel",
]

_Names = str | Sequence[str]


def data_parallel(axis: _Names = "dp") -> ReadyPlan:
    """Split the batch: dim 0 of the model's first tensor argument, and of others of that length."""

    def edit(draft: Draft) -> None:
        draft.batch.update(dict.fromkeys(draft.axes(axis), 0))

    return ReadyPlan(f"data_parallel({axis!r})", edit)


def fully_sharded(
    axis: _Names = "dp", *, layers: _Names | None = None, dtype: torch.dtype | None = None
) -> ReadyPlan:
    """Split the batch, and every parameter with its gradient and optimizer state (ZeRO-3).

    Each of `layers` gathers its weights while the one before it runs, and frees them after use. By
    default they are the items of the outermost module lists. With `dtype`, weights and inputs are
    cast to it for computing, while parameters, gradients and their reduction keep their own.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype: expected a floating-point torch.dtype, not {dtype!r}")

    def edit(draft: Draft) -> None:
        data_parallel(axis).edit(draft)
        if draft.is_fully_sharded or wrapping.is_installed(draft.root):
            raise ShardingError("plan: a module takes one fully_sharded plan, for all of its axes")
        draft.is_fully_sharded = True
        if layers is None:
            chosen = wrapping.listed_layers(draft.root)
        else:
            chosen = [draft.modules[name] for name in _submodules(draft, layers)]
        free = {
            x: [a for a in draft.axes(axis) if draft.placements[x][a].is_replicate()]
            for x in draft.parameters.values()
        }
        for x, axes in free.items():
            draft.placements[x] = split_further(draft.placements[x], x.shape, draft.mesh, axes)
        names = draft.mesh.names
        gathered = {n: frozenset(names[a] for a in free[x]) for n, x in draft.parameters.items()}
        install = functools.partial(wrapping.install, draft.root, set(chosen), gathered, dtype)
        draft.finishers.append(install)

    return ReadyPlan(f"fully_sharded({axis!r})", edit, stage=2)


def hybrid_sharded(
    replicate: _Names,
    shard: _Names,
    *,
    layers: _Names | None = None,
    dtype: torch.dtype | None = None,
) -> list[ReadyPlan]:
    """Fully sharded within `shard`, the fast links, and data parallel over `replicate`."""
    return [data_parallel(replicate), fully_sharded(shard, layers=layers, dtype=dtype)]


def tensor_parallel(
    axis: str = "tp",
    *,
    columns: _Names = (),
    rows: _Names = (),
    fused: Mapping[str, int] | None = None,
) -> ReadyPlan:
    """Split the layers that match `columns` by output feature, and `rows` by input feature.

    An embedding's rows are its vocabulary. `fused` has column layers with the number of equal parts
    in their output, each of which is split: 3 for QKV. With no `columns` and no `rows`, the model's
    own `tp_plan` is followed.
    """

    def edit(draft: Draft) -> None:
        styles = {} if columns or rows else _columns.own_styles(draft)
        for listed, is_row in ((columns, False), (rows, True)):
            for name in _submodules(draft, listed):
                if styles.setdefault(name, _columns.Style(is_row)).is_row != is_row:
                    raise ShardingError(f'plan: "{name}" is in both columns and rows')
        for pattern, parts in (fused or {}).items():
            styles |= dict.fromkeys(_submodules(draft, pattern), _columns.Style(False, parts))
        if not styles:
            raise ShardingError(
                f"plan: {type(draft.root).__name__} has no tp_plan of its own, so tensor_parallel "
                'needs to be told the layers, as in columns="*.{q,k,v,up}", rows="*.{out,down}"'
            )
        _columns.split(draft, draft.axis(axis), styles)

    return ReadyPlan(f"tensor_parallel({axis!r})", edit)


def sequence_parallel(axis: str = "tp", *, dim: int = 1) -> ReadyPlan:
    """Split the sequence, which is `dim` of the activations.

    On the axis of a tensor-parallel plan, it is split from each row layer to the next column layer.
    On another axis, it is split throughout, starting with the model's arguments.
    """
    if type(dim) is not int or dim < 0:
        raise ShardingError(f"dim: expected a dim counted from the first, not {dim!r}")

    def edit(draft: Draft) -> None:
        if region := draft.regions.get(draft.axis(axis)):
            region.sequence_dim = dim
        else:
            draft.batch[draft.axis(axis)] = dim

    return ReadyPlan(f"sequence_parallel({axis!r})", edit, stage=1)


def expert_parallel(axis: str = "ep", *, experts: _Names = (), routed: bool = False) -> ReadyPlan:
    """Give each rank some experts: split dim 0 of the stacked weights of the modules `experts`.

    With `routed`, tokens travel to their experts' ranks and back by all-to-all. That needs a
    `forward(tokens, choices, weights)` that treats each token by itself. With no `experts`, the
    model's own `ep_plan` is followed.
    """

    def edit(draft: Draft) -> None:
        chosen = dict.fromkeys(_submodules(draft, experts), routed) or _experts.own_experts(draft)
        _experts.split(draft, draft.axis(axis), chosen)

    return ReadyPlan(f"expert_parallel({axis!r})", edit, stage=1)


def _submodules(draft: Draft, given: Any) -> list[str]:
    listed = given if isinstance(given, (tuple, list, set)) else [given]
    return [name for each in listed for name in patterns.select(each, "submodule", draft.modules)]
