"""The answers that a rule can give for a `Call`. None passes the call on to the next rule."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor.layout.dim import Dim
from hyper_dtensor.layout.mesh import Coordinate
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.call import Call

Label = tuple[str, int]  # a letter, and which of its dims
Labels = tuple[Label | None, ...]  # one per dim; None must be whole


@dataclass(frozen=True)
class LocalCall:
    """This rank's part of a call, once the layouts are chosen."""

    call: Call
    inputs: Sequence[Spec]
    outputs: Sequence[Spec | None]

    def spec(self, name: str) -> Spec:
        """The layout of an argument as the kernel gets it, or of result "out", "out1", ..."""
        for operand, spec in zip(self.call.operands, self.inputs, strict=True):
            if operand.name == name:
                return spec
        found = self.outputs[int(name.removeprefix("out") or 0)]
        assert found is not None
        return found

    def shape(self, name: str) -> list[int]:
        return list(self.spec(name).local_shape)


def positions(dim: Dim, coordinate: Coordinate, device: torch.device | str = "cpu") -> Tensor:
    """The global positions along `dim` that the rank at `coordinate` holds, ascending."""
    found = torch.zeros(1, dtype=torch.int64, device=device)
    for f in dim:
        span = f.span(coordinate)
        steps = torch.arange(span.start, span.stop, device=device)
        found = (found[:, None] * f.size + steps).flatten()
    return found


# Both run once per plan. `Rewrite` gives new values for arguments such as sizes, which native code
# can replay. `Kernel` gives a function to call in place of the op, or None to keep the op.
Rewrite = Callable[[LocalCall], Mapping[str, Any]]
Kernel = Callable[[LocalCall], Callable[..., Any] | None]


@dataclass(frozen=True)
class Signature:
    """Facts about the dims of one call, from which the solver chooses layouts.

    Dims with one label are split alike. A dim that is a multiple of its label's size is split in
    runs of that many. Operands and outputs are counted with lists flattened.
    """

    inputs: tuple[Labels | None, ...]  # None: passed as it is, in any layout
    outputs: tuple[Labels | None, ...]  # None: no tensor, or this rank's own plain tensor
    sizes: Mapping[Label, int]
    reduces: Mapping[Label, str] = field(default_factory=dict)  # outputs that lack it are Partial
    linear: frozenset[int] = frozenset()  # operands in which the op is linear, all together
    once: frozenset[int] = frozenset()  # operands that are added to a sum over ranks
    unread: frozenset[int] = frozenset()  # operands whose values don't matter
    anchor: int | None = None  # an operand that must not move, so that the others follow it
    runs_empty: bool = False  # the kernel accepts empty shards
    rewrite: Rewrite | None = None
    kernel: Kernel | None = None


class Part(NamedTuple):
    operands: Sequence[int]
    outputs: Sequence[int]
    signature: Signature


@dataclass(frozen=True)
class Batch:
    """Independent parts of one call, as in `_foreach_` ops. Operands in no part must be whole."""

    parts: Sequence[Part]


@dataclass(frozen=True)
class Strategy:
    """Layouts that the rule chose itself."""

    inputs: Sequence[Spec]
    outputs: Sequence[Spec | None]
    rewrite: Rewrite | None = None
    kernel: Kernel | None = None


@dataclass(frozen=True)
class Composite:
    """Run `function`, which takes the op's arguments and calls other ops, in place of the op.

    It gets every tensor as a `ShardedTensor`, and its results get one device's dtypes and strides.
    A `verbatim` function is torch's own definition of the op, and needs neither. With
    `for_any_sizes`, the rule's answer and the results' shapes depend on no operand's sizes, and
    the ops that it calls find any misuse. With `totals`, the op gives two sums if it has those
    arguments instead, and `function` returns their quotient and the second.
    """

    function: Callable[..., Any]
    verbatim: bool = False
    for_any_sizes: bool = False
    totals: Mapping[str, int] | None = None


Decision = Signature | Batch | Strategy | Composite
Rule = Callable[[Call], Decision | None]
