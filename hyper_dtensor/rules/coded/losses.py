"""Losses with a reduction: each is computed per element by its row, and only then reduced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor.rules.binding import is_permuted, signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Composite, Decision, LocalCall
from hyper_dtensor.rules.kernels.lookup import InOwnRange, locate, with_spare
from hyper_dtensor.rules.kernels.shards import moved, spec_of, split_as
from hyper_dtensor.rules.registry import local_kernel, rule
from hyper_dtensor.rules.schema import Schema

NONE, MEAN, SUM = range(3)  # the values of `reduction`

_ELEMENTWISE = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss")
_LOSSES = (*_ELEMENTWISE, "binary_cross_entropy", "multi_margin_loss")


@rule(*_LOSSES, "binary_cross_entropy_with_logits", "multilabel_margin_loss_forward")
def loss(call: Call) -> Decision | None:
    if call["reduction"] == NONE or call.is_replicated:
        return None
    schema = call.schema

    def reduced(*args: Any, **kwargs: Any) -> Any:
        named = schema.bind(args, kwargs)
        found = schema.run(named | {"reduction": NONE})
        each, *others = found if isinstance(found, tuple) else (found,)
        total = each.mean() if named["reduction"] == MEAN else each.sum()
        return (total, *others) if others else total

    return Composite(reduced)


@rule(*(f"{name}_backward" for name in (*_LOSSES, "multilabel_margin_loss")))
def loss_backward(call: Call) -> Decision | None:
    if call["reduction"] != MEAN or call.is_replicated:
        return None
    schema, x = call.schema, call["self"]
    count = math.prod(x.shape[:-1]) if schema.packet.startswith("multi") else x.numel

    def of_sum(grad: Tensor, *args: Any, **kwargs: Any) -> Any:
        return schema.run(schema.bind((grad / count, *args), kwargs) | {"reduction": SUM})

    return Composite(of_sum)


@rule("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(call: Call) -> Decision | None:
    if call["self"].ndim == 1 or call.is_replicated:
        return signature(call, "each ... -> each ...")
    if call["reduction"] == MEAN:
        mean = functools.partial(_nll_mean, call.schema)
        if call["self"].dtype.itemsize < 4:  # the results must be cast back
            return Composite(mean, for_any_sizes=True)
        return Composite(mean, verbatim=True, totals={"reduction": SUM})
    if call["reduction"] == NONE and is_permuted(call["target"]):
        free = {"self": [0, *range(2, call["self"].ndim)], "target": range(call["target"].ndim)}
        call.correct_strides([free.get(operand.name, []) for operand in call.operands])
    return None


def _nll_mean(
    schema: Schema, x: Tensor, target: Tensor, weight: Tensor | None, _: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """The total loss over the total weight. One collective carries both."""
    if x.dtype.itemsize >= 4:
        terms = schema.op(x, target, weight, SUM, ignore_index)
    else:
        terms = _wide_totals(schema, x, target, weight, ignore_index)
    both = torch.stack(terms)
    total, total_weight = moved(both, spec_of(both).reduced).unbind()
    return total / total_weight, total_weight.clone()


def _wide_totals(
    schema: Schema, x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> list[Tensor]:
    """The terms of both totals in single precision, since in half they overflow."""
    losses = schema.op(x, target, weight, NONE, ignore_index)[0]
    counted = target.long() != ignore_index
    if weight is not None:
        counted = torch.where(counted, weight[target.long() * counted], 0)
    totals = losses.sum(dtype=torch.float32), counted.sum(dtype=torch.float32)
    pending = tuple(sorted({entry for t in totals for entry in spec_of(t).partial}))
    return [split_as(t, (), pending) for t in totals]


@local_kernel
def by_class(here: LocalCall) -> Callable[..., Any] | None:
    """Let each rank ignore the targets whose class it lacks."""
    schema, x, ignored = here.call.schema, here.spec("self"), here.call["ignore_index"]
    classes = x.local_shape[1]

    def run(*args: Any, **kwargs: Any) -> Any:
        named = schema.bind(args, kwargs)
        target = named["target"].long()
        local = locate(x, 1, target, classes, wraps=False)[0]
        named["target"] = local.masked_fill_(target == ignored, classes)
        if not classes:  # there is nothing to add, but a bad target must raise here too
            named["self"], named["weight"] = with_spare(named["self"], [1]), None
        return schema.run(named | {"ignore_index": classes})

    if classes == x.shape[1]:
        return None
    return InOwnRange(run, "target", x.dims[1][0], ignored=ignored) if len(x.dims[1]) == 1 else run
