"""Lets a rank's process end promptly and quietly."""

from __future__ import annotations

import atexit
import ctypes
import functools
import sys
import time
import traceback
from types import TracebackType
from typing import Any

import torch.distributed as dist

from hyper_dtensor.comm.source import is_users

_abandoned: list[Any] = []


def abandon(group: Any, work: Any) -> None:
    """Never free a group whose collective may not end: gloo's destructor would wait for it."""
    _abandoned.append(work)
    for held in (group, work):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


@functools.cache
def drain_at_exit() -> None:
    """Gloo's threads take the GIL to let go of a finished collective's tensors, and abort the
    process if the interpreter is already shutting down."""
    atexit.register(time.sleep, 0.05)


@functools.cache
def own_the_exit() -> None:
    """For a process group that we started: end it at exit, and keep Ctrl-C to a line per rank."""
    atexit.register(_end_group)
    sys.excepthook = functools.partial(_report, sys.excepthook)


def _end_group() -> None:
    failed = hasattr(sys, "last_value")  # then NCCL's shutdown might wait for ranks that are gone
    if dist.is_initialized() and not _abandoned and not failed:
        dist.destroy_process_group()


def _report(
    otherwise: Any, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if kind is not KeyboardInterrupt or not dist.is_initialized() or dist.get_world_size() == 1:
        otherwise(kind, error, trace)
        return
    places = [
        f" at {f.filename}:{f.lineno}" for f in traceback.extract_tb(trace) if is_users(f.filename)
    ]
    sys.stderr.write(f"Rank {dist.get_rank()} was interrupted{''.join(places[-1:])}\n")
