"""The state that a random op starts from: one for all ranks, and the same when it is recomputed."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch

from hyper_dtensor import _compat, comm
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.runtime.buffers import checksum
from hyper_dtensor.runtime.moving import graph_ops
from hyper_dtensor.runtime.randomness import counter

_MAX_DRAWS = 1 << 14  # between a forward pass and its recomputation


@contextlib.contextmanager
def drawing(mesh: Mesh, generator: torch.Generator | None, device: torch.device) -> Iterator[bool]:
    """A context for one draw. It gives True if the draw is to be per shard.

    The ranks compare their states through the store. On an accelerator that would stall the host,
    so there it is skipped while the generator has moved only by sharded draws.
    """
    if len(mesh.ranks) > 1:
        graph_ops.check_generators(mesh)  # only while a graph is being traced
    if not _has_readable_state(device):
        yield counter.is_enabled()
        return
    source = generator or _compat.default_generator(device)
    known = comm.this_rank().setdefault("generator states", {})
    digest = checksum(source.get_state())
    if known.pop(mesh, None) == digest or len(set(comm.meet(mesh, "a random op", digest))) == 1:
        yield _is_per_shard(digest)
        if device.type != "cpu":
            known[mesh] = checksum(source.get_state())
    else:
        with _following_the_first(mesh, source):
            yield _is_per_shard(checksum(source.get_state()))


@contextlib.contextmanager
def _following_the_first(mesh: Mesh, source: torch.Generator) -> Iterator[None]:
    warnings.warn(
        "the ranks' random generators differ, so sharded tensors draw from the first rank's; "
        "call torch.manual_seed with one seed on every rank to get one device's values",
        stacklevel=1,
    )
    own, is_first = source.get_state(), not any(mesh.coordinate)
    state = comm.meet(mesh, "a random op", own.tolist() if is_first else None)[0]
    source.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    try:
        yield
    finally:
        if not is_first:
            source.set_state(own)


def _is_per_shard(digest: int) -> bool:
    """Checkpointing restores the generator but not our mode, so the state stands for both."""
    modes: dict[int, bool] = comm.this_rank().setdefault("random modes", {})
    if _compat.backward_id() == -1 or digest not in modes:
        modes.pop(digest, None)
        modes[digest] = counter.is_enabled()
        if len(modes) > _MAX_DRAWS:
            del modes[next(iter(modes))]
    return modes[digest]


def _has_readable_state(device: torch.device) -> bool:
    if device.type == "meta" or _compat.is_tracing():
        return False
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type == "cpu" or hasattr(torch.get_device_module(device), "default_generators")
