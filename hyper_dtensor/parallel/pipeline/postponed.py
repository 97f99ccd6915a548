"""What would make stages wait for each other, and so is left to the end of `forward_backward`."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

from hyper_dtensor import comm
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.parallel.pipeline import moving
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import buckets
from hyper_dtensor.runtime.handlers.rng import agreement
from hyper_dtensor.runtime.redistribute import differentiable

K = TypeVar("K", bound=Hashable)


class Postponed:
    """It is done in the program's order. With several stages each, ranks meet it in their own."""

    def __init__(self) -> None:
        self.microbatch = 0  # the index of the one that is running
        self._clock = itertools.count()
        self._firsts: dict[Hashable, tuple[int, int]] = {}
        self._loans: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._strays: dict[Tensor, None] = {}
        self._generators: dict[tuple[Mesh, torch.Generator], None] = {}

    def loan(self, key: Hashable, x: Tensor, site: moving.Site) -> Tensor:
        """A copy of `x`, which collects the gradients of all micro-batches for one message."""
        if self._met(key := (key, x.requires_grad)) not in self._loans:
            with torch.no_grad():
                copy = moving.copy_at(x, site, moving.INPUT)
            self._loans[key] = x, Tensor.requires_grad_(copy, x.requires_grad)
        return self._loans[key][1]

    def fetch_gradient(self, leaf: Tensor) -> None:
        self._strays[self._met(leaf)] = None

    def compare(self, mesh: Mesh, generator: torch.Generator) -> None:
        self._generators[self._met((mesh, generator))] = None

    def settle(self) -> None:
        for mesh, source in self._in_order(self._generators):
            state = agreement.digest(agreement.state_of(source))
            if len(set(comm.gather_objects(mesh, "a random op", state))) > 1:
                raise ShardingError(
                    "loss_fn drew random numbers for a pipeline, but the ranks' generators differ, "
                    f"so the gradients are wrong. {agreement.SEED_ALIKE}"
                )
        _return_loans([self._loans[key] for key in self._in_order(self._loans)])
        for leaf in self._in_order(self._strays):
            assert isinstance(leaf, ShardedTensorBase) and leaf.grad is not None
            leaf.grad = differentiable.redistribute(leaf.grad, leaf._spec, buckets.CAUSE)

    def _met(self, key: K) -> K:
        now = self.microbatch, next(self._clock)
        self._firsts[key] = min(now, self._firsts.get(key, now))
        return key

    def _in_order(self, keys: Iterable[K]) -> list[K]:
        return sorted(keys, key=self._firsts.__getitem__)


def _return_loans(loans: list[tuple[Tensor, Tensor]]) -> None:
    """Add each copy's gradient to its parameter's, which a later micro-batch may have frozen."""
    used = [(x, copy.grad) for x, copy in loans if copy.grad is not None]
    frozen = [x.requires_grad_() for x, _ in used if not x.requires_grad]
    if used:
        torch.autograd.backward([x for x, _ in used], [grad for _, grad in used])
    for x in frozen:
        x.requires_grad_(False)
