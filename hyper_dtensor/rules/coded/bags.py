"""`embedding_bag`, over the features and over a split vocabulary.

Every rank has all the indices, so the kernels' bookkeeping (each index's bag, each bag's size) is
the same on all of them, and a mean is as linear in the rows as a sum.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from hyper_dtensor.rules.binding import signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.coded.indexing import locate, with_spare
from hyper_dtensor.rules.decision import Decision, Here
from hyper_dtensor.rules.registry import rule

MAX = 2  # a value of `mode`


@rule("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: Call) -> Decision | None:
    if call["mode"] == MAX:
        facts = signature(call, "_ e, ..., ..., ... -> _ e, ?, ?, _ e")
    else:
        facts = signature(call, "v e, ..., ..., ... -> _ e, ?, ?, ?", sum="v")
    return facts and replace(facts, kernel=_on_own_rows, runs_empty=True)


@rule("_embedding_bag_backward")
def embedding_bag_backward(call: Call) -> Decision | None:
    winners = "_ e" if call["mode"] == MAX else "?"
    return None if call["sparse"] else signature(call, f"_ e, _, _, ?, ?, {winners}, _ -> _ e")


@rule("_embedding_bag_per_sample_weights_backward")
def per_sample_weights_backward(call: Call) -> Decision | None:
    facts = signature(call, "_ e, v e, _, _, ? -> _", sum="v e")
    return facts and replace(facts, kernel=_on_own_rows)


def _on_own_rows(here: Here) -> Callable[..., Any] | None:
    """Run the op on a table with one row per index: the real row if it is here, or else zeros."""
    schema, table = here.call.schema, here.spec("weight")

    def run(*args: Any, **kwargs: Any) -> Any:
        named = schema.bind(args, kwargs)
        weight, indices = named["weight"], named["indices"]
        local, held = locate(table, 0, indices, 0, wraps=False)
        rows = (weight if len(weight) else with_spare(weight, [0])).index_select(0, local)
        named["weight"] = with_spare(rows.masked_fill_(~held[:, None], 0), [0])
        named["indices"] = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
        if named["padding_idx"] >= 0:
            named["indices"].masked_fill_(indices == named["padding_idx"], len(indices))
            named["padding_idx"] = len(indices)
        given, keywords = schema.unbind(named)
        return schema.op(*given, **keywords)

    return run if table.is_split(0) else None
