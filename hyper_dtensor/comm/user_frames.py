"""Finds the line of the user's program that is running."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

import torch

from hyper_dtensor._compat import observing

_LIBRARIES = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,
    contextlib.__file__,
    threading.__file__,
    "<hyper_dtensor",  # generated code
)
_OPS = inspect.getfile(type(torch.ops))  # whose `__call__` methods only pass a call on


def is_users(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


def torch_caller() -> FrameType:
    """For a torch function mode: the frame that called the function, past other modes."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_code.co_name == "__torch_function__" or frame.f_code.co_filename == _OPS:
        frame = frame.f_back
    return frame


def is_our_call() -> bool:
    return torch_caller().f_code.co_filename.startswith(_LIBRARIES[0])


def user_level() -> int:
    """The `stacklevel` at which the caller's warning points to the user's line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    return level


def user_line(frame: FrameType | None = None) -> str:
    """`file:line` of the innermost frame outside this package and torch."""
    frame = frame or sys._getframe(1)
    frame = _innermost_of_user(frame) or backward_caller() or frame
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def backward_caller() -> FrameType | None:
    """The user's frame that waits for backward, which a device runs on a thread of its own."""
    for top in sys._current_frames().values():
        callers = (frame for frame, _ in traceback.walk_stack(top))
        if found := _innermost_of_user(next(filter(observing.starts_backward, callers), None)):
            return found
    return None


def _innermost_of_user(frame: FrameType | None) -> FrameType | None:
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame
