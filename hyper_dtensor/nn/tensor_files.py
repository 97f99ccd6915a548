"""The safetensors format: a length, a JSON header, and each tensor's bytes in row-major order.

It is read and written here because the `safetensors` package holds a whole file's tensors to write.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor.errors import ShardingError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_MAX_HEADER = 100_000_000  # the format's own limit


class Stored(NamedTuple):
    """A tensor in a file."""

    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    def mapped(self) -> Tensor:
        """Its bytes, with a last dim for each element's. Only those that are used get read."""
        stop = self.start + math.prod(self.shape) * self.dtype.itemsize
        data = torch.from_file(str(self.file), False, stop, dtype=torch.uint8, device="cpu")
        return data[self.start :].view(*self.shape, self.dtype.itemsize)

    def values(self, data: Tensor) -> Tensor:
        """The elements of a part of `mapped()`. The copy aligns them."""
        return data.clone(memory_format=torch.contiguous_format).view(self.dtype).squeeze(-1)


def contents(path: Path) -> dict[str, Stored]:
    """The tensors of one file, of the files that an index lists, or of either in a folder."""
    if path.is_dir():
        found = [path / name for name in (SINGLE, INDEX) if (path / name).exists()]
        if not found:
            raise FileNotFoundError(f"{path} has neither {SINGLE} nor {INDEX}")
        path = found[0]
    if path.suffix != ".json":
        return _file_contents(path)
    try:
        homes = dict(json.loads(path.read_bytes())["weight_map"])
        files = {name: path.parent / name for name in homes.values()}
    except (ValueError, LookupError, TypeError) as error:
        raise ShardingError(f'{path} is no JSON index with a "weight_map": {error}') from None
    listed = {name: _file_contents(file) for name, file in files.items()}
    for name, home in homes.items():
        if name not in listed[home]:
            raise ShardingError(f'{files[home]} has no "{name}", though {path.name} says so')
    return {name: listed[home][name] for name, home in homes.items()}


def _file_contents(file: Path) -> dict[str, Stored]:
    size = file.stat().st_size
    with file.open("rb") as stream:
        start = stream.read(8)
        length = int.from_bytes(start, "little")
        if start == b"version ":
            raise ShardingError(f"{file} is a Git LFS pointer: fetch it with `git lfs pull`")
        if length > _MAX_HEADER:
            raise ShardingError(f"{file} is not a safetensors file")
        header = stream.read(length)
    try:
        entries = {**json.loads(header), "__metadata__": None}
        found = {name: _stored(file, name, e, 8 + length) for name, e in entries.items() if e}
    except (ValueError, LookupError, TypeError) as error:
        raise ShardingError(f"{file} has a truncated or damaged header: {error}") from None
    needed = max(
        (x.start + math.prod(x.shape) * x.dtype.itemsize for x in found.values()), default=0
    )
    if size < needed:
        raise ShardingError(f"{file} is truncated: it has {size} of {needed} bytes")
    return found


def _stored(file: Path, name: str, entry: Any, origin: int) -> Stored:
    if entry["dtype"] not in DTYPES:
        raise ValueError(f'"{name}" has the unknown dtype {entry["dtype"]}')
    dtype, shape, (start, stop) = DTYPES[entry["dtype"]], entry["shape"], entry["data_offsets"]
    is_sound = all(type(n) is int and n >= 0 for n in (start, *shape))
    if not is_sound or stop - start != math.prod(shape) * dtype.itemsize:
        raise ValueError(f'the bytes of "{name}" don\'t match its shape')
    return Stored(file, dtype, tuple(shape), origin + start)


def header(tensors: Mapping[str, Tensor]) -> bytes:
    """The start of a file in which the bytes of `tensors` follow, in this order."""
    words = {dtype: word for word, dtype in DTYPES.items()}
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    stop = 0
    for name, x in tensors.items():
        if x.dtype not in words:
            raise ShardingError(f'"{name}" is {x.dtype}, which safetensors can\'t hold')
        start, stop = stop, stop + x.numel() * x.dtype.itemsize
        entries[name] = {"dtype": words[x.dtype], "shape": x.shape, "data_offsets": [start, stop]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
