"""Make a mesh, and build native replay then, so that the first op doesn't wait for a compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec

from torch.distributed.device_mesh import DeviceMesh

from hyper_dtensor import comm
from hyper_dtensor.runtime import native

_P = ParamSpec("_P")


def _prepared(init: Callable[_P, DeviceMesh]) -> Callable[_P, DeviceMesh]:
    @functools.wraps(init)
    def prepared(*args: _P.args, **kwargs: _P.kwargs) -> DeviceMesh:
        mesh = init(*args, **kwargs)
        native.prepare()
        return mesh

    return prepared


init_mesh = _prepared(comm.init_mesh)
init_device_mesh = _prepared(comm.init_device_mesh)
