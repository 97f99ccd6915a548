"""Ways to teach the runtime more: a row for a custom op, or a region written for shards."""

from __future__ import annotations

from typing import Any

from hyper_dtensor import _compat
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.rules import registry
from hyper_dtensor.rules.schema import overloads, schema_of
from hyper_dtensor.runtime.dispatch import forget_plans


def register_rule(op: Any, rule: str, **facts: Any) -> None:
    """Give `op` a row, such as `register_rule(op, "m k, k n -> m n", sum="k")`.

    `op` is a `torch.library.custom_op`, an entry of `torch.ops`, or its name. The row comes before
    the op's built-in rules, and replaces the one registered before. Call this on every rank.
    """
    op = _compat.operator_of(op)
    if isinstance(op, _compat.Op):
        ops = [op]
    elif isinstance(op, str):
        ops = overloads(op)
    else:
        raise TypeError(f"register_rule: op must be a torch operator or its name, not {op!r}")
    if not ops:
        raise ShardingError(f"register_rule: there is no op {op!r} that takes a tensor")
    registry.register([schema_of(each) for each in ops], rule, facts)
    forget_plans()
