"""`Spec`: all that planning knows of a tensor. Interned, so equal specs are one object."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch

from hyper_dtensor._compat import symbolic
from hyper_dtensor.layout.dim import Dim, Factor, axes_of, local_size, size_of, whole
from hyper_dtensor.layout.mesh import Mesh

Partials = tuple[tuple[int, str], ...]  # (mesh axis, reduce op), by axis
Owners = tuple[tuple[int, int], ...]  # (mesh axis, the one position along it that holds), by axis

_interned: weakref.WeakValueDictionary[tuple[Any, ...], Spec] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class Spec:
    """The mesh, split dims, pending reductions, owners, and one device's strides and dtype."""

    mesh: Mesh
    dims: tuple[Dim, ...]
    partial: Partials
    strides: tuple[int, ...]
    dtype: torch.dtype
    owners: Owners
    shape: tuple[int, ...]
    is_here: bool  # False on the ranks that `owners` leaves out, whose shard is 1-D and empty

    def __new__(
        cls,
        mesh: Mesh,
        dims: tuple[Dim, ...],
        partial: Partials,
        strides: tuple[int, ...],
        dtype: torch.dtype,
        owners: Owners = (),
    ) -> Spec:
        key = (mesh, dims, partial, strides, dtype, owners)
        with _lock:
            try:
                self = _interned.get(key)
            except TypeError:  # torch.compile's symbolic sizes
                self = _interned.get(key := symbolic.hashable(key))
            if self is None:
                self = _interned[key] = super().__new__(cls)
                self.mesh, self.dims, self.partial, self.strides, self.dtype, self.owners = key
                self.is_here = all(mesh.coordinate[axis] == rank for axis, rank in owners)
                self.shape = tuple(map(size_of, self.dims))
        return self

    @classmethod
    def replicated(
        cls, mesh: Mesh, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Spec:
        return cls(mesh, tuple(map(whole, shape)), (), tuple(strides), dtype)

    def __deepcopy__(self, memo: Any) -> Spec:
        return self

    def placed(self, dims: Iterable[Dim], partial: Partials = ()) -> Spec:
        """The same tensor in another layout, with the same owners."""
        return Spec(self.mesh, tuple(dims), partial, self.strides, self.dtype, self.owners)

    def owned_by(self, owners: Owners) -> Spec:
        if owners == self.owners:
            return self
        return Spec(self.mesh, self.dims, self.partial, self.strides, self.dtype, owners)

    def gathered(self) -> Spec:
        """The whole tensor on every rank."""
        return self.placed(map(whole, self.shape)).owned_by(())

    def with_strides(self, strides: Sequence[int]) -> Spec:
        return Spec(self.mesh, self.dims, self.partial, tuple(strides), self.dtype, self.owners)

    def with_dtype(self, dtype: torch.dtype) -> Spec:
        return Spec(self.mesh, self.dims, self.partial, self.strides, dtype, self.owners)

    @property
    def numbers(self) -> list[int]:
        """The sizes, bounds and strides. These and the `form` make up the spec."""
        factors = (f for dim in self.dims for f in dim)
        return [*(n for f in factors for n in (f.size, *(f.bounds or ()))), *self.strides]

    @cached_property
    def form(self) -> Spec:
        """What the specs that differ only in their `numbers` have in common."""
        return self.with_numbers(itertools.repeat(0))

    def with_numbers(self, numbers: Iterable[int]) -> Spec:
        """From an iterator it takes only as many as it needs."""
        left = iter(numbers)

        def like(old: Any) -> Any:
            return old and tuple(itertools.islice(left, len(old)))

        dims = tuple(
            tuple([Factor(next(left), f.axes, f.counts, like(f.bounds)) for f in dim])
            for dim in self.dims
        )
        return Spec(self.mesh, dims, self.partial, like(self.strides), self.dtype, self.owners)

    @property
    def reduced(self) -> Spec:
        """The same shards with no reduction pending."""
        return self._without_partial if self.partial else self

    @cached_property
    def _without_partial(self) -> Spec:
        return self.placed(self.dims)

    def dense(self) -> Spec:
        """The spec of a copy: the same dim order, with no gaps and no overlap."""
        return self if self.is_dense else self.with_strides(dense_strides(self.shape, self.order))

    def lifted(self, mesh: Mesh, axes: Sequence[int]) -> Spec:
        """The same tensor on a larger mesh, in which our axis `i` is `axes[i]`."""
        dims = tuple(
            tuple(f._replace(axes=tuple(axes[a] for a in f.axes)) for f in dim) for dim in self.dims
        )
        partial = tuple(sorted((axes[a], op) for a, op in self.partial))
        owners = tuple(sorted((axes[a], rank) for a, rank in self.owners))
        return Spec(mesh, dims, partial, self.strides, self.dtype, owners)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def sharded_axes(self) -> frozenset[int]:
        return frozenset(axis for dim in self.dims for axis in axes_of(dim))

    @cached_property
    def used_axes(self) -> frozenset[int]:
        """The axes along which ranks hold different values: shards, terms, or all and nothing."""
        return self.sharded_axes | dict(self.partial).keys() | dict(self.owners).keys()

    @property
    def has_copies(self) -> bool:
        """Whether several ranks hold the same values."""
        return self.mesh.count(self.used_axes) < len(self.mesh.ranks)

    @cached_property
    def is_replicated(self) -> bool:
        """Whether every rank holds the whole value."""
        return self.mesh.count(self.used_axes) == 1

    def is_held_at(self, coordinate: Sequence[int]) -> bool:
        return all(coordinate[axis] == rank for axis, rank in self.owners)

    def is_split(self, *dims: int) -> bool:
        """Whether more than one rank shares any of `dims`."""
        return any(self.mesh.count(axes_of(self.dims[d])) > 1 for d in dims if self.dims)

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The dims from outermost to innermost in memory. Shards keep this order."""
        return memory_order(self.shape, self.strides)

    @cached_property
    def is_dense(self) -> bool:
        return same_strides(self.shape, self.strides, dense_strides(self.shape, self.order))

    @cached_property
    def expanded_dims(self) -> tuple[int, ...]:
        """The whole dims along which one element repeats."""
        return tuple(
            d
            for d, dim in enumerate(self.dims)
            if self.strides[d] == 0 and self.shape[d] > 1 and not axes_of(dim)
        )

    @cached_property
    def overlaps(self) -> bool:
        """Whether different positions may share memory, other than by expansion."""
        reach = 0
        for d in reversed(self.order):
            if self.shape[d] > 1 and self.strides[d]:
                if self.strides[d] <= reach:
                    return True
                reach += (self.shape[d] - 1) * self.strides[d]
        return False

    @cached_property
    def largest_nbytes(self) -> int:
        """The size of the largest shard."""
        return self.dtype.itemsize * math.prod(f.largest for dim in self.dims for f in dim)

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        if not self.is_here:
            return (0,)
        return tuple(local_size(dim, self.mesh.coordinate) for dim in self.dims)

    @cached_property
    def local_numel(self) -> int:
        return math.prod(self.local_shape)

    @cached_property
    def local_strides(self) -> tuple[int, ...]:
        """The strides of a freshly allocated shard."""
        return dense_strides(self.local_shape, self.order) if self.is_here else (1,)

    @cached_property
    def dense_geometry(self) -> tuple[Any, ...] | None:
        """The shape, strides and dtype of a freshly allocated shard, unless the tensor has gaps."""
        return (self.local_shape, self.local_strides, self.dtype) if self.is_dense else None

    def __repr__(self) -> str:
        names = self.mesh.names
        dims = ", ".join(_dim_text(dim, names) for dim in self.dims)
        pending = "".join(
            f" +{names[axis]}" if op == "sum" else f" {op}({names[axis]})"
            for axis, op in self.partial
        )
        owners = "".join(f" on {names[axis]}={rank}" for axis, rank in self.owners)
        return f"{_dtype_text(self.dtype)}[{dims}]{pending}{owners}"


def partial_over(op: str, axes: Iterable[int]) -> Partials:
    return tuple((axis, op) for axis in sorted(axes))


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Sort dims by falling stride. Those whose stride says nothing stay where they are."""
    order = list(range(len(shape)))
    telling = [d for d in order if shape[d] > 1 and strides[d]]
    for slot, d in zip(telling, sorted(telling, key=lambda d: -strides[d]), strict=True):
        order[slot] = d
    return tuple(order)


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for d in reversed(range(len(shape)) if order is None else order):
        strides[d] = step
        step *= max(shape[d], 1)
    return tuple(strides)


def storage_length(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of storage a tensor spans."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def same_strides(shape: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides put every element at the same place."""
    return 0 in shape or all(n == 1 or x == y for n, x, y in zip(shape, a, b, strict=True))


def _dtype_text(dtype: torch.dtype) -> str:
    text = str(dtype).removeprefix("torch.")
    for long, short in (("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        text = text.replace(long, short)
    return text


def _dim_text(dim: Dim, names: Sequence[str]) -> str:
    text = " ".join(_factor_text(f, names) for f in dim)
    return text if len(dim) == 1 else f"({text})"


def _factor_text(f: Factor, names: Sequence[str]) -> str:
    text = f"{f.size}" + "".join(f"@{names[axis]}" for axis in f.axes)
    if f.bounds is None:
        return text
    sizes = [str(b - a) for a, b in zip(f.bounds, f.bounds[1:], strict=False)]
    return f"{text}{{{','.join(sizes if len(sizes) <= 8 else [*sizes[:6], '...', sizes[-1]])}}}"
