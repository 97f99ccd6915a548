"""What shows that a module's call has left something behind. Tried on torch 2.13."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as _module
from torch.utils.checkpoint import _CheckpointFrame

from hyper_dtensor._compat import has_other_owners

# What lives only in the autograd graph, and holds tensors from Python.
GRAPH_PARTS = BackwardCFunction, _CheckpointFrame
_TABLES = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_module_tables = operator.itemgetter(*_TABLES)
_global_tables = operator.itemgetter(*(f"_global{name}" for name in _TABLES))
_tensor_tables = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_BUILT_IN = frozenset(vars(nn.Module()))


def hooks_of(modules: Sequence[nn.Module], parameters: Sequence[Tensor]) -> list[Any]:
    """All that a call of these modules may run. Nearly all tables are empty, so C passes them."""
    tables = itertools.chain(
        _global_tables(vars(_module)),
        *map(_module_tables, map(vars, modules)),
        *map(_tensor_tables, parameters),
    )
    return [hook for table in filter(None, tables) for hook in dict.values(table)]


def state_of(module: nn.Module) -> list[tuple[str, Any]]:
    """The table of its buffers, and the attributes that are neither torch's nor ours."""
    added = (
        (name, value)
        for name, value in vars(module).items()
        if name not in _BUILT_IN and not name.startswith("_hyper_dtensor")
    )
    return [("buffers", vars(module)["_buffers"]), *added]


def added_attributes(modules: Sequence[nn.Module]) -> list[Any]:
    """The values of those that were set after `Module.__init__`, latest first."""
    found: list[Any] = []
    for module in modules:
        own = vars(module)
        found += itertools.islice(reversed(own.values()), max(len(own) - len(_BUILT_IN), 0))
    return found


def python_references(x: Tensor) -> int:
    """As `sys.getrefcount`, without the one that C++ holds while it has the tensor."""
    return sys.getrefcount(x) - _held_by_cpp() * has_other_owners(x)


@functools.cache
def _held_by_cpp() -> int:
    with torch.inference_mode(False), torch._C.DisableTorchFunction():
        x = torch.empty(1, device="cpu")
        before = sys.getrefcount(x)
        x.grad = grad = torch.empty(1, device="cpu")
        return sys.getrefcount(grad) - before
