"""How a gradient gets into its leaf's layout, and what room it takes in a bucket meanwhile."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.planner.route import Step, communicate, route
from hyper_dtensor.runtime.collectives import launch


def aligned(nbytes: int) -> int:
    """So that a gradient can be viewed as any dtype, and kernels can load it in vectors."""
    return -(-nbytes // 16) * 16


def length(spec: Spec) -> int:
    """The elements of a buffer that this rank's shard takes up."""
    return aligned(spec.local_numel * spec.dtype.itemsize) // spec.dtype.itemsize


def _stages(steps: Sequence[Step]) -> list[Sequence[Step]]:
    """`steps`, cut before each collective but the first."""
    cuts = [i for i, step in enumerate(steps) if step.communicates][1:]
    return [steps[start:end] for start, end in itertools.pairwise([0, *cuts, len(steps)])]


def _as_sum(step: Step) -> tuple[int, Step] | None:
    """For an average, the number that divides its terms, and their sum. float16 would underflow."""
    src = step.src
    averaged = [axis for axis, op in src.partial if axis in step.axes and op == "avg"]
    if not averaged or not src.dtype.is_floating_point or src.dtype == torch.float16:
        return None
    partial = tuple((axis, "sum" if axis in averaged else op) for axis, op in src.partial)
    return src.mesh.count(averaged), step._replace(src=src.placed(src.dims, partial))


class GradRoute:
    """How a gradient gets from `spec` to the layout `goal`, worked out once."""

    def __init__(self, spec: Spec, goal: Spec) -> None:
        self.goal, self.divisor = goal, 1
        self.steps = rest = route(spec, goal)
        self.communicates = communicate(rest)
        self.cut: Step | None = None  # a slice, which is taken at once
        if rest and rest[0].kind == "slice":
            self.cut, spec, rest = rest[0], rest[0].dst, rest[1:]
        is_staged = bool(rest) and rest[0].kind == "all_reduce"
        if is_staged and (found := _as_sum(rest[0])):  # which saves a pass over the result
            self.divisor, spec, rest = found[0], found[1].src, (found[1], *rest[1:])
        self.queued = spec  # its layout in the bucket
        self.stages = _stages(rest)  # the steps from there
        self.nbytes = aligned(spec.largest_nbytes)
        self.buffer_key = launch.fusion_key(rest[0]) if is_staged else None
        self.stays = is_staged and len(rest) == 1 and spec.order == goal.order


grad_route = functools.lru_cache(4096)(GradRoute)


class Slot(NamedTuple):
    key: Hashable  # its route's buffer key, interned
    nbytes: int  # on the fullest rank
    length: int  # here
    divisor: int


@functools.lru_cache(4096)
def slot_of(spec: Spec) -> Slot | None:
    """Where a gradient goes that needs one all-reduce and nothing else."""
    found = grad_route(spec, spec.reduced.dense())
    if not (spec.is_dense and found.communicates and found.stays) or found.cut:
        return None
    return Slot(interned(found.buffer_key), found.nbytes, length(spec), found.divisor)


@functools.lru_cache(4096)
def interned(key: Hashable) -> Hashable:
    """One object for all equal keys, so that native code can compare them by identity."""
    return key
