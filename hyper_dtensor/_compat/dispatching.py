"""Private torch APIs that switch dispatch keys back on. Tried on torch 2.13."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hyper_dtensor._compat import Op

_C: Any = torch._C
_AUTOCAST = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "npu": "AutocastPrivateUse1"}


def has_autocast_kernel(op: Op, device: str) -> bool:
    key = _AUTOCAST.get(device)
    return bool(key and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


@contextlib.contextmanager
def python_dispatch() -> Iterator[None]:
    """Reach `__torch_dispatch__` also from `torch.tensor([...])`, which switches it off."""
    keys, allow = _C.DispatchKey, _C._SetExcludeDispatchKeyGuard
    with allow(keys.Python, False), allow(keys.PythonTLSSnapshot, False):
        yield


def callers_state() -> contextlib.AbstractContextManager[Any]:
    """Undo what `__torch_dispatch__` switches off, autocast and view tracking among it."""
    return torch.overrides.enable_reentrant_dispatch()
