"""Meshes, collectives and meetings: the only code that touches process groups and backends."""

from hyper_dtensor.comm.failure import MissingRankError
from hyper_dtensor.comm.group import Group, Pending
from hyper_dtensor.comm.meshes import (
    device_mesh_of,
    device_of,
    group_of,
    known_meshes,
    meet,
    mesh_of,
    root_of,
    this_rank,
)
from hyper_dtensor.comm.source import user_line
from hyper_dtensor.comm.start import init_device_mesh, init_mesh

__all__ = [
    "Group",
    "MissingRankError",
    "Pending",
    "device_mesh_of",
    "device_of",
    "group_of",
    "init_device_mesh",
    "init_mesh",
    "known_meshes",
    "meet",
    "mesh_of",
    "root_of",
    "this_rank",
    "user_line",
]
