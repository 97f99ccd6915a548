"""The steps that take a tensor from one layout to another, and what they cost.

Reductions come first, on the least data. Whatever else must move then moves in one collective,
over all the axes involved, in which each rank receives exactly the elements that it lacks.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

from hyper_dtensor.layout.dim import Dim, axes_of, coarsened, whole, without_single_ranks
from hyper_dtensor.layout.spec import Spec

LATENCY_BYTES = 16 * 1024  # what starting a collective costs, in bytes that could have moved
REDUCTIONS = ("all_reduce", "reduce_scatter")
COLLECTIVES = (*REDUCTIONS, "all_gather", "all_to_all")


class Step(NamedTuple):
    """A collective over `axes`, or one of the local steps:

    slice: keep a part of the shard. spread: become one term of a Partial.
    compact, expand: drop and restore repeated elements. blank: the tensor has no elements.
    """

    kind: str
    src: Spec
    dst: Spec
    axes: tuple[int, ...] = ()

    @property
    def communicates(self) -> bool:
        return self.kind in COLLECTIVES

    @property
    def nbytes(self) -> int:
        """The larger of a rank's input and output."""
        return max(self.src.largest_nbytes, self.dst.largest_nbytes)

    @property
    def cost(self) -> float:
        """The bytes that a rank receives, plus latency."""
        if not self.communicates:
            return 0
        ranks = self.src.mesh.count(self.axes)
        rounds = {"all_reduce": 2, "reduce_scatter": ranks}.get(self.kind, 1)
        return LATENCY_BYTES + rounds * self.dst.largest_nbytes * (ranks - 1) / ranks


def cost(src: Spec, dst: Spec) -> float:
    return sum(step.cost for step in route(src, dst)) if src is not dst else 0


@functools.lru_cache(4096)
def route(src: Spec, dst: Spec) -> tuple[Step, ...]:
    src, dst = _effective(src), _effective(dst.with_strides(src.strides))
    if src is dst:
        return ()
    if src.numel == 0:
        return (Step("blank", src, dst),)
    steps = _steps(src, dst)
    if not src.expanded_dims or [step.kind for step in steps] == ["slice"]:
        return steps
    small, goal = (_compact(spec, src.expanded_dims) for spec in (src, dst))
    return (Step("compact", src, small), *_steps(small, goal), Step("expand", goal, dst))


def _effective(spec: Spec) -> Spec:
    if 1 not in spec.mesh.shape:
        return spec
    partial = tuple((axis, op) for axis, op in spec.partial if spec.mesh.shape[axis] > 1)
    return spec.placed(map(without_single_ranks, spec.dims), partial)


def _compact(spec: Spec, dims: Collection[int]) -> Spec:
    return spec.placed(
        (whole(1) if d in dims else dim for d, dim in enumerate(spec.dims)), spec.partial
    )


def _steps(src: Spec, dst: Spec) -> tuple[Step, ...]:
    steps: list[Step] = []

    def go(kind: str, target: Spec, axes: Collection[int] = ()) -> Spec:
        start = steps[-1].dst if steps else src
        if target is not start:
            steps.append(Step(kind, start, target, tuple(sorted(axes))))
        return target

    kept = tuple(entry for entry in src.partial if entry in dst.partial)
    pending = {axis for axis, op in src.partial if (axis, op) not in kept}
    now = src
    if pending:
        unused = set(src.mesh.axes) - src.sharded_axes
        finer = src.placed(_refined(a, b, unused) for a, b in zip(src.dims, dst.dims, strict=True))
        scattered = pending & finer.sharded_axes
        rest = tuple(entry for entry in src.partial if entry[0] not in scattered)
        go("reduce_scatter" if scattered else "slice", src.placed(finer.dims, rest), scattered)
        now = go("all_reduce", src.placed(finer.dims, kept), pending - scattered)
    # A shard becomes a term where it lies, with the identity all around it.
    others = set(src.mesh.axes) - dict(dst.partial).keys()
    if tuple(coarsened(dim, others) for dim in now.dims) != dst.dims:
        moving = now.sharded_axes.difference(*map(_staying, now.dims, dst.dims))
        kind = "all_to_all" if moving & dst.sharded_axes else "all_gather" if moving else "slice"
        go(kind, src.placed(dst.dims, kept), moving)
    go("spread", dst)
    return tuple(steps)


def _refined(dim: Dim, goal: Dim, unused: set[int]) -> Dim:
    """`dim` split further towards `goal` by `unused` axes, if that only drops elements."""
    finer = coarsened(goal, unused.union(axes_of(dim)))
    return finer if finer and coarsened(finer, axes_of(dim)) == dim else dim


def _staying(a: Dim, b: Dim) -> tuple[int, ...]:
    """The most axes along which both dims give each rank the same positions."""
    shared = [axis for axis in axes_of(a) if axis in axes_of(b)]
    for count in range(len(shared), 0, -1):
        for axes in itertools.combinations(shared, count):
            if (coarse := coarsened(a, axes)) and coarse == coarsened(b, axes):
                return axes
    return ()
