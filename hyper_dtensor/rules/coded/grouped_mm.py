"""`_grouped_mm`, the product of each group of tokens with its own expert's matrix.

It splits over tokens, features and experts. `offs` says where each group ends. It stays whole, and
each rank works out on the device where the groups end among its own tokens.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor.rules.binding import signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Decision, Here
from hyper_dtensor.rules.lookup import locate
from hyper_dtensor.rules.registry import rule

ALIGNMENT = 16  # bytes between rows, which the kernels insist on

# By the operands' ranks: the row, its summed letters, and which operand has tokens in which dim.
_FORMS = {
    (2, 3): ("m k, g k n, _, ... -> m n", "g k", 0, 0),
    (3, 2): ("g m k, k n, _, ... -> m n", "g k", 1, 1),
    (2, 2): ("m k, k n, _, ... -> _ m n", "k", 0, 1),
    (3, 3): ("g m k, g k n, _, ... -> g m n", "k", 0, 0),
}


@rule("_grouped_mm")
def grouped_mm(call: Call) -> Decision | None:
    call.check()
    text, summed, side, d = _FORMS[call["self"].ndim, call["mat2"].ndim]

    def kernel(here: Here) -> Callable[..., Tensor] | None:
        tokens, experts = here.inputs[side], here.inputs[1 - side]

        def run(a: Tensor, b: Tensor, offs: Tensor | None = None, *rest: Any) -> Any:
            def multiply(x: Tensor, ends: Tensor | None) -> Any:
                pair = (a, x) if side else (x, b)
                return call.schema.op(*map(_aligned, pair), ends, *rest)

            x = b if side else a
            if offs is not None and tokens.is_split(d):
                held = here.positions(call.operands[side].name, d, offs.device)
                offs = torch.searchsorted(held, offs, out_int32=True)
            if offs is None or experts.ndim == 2 or not experts.is_split(0):
                return multiply(x, offs)
            # Own tokens go first. The kernel skips the rest, and leaves their results unset.
            count = experts.local_shape[0]
            group = torch.searchsorted(offs, torch.arange(x.shape[d], device=x.device), right=True)
            group, order = locate(experts, 0, group, count, wraps=False)[0].sort(stable=True)
            ends = torch.arange(1, count + 1, device=x.device)
            out = multiply(
                x.index_select(d, order), torch.searchsorted(group, ends, out_int32=True)
            )
            out.masked_fill_((group >= count).unsqueeze(1 - d), 0)
            return torch.empty_like(out).index_copy_(d, order, out)

        return run if any(spec.sharded_axes for spec in here.inputs) else None

    facts = signature(call, text, sum=summed)
    return facts and replace(facts, kernel=kernel)


def _aligned(x: Tensor) -> Tensor:
    """`x`, or a copy with padded rows if a shard's own are too odd for the kernel."""
    unit = ALIGNMENT // x.element_size()
    outer, inner = sorted(x.stride()[-2:], reverse=True)
    if inner == 1 and not any(n % unit for n in (outer, x.storage_offset(), *x.stride()[:-2])):
        return x
    if x.stride(-2) < x.stride(-1):
        return _aligned(x.mT).mT
    return x.new_empty(*x.shape[:-1], -(-x.shape[-1] // unit) * unit)[..., : x.shape[-1]].copy_(x)
