"""Write sharded tensors to safetensors files, with few of them whole at any time."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.checkpoint import all_ranks, safetensors_format
from hyper_dtensor.checkpoint.conversions import Export
from hyper_dtensor.checkpoint.safetensors_format import INDEX, SINGLE
from hyper_dtensor.errors import ShardingError, some_of
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import moves

Files = Mapping[str, Mapping[str, Tensor]]  # only the tensors' shapes and dtypes are read


def nbytes(x: Tensor) -> int:
    return x.numel() * x.dtype.itemsize


def check_has_values(tensors: Mapping[str, Tensor]) -> None:
    if on_meta := [name for name, x in tensors.items() if x.is_meta]:
        raise ShardingError(f"{some_of(on_meta)} is on meta, and has no values")


def whole_on_first(call: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The whole values, in the first rank's CPU memory. The other ranks get none."""
    cause = observers.Cause(call, "the file holds whole tensors", is_explicit=True)
    is_first, found = all_ranks.place()[0] == 0, {}
    for name, x in tensors.items():
        whole = moves.gathered(x.detach(), cause)
        if is_first:
            found[name] = whole.to("cpu")
    return found


def write(
    call: str,
    folder: Path,
    files: Files,
    exports: Iterable[Export],
    *,
    variant: str | None = None,
    totals: Mapping[str, Any] | None = None,
) -> None:
    """Every rank gathers each of `exports` in turn, and the first converts and writes it.

    The files take their names only once all are complete. `totals` goes into an index.
    """
    is_first, places = all_ranks.place()[0] == 0, dict[str, tuple[Path, int]]()
    with contextlib.ExitStack() as stack:
        with all_ranks.all_ranks_or_none(call):
            for name, tensors in files.items() if is_first else ():
                stack.callback(all_ranks.remove, [_unfinished(folder / name)])
                places |= _begin(_unfinished(folder / name), tensors)
        for export in exports:
            wholes = whole_on_first(call, export.tensors)
            with all_ranks.all_ranks_or_none(call):
                if is_first:
                    _write_tensors(export.convert(wholes), places)
            del wholes
        with all_ranks.all_ranks_or_none(call):
            if places:
                raise ShardingError(f"no conversion gave {some_of(list(places))}")
            if is_first:
                _publish(folder, files, variant, totals or {})


def _unfinished(file: Path) -> Path:
    return file.with_name(f"{file.name}.unfinished")


def _begin(file: Path, tensors: Mapping[str, Tensor]) -> dict[str, tuple[Path, int]]:
    """Write the header, and return where each tensor goes. Widest first keeps all aligned."""
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    header, places = safetensors_format.header(ordered), {}
    file.parent.mkdir(parents=True, exist_ok=True)
    at = file.write_bytes(header)
    for name, x in ordered.items():
        places[name], at = (file, at), at + nbytes(x)
    return places


def _write_tensors(tensors: Mapping[str, Tensor], places: dict[str, tuple[Path, int]]) -> None:
    for name, whole in tensors.items():
        file, at = places.pop(name)
        with file.open("r+b") as stream:
            stream.seek(at)
            for piece in whole.reshape(-1).split(1 << 24):
                stream.write(_compat.as_bytes(piece.resolve_conj().contiguous()))


def _publish(folder: Path, files: Files, variant: str | None, totals: Mapping[str, Any]) -> None:
    """The index goes first and comes last, so that it never lists a mix of old and new files."""
    single, index = (folder / with_variant(name, variant) for name in (SINGLE, INDEX))
    for name in files:  # or a power cut could leave neither the old export nor the new one
        with _unfinished(folder / name).open("r+b") as stream:
            os.fsync(stream.fileno())
    index.unlink(missing_ok=True)
    for name in files:
        _unfinished(folder / name).replace(folder / name)
    for old in (single, *folder.glob(f"{single.stem}-?????-of-?????.safetensors")):
        if old.name not in files:
            old.unlink(missing_ok=True)
    if len(files) > 1:
        homes = {name: file for file, tensors in files.items() for name in tensors}
        size = sum(nbytes(x) for tensors in files.values() for x in tensors.values())
        content = {"metadata": {**totals, "total_size": size}, "weight_map": homes}
        index.write_text(json.dumps(content, indent=2))


def with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"
