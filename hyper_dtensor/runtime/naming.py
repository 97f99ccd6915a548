"""What the user's code calls a tensor or a mesh, so that a suggestion can be pasted as it is."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from hyper_dtensor import comm
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.runtime import origin


def name_of(x: Any) -> str | None:
    return find(lambda value: value is x)


def name_of_mesh(mesh: Mesh) -> str | None:
    wanted = comm.device_mesh_of(mesh)
    return find(lambda value: isinstance(value, DeviceMesh) and value == wanted)


def find(matches: Callable[[Any], bool]) -> str | None:
    """An expression for a value that `matches`. Names on the running line come first."""
    frame = origin.user_frame(through_backward=True)
    if frame is None:
        return None
    words = re.findall(r"\w+", linecache.getline(frame.f_code.co_filename, frame.f_lineno))
    variables = {**frame.f_globals, **frame.f_locals}
    names = sorted(filter(str.isidentifier, variables), key=lambda name: name not in words)
    for name in names:
        if matches(variables[name]):
            return name
    for name in names:
        for path, value in _parts(variables[name]):
            if matches(value):
                return name + path
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, nn.Module):
        for name, x in (*value.named_parameters(), *value.named_buffers()):
            yield re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", f".{name}"), x
    elif type(value) in (list, tuple):
        yield from ((f"[{i}]", item) for i, item in enumerate(value[:1024]))
