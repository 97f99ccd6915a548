"""How `nn.Module.to` and its kin convert a parameter. Tried on torch 2.13."""

from __future__ import annotations

from typing import Any

from torch.nn.modules import module


def convert_in_place(cls: type) -> None:
    """Assign to `.data`, as for plain tensors. A swap would lose hooks and attributes."""
    names: Any = module
    is_swapped = names.is_traceable_wrapper_subclass
    names.is_traceable_wrapper_subclass = lambda t: not isinstance(t, cls) and is_swapped(t)
