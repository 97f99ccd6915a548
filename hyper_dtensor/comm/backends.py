"""What each backend's collectives accept. `Group` adapts every request to these limits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

_EVERYWHERE = frozenset(
    {torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
)
_USUAL = _EVERYWHERE | {torch.uint8, torch.float64}


@dataclass(frozen=True)
class Backend:
    """No backend is trusted with AVG, with bool, or with NaN in MIN and MAX."""

    name: str
    moves: frozenset[torch.dtype]  # any other dtype travels as bytes
    reduces: frozenset[torch.dtype]  # any other dtype is widened, or gathered and reduced locally
    prefers_all_to_all: bool = False  # to its reduce_scatter, and to a padded all_gather
    one_round_bytes: int = 0  # up to this total, sending all terms to all beats its all_reduce
    blocks: bool = False  # waiting blocks the host, where others only order two device streams
    tiled_storage: bool = False  # it sends a storage as it lies, which may not be row-major


# Gloo's reduce_scatter is an all_reduce inside, so all_to_all moves half the bytes. Its all_reduce
# goes twice around a ring, however small the tensor.
GLOO = Backend("gloo", _USUAL, _USUAL, prefers_all_to_all=True, one_round_bytes=2**16, blocks=True)
NCCL = Backend("nccl", _USUAL, _USUAL)
HCCL = Backend("hccl", _EVERYWHERE | {torch.uint8}, _EVERYWHERE, tiled_storage=True)
FAKE = Backend("fake", _USUAL, _USUAL)  # moves nothing: for timing and tracing on one process

_KNOWN = {backend.name: backend for backend in (GLOO, NCCL, HCCL, FAKE)}
NATIVE_BACKENDS = {"cpu": GLOO, "cuda": NCCL, "npu": HCCL}


def backend_named(name: str) -> Backend:
    """An unknown backend is asked only for what all the known ones accept."""
    return _KNOWN.get(name) or replace(HCCL, name=name, tiled_storage=False)


def untiled(tensor: torch.Tensor) -> torch.Tensor:
    """An Ascend tensor in plain row-major storage: itself, if it is already."""
    if tensor.device.type != "npu" or not hasattr(torch.ops.npu, "get_npu_format"):
        return tensor
    row_major = 2  # the format that Ascend calls ND
    if torch.ops.npu.get_npu_format(tensor) == row_major:
        return tensor
    return torch.ops.npu.npu_format_cast(tensor, row_major)
