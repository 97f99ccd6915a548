"""Choose layouts for one `Signature`: which label, if any, each mesh axis splits.

Inputs that fit are used as they are. Otherwise a short list of changes is tried twice, and each
is kept if it helps, so the work grows with the number of axes and not with their combinations.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hyper_dtensor.layout.dim import Dim, axes_of, nested, restricted, scaled, whole
from hyper_dtensor.layout.reshape import in_units
from hyper_dtensor.layout.spec import Partials, Spec
from hyper_dtensor.planner.route import cost
from hyper_dtensor.rules.decision import Label, Labels, Signature

Choice = dict[int, Label | None]


class Solution(NamedTuple):
    inputs: list[Spec]
    outputs: list[Spec | None]
    labels: dict[Label, Dim]


class Problem:
    """`written` operands keep their layout: computing in another one costs the way back too."""

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[Spec],
        outputs: Sequence[Spec | None],
        written: Collection[int] = (),
        is_view: bool = False,
    ) -> None:
        self.signature, self.inputs, self.outputs = signature, inputs, outputs
        self.written, self.is_view = written, is_view
        self.mesh = inputs[0].mesh
        self.labels = [label for label in signature.sizes if self._may_split(label)]
        self.offers = self._offers()
        labelled = (spec for spec, labels in zip(inputs, signature.inputs, strict=True) if labels)
        self.sharding_axes = sorted({axis for spec in labelled for axis in spec.sharded_axes})
        self.carried = self._carried()

    def solve(self) -> Solution:
        free = [axis for axis in self.sharding_axes if axis not in dict(self.carried)]
        choice: Choice = dict.fromkeys(free)
        for label, dim in reversed(self.offers):
            choice |= {axis: label for axis in axes_of(dim) if axis in free}
        best = self.layouts(choice)
        if self.signature.anchor is not None or self.moves(best) == 0:
            return best
        # One collective can serve several axes, so the changes start with some that move many.
        changes: list[Choice] = [dict.fromkeys(free)]
        changes += [{a: label for a in axes_of(dim) if a in free} for label, dim in self.offers]
        changes += [{axis: label} for axis in free for label in self._options(axis)]
        lowest = (True, self.price(best))
        for change in changes * 2:
            if (tried := choice | change) != choice:
                found = self.layouts(tried)
                if (score := (self.moves(found) > 0, self.price(found))) < lowest:
                    best, lowest, choice = found, score, tried
        return best

    def _may_split(self, label: Label) -> bool:
        """A tensor that is written must either be split too, or be added to the sum."""
        facts = self.signature
        return all(
            label in (facts.inputs[i] or ()) or (i in facts.once and label in facts.reduces)
            for i in self.written
        )

    def _offers(self) -> list[tuple[Label, Dim]]:
        """How the inputs split their labels, from the one that is dearest to move."""

        def weight(i: int) -> tuple[bool, int, int]:
            spec = self.inputs[i]
            return i not in self.written, -spec.numel * spec.dtype.itemsize, spec.largest_nbytes

        found = [
            (i, (label, in_units(dim, self.signature.sizes[label])))
            for i, spec in enumerate(self.inputs)
            if self.signature.anchor in (None, i)
            for label, dim in zip(self.signature.inputs[i] or (), spec.dims, strict=False)
            if label is not None and axes_of(dim) and label in self.labels
        ]
        # Only rivals are weighed: under torch.compile, each comparison of sizes is a guard.
        pairs = itertools.combinations([offer for _, offer in found], 2)
        if any(a != b and (a[0] == b[0] or {*axes_of(a[1])} & {*axes_of(b[1])}) for a, b in pairs):
            found.sort(key=lambda item: weight(item[0]))
        return [offer for _, offer in found]

    def _options(self, axis: int) -> list[Label | None]:
        offered = [label for label, dim in self.offers if axis in axes_of(dim)]
        # A view's copy must keep every stride that the view relies on, so it only gathers.
        others = [] if self.is_view else [x for x in self.labels if self.signature.sizes[x] > 1]
        return list(dict.fromkeys([*offered, None, *others]))

    def _carried(self) -> Partials:
        """The pending reductions that pass through to the outputs."""
        linear = self.signature.linear
        terms = [self.inputs[i] for i in linear - self.signature.unread or linear]
        results = [spec for spec in self.outputs if spec] + [self.inputs[i] for i in self.written]
        if self.is_view:  # any reduction passes, unless the view reads the elements differently
            return tuple(
                (axis, op)
                for spec in terms[:1]
                for axis, op in spec.partial
                if op == "sum" or all(result.dtype == spec.dtype for result in results)
            )
        if not all(_keeps_terms(spec, result) for spec in terms for result in results):
            return ()

        def is_worthwhile(entry: tuple[int, str]) -> bool:
            if self.written:
                return all(entry in self.inputs[i].partial for i in self.written)
            size = sum(spec.numel for spec in terms if entry in spec.partial)
            return entry[0] not in self.sharding_axes and all(r.numel <= size for r in results)

        # An average that is added to, as a gradient is with local batches, stays pending too.
        is_averaged = self.written and all(r.dtype.is_floating_point for r in results)
        ops = ("sum", "avg") if is_averaged else ("sum",)
        sums = {entry for spec in terms for entry in spec.partial if entry[1] in ops}
        return tuple(filter(is_worthwhile, sorted(sums)))

    def layouts(self, choice: Choice) -> Solution:
        facts = self.signature
        split = {
            label: self._dim(label, [axis for axis in choice if choice[axis] == label])
            for label in dict.fromkeys(choice.values())
            if label is not None
        }

        def place(spec: Spec, labels: Labels, carried: bool, summed: bool) -> Spec:
            partial = list(self.carried * carried)
            for axis, label in choice.items():
                if summed and label and label in facts.reduces and label not in labels:
                    partial.append((axis, facts.reduces[label]))
            dims = (
                scaled(split[x], n) if x in split else whole(n)
                for x, n in zip(labels, spec.shape, strict=True)
            )
            return spec.placed(dims, tuple(sorted(partial)))

        inputs = []
        for i, (spec, labels) in enumerate(zip(self.inputs, facts.inputs, strict=True)):
            needed = (
                spec if labels is None else place(spec, labels, i in facts.linear, i in facts.once)
            )
            if i in facts.unread and i not in self.written and needed.dims == spec.dims:
                needed = spec
            inputs.append(needed)
        outputs = [
            None if spec is None or labels is None else place(spec, labels, True, True)
            for spec, labels in zip(self.outputs, facts.outputs, strict=True)
        ]
        return Solution(inputs, outputs, split)

    def _dim(self, label: Label, axes: list[int]) -> Dim:
        offers = [dim for offered, dim in self.offers if offered == label]
        nearest = max(offers, key=lambda dim: len(set(axes) & set(axes_of(dim))), default=None)
        dim = restricted(nearest, axes) if nearest else whole(self.signature.sizes[label])
        for axis in axes:
            if axis not in axes_of(dim):
                dim = nested(dim, axis, self.mesh.shape[axis])
        return dim

    def moves(self, found: Solution) -> float:
        pairs = list(enumerate(zip(self.inputs, found.inputs, strict=True)))
        inward = sum(cost(own, new) for i, (own, new) in pairs if i not in self.signature.unread)
        return inward + sum(cost(new, own) for i, (own, new) in pairs if i in self.written)

    def price(self, found: Solution) -> float:
        """The moves, and the reductions that the outputs will need later."""
        results = [] if self.written else [spec for spec in found.outputs if spec]
        return self.moves(found) + sum(cost(s, s.placed(s.dims, self.carried)) for s in results)


def _keeps_terms(term: Spec, result: Spec) -> bool:
    """Whether casting the terms of a sum is as good as casting the sum."""
    a, b = term.dtype, result.dtype
    return a == b or (a.is_floating_point and b.is_floating_point and a.itemsize < b.itemsize)
