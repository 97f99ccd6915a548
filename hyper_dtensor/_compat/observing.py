"""The private torch APIs with which the debugging tools follow a program. Tried on torch 2.13."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

_C: Any = torch._C
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_BACKWARD = torch.autograd.graph._engine_run_backward.__code__

# Each thread numbers the autograd nodes that it makes.
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
no_function_modes: Callable[[], Any] = _C.DisableTorchFunction


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def gradient_shapes(node: Any) -> list[tuple[int, ...]]:
    """The shapes of the gradients that an autograd node receives."""
    return [tuple(each.shape) for each in node._input_metadata]


def called_module(frame: FrameType) -> torch.nn.Module | None:
    """The module that `frame` calls, if it is the frame of `module(...)`."""
    return frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None


def starts_backward(frame: FrameType) -> bool:
    return frame.f_code is _BACKWARD
