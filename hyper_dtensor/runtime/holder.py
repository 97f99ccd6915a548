"""The wrapper tensor: one device's metadata outside, a shard and its `Spec` inside.

This is the Python form. Native replay keeps the same fields in C++, and replaces `new`, `view` and
`Cell`, so other modules call them through this one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec

# The bits of `Cell.gate`. They tell the fast paths what needs `aliasing/`.
READ, WRITE, SUM, PENDING = 1, 2, 4, 8
COUNT = 16  # they handle this one themselves: each write bumps the version of the root

FIELDS = ("_local", "_spec", "_cell")


class Cell:
    """What the views of one shard have in common. A tensor gets one with its first view."""

    __slots__ = ("gate", "pending", "root", "spec", "state", "total", "version")

    def __init__(self, root: Tensor, spec: Spec) -> None:
        self.root, self.spec = root, spec  # the tensor that the others are views of
        self.gate = 0
        self.state: Any = None
        self.pending: Callable[[], None] | None = None  # waits for a collective to fill the root
        self.total: Tensor | None = None  # the root's memory after its pending reduction
        self.version = 0  # the root's, when reductions were last remembered


class Held(Tensor):
    """The base of `ShardedTensor`, for the modules that it is built from."""

    concrete: ClassVar[type]
    _local: Tensor
    _spec: Spec
    _cell: Cell | None = None


def new(local: Tensor, spec: Spec, offset: int = 0) -> Held:
    x: Held = _compat.make_wrapper(
        Held.concrete,
        spec.shape,
        spec.strides,
        offset,
        None,
        spec.dtype,
        torch.strided,
        local.device,
    )
    x._local, x._spec = local, spec
    return x


_python_new = new  # a view of a wrapper that was made here is made here too


def view(base: Held, local: Tensor, spec: Spec, offset: int) -> Held:
    """A tensor whose shard is a view of `base`'s. `offset` is one device's storage offset."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        x = _python_new(local, spec, offset)
    else:
        with torch.inference_mode(base.is_inference()):
            x = _python_new(local, spec, offset)
    x._cell = base._cell or cell_of(base)
    return x


def cell_of(x: Held) -> Cell:
    cell = x._cell
    if cell is None:
        cell = x._cell = Cell(x._local, x._spec)
    return cell


def rebind(x: Held, other: Held) -> None:
    """Make `x` an alias of `other`, as `x.data = other` does."""
    with _compat.no_python_dispatch():
        _compat.tensor_base.data.__set__(x, other)
    x._local, x._spec, x._cell = other._local, other._spec, cell_of(other)


def refill(x: Held, local: Tensor, spec: Spec) -> Cell:
    """Give `x` a new shard, which has no other views."""
    if spec.strides != x._spec.strides or _compat.tensor_base.storage_offset(x):
        rebind(x, new(local, spec))
    x._local, x._spec = local, spec
    cell = x._cell = Cell(local, spec)
    return cell


def local_of(x: Tensor) -> Tensor:
    return x._local if isinstance(x, Held) else x


def spec_on(mesh: Mesh, x: Tensor) -> Spec:
    """A plain tensor counts as replicated."""
    if isinstance(x, Held):
        return x._spec
    return Spec.replicated(mesh, x.shape, x.stride(), x.dtype)


def held_on(mesh: Mesh, x: Tensor) -> Held:
    return x if isinstance(x, Held) else new(x, spec_on(mesh, x))
