"""Private APIs of modules, parameters and storages. Tried on torch 2.13."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table, which also takes tensors that aren't `nn.Parameter`s."""
    return module._parameters


def with_parameters(module: nn.Module, parameters: dict[str, Tensor]) -> Any:
    """A shallow copy of `module` that holds other tensors."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), _parameters=module._parameters | parameters)
    return other


def become(old: Tensor, new: Tensor) -> bool:
    """Swap the two objects' contents and drop their hooks, unless other tensors depend on one."""
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return False
    old._backward_hooks = old._post_accumulate_grad_hooks = None  # type: ignore[assignment]
    return True


def move_memory(target: Tensor, source: Tensor) -> None:
    """Give the emptied storage of `target` the bytes of `source`, a dense tensor to be dropped."""
    empty, full = target.untyped_storage(), source.untyped_storage()
    if hasattr(empty, "_swap_data_ptr_") and full.nbytes() == source.nbytes and full.resizable():
        empty._swap_data_ptr_(full)
    else:
        empty.resize_(source.nbytes)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            target.copy_(source)


def reset_parameters(module: nn.Module) -> None:
    """torch's attention and transformer modules have the method under a private name."""
    for name in ("reset_parameters", "_reset_parameters"):
        if hasattr(module, name):
            getattr(module, name)()
            return
