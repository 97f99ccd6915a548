"""What one mesh axis does to a tensor: `Shard`, `Replicate` or `Partial`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hyper_dtensor.errors import ShardingError

REDUCE_OPS = ("sum", "avg", "max", "min", "product")


class Placement:
    """The base of the three placements, with the predicates that torch's have."""

    def is_shard(self, dim: int | None = None) -> bool:
        return isinstance(self, Shard) and dim in (None, self.dim)

    def is_replicate(self) -> bool:
        return isinstance(self, Replicate)

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return isinstance(self, Partial) and reduce_op in (None, self.reduce_op)


@dataclass(frozen=True)
class Shard(Placement):
    """Split tensor dim `dim` over the mesh axis.

    `split` is "balanced" (10 over 4 is 3, 3, 2, 2) or "ceil" (3, 3, 3, 1, as `torch.chunk`).
    `sizes` gives each rank's size instead.
    `blocks` cuts the dim into equal blocks first and splits each: 3 for a fused QKV weight.
    `order` ranks the axes that split one dim, outermost first. The default is mesh order.
    """

    dim: int
    split: str = "balanced"
    sizes: Sequence[int] | None = None
    blocks: int = field(default=1, kw_only=True)
    order: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("dim", "blocks", "order"):
            object.__setattr__(self, name, _integer(name, getattr(self, name)))
        if self.split not in ("balanced", "ceil"):
            raise ShardingError(f'Shard: split must be "balanced" or "ceil", not {self.split!r}')
        if self.blocks < 1:
            raise ShardingError(f"Shard: blocks must be positive, not {self.blocks}")
        if self.sizes is not None:
            sizes = tuple(_integer("sizes", size) for size in self.sizes)
            if not sizes or min(sizes) < 0:
                raise ShardingError(f"Shard: sizes needs one size >= 0 per rank, not {sizes}")
            if self.split != "balanced":
                raise ShardingError("Shard: give either split or sizes")
            object.__setattr__(self, "sizes", sizes)

    def __repr__(self) -> str:
        parts = [str(self.dim)]
        if self.split != "balanced":
            parts.append(f'split="{self.split}"')
        if self.sizes is not None:
            parts.append(f"sizes={list(self.sizes)}")
        if self.blocks != 1:
            parts.append(f"blocks={self.blocks}")
        if self.order:
            parts.append(f"order={self.order}")
        return f"Shard({', '.join(parts)})"


@dataclass(frozen=True)
class Replicate(Placement):
    """Every rank along the mesh axis holds the same values."""


@dataclass(frozen=True)
class Partial(Placement):
    """Every rank along the mesh axis holds one term of a reduction that is still to be done."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCE_OPS:
            raise ShardingError(
                f"Partial: reduce_op must be one of {REDUCE_OPS}, not {self.reduce_op!r}"
            )

    def __repr__(self) -> str:
        return "Partial()" if self.reduce_op == "sum" else f'Partial("{self.reduce_op}")'


def as_placement(value: Any) -> Placement | None:
    """Our form of a placement, ours or torch's, and None for anything else."""
    if isinstance(value, Placement):
        return value
    if not hasattr(value, "is_replicate"):
        return None
    # By name: importing torch's classes loads all of DTensor, and subclasses mean other things.
    match type(value).__name__:
        case "Shard":
            return Shard(value.dim, "ceil")
        case "Replicate":
            return Replicate()
        case "Partial":
            return Partial(value.reduce_op)
    raise ShardingError(f"placements: torch's {value!r} is not supported")


def _integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"Shard: {name} takes integers, not {value!r}") from None
