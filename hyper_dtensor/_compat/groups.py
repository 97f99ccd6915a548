"""Private process-group APIs. Tried on torch 2.13."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

all_gather_flat: Callable[..., Any] = (
    getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
)
reduce_scatter_flat: Callable[..., Any] = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def root_mesh(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def group_timeout(group: Any, device: str) -> Any:
    """The group's timeout, or None if its backend doesn't tell."""
    try:
        return group._get_backend(torch.device(device)).options._timeout
    except (AttributeError, RuntimeError):
        return None


def set_group_timeout(group: Any, timeout: Any) -> None:
    if hasattr(group, "set_timeout"):
        group.set_timeout(timeout)
    else:
        dist.distributed_c10d._set_pg_timeout(timeout, group)
