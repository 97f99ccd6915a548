"""A checkpoint's folder: torch's format, with checksums and an atomic switch to a new checkpoint.

Each rank writes one data file, and `.metadata` is a pickle that says where each piece is. torch
stops reading at the end of that pickle, so our additions follow it: a second pickle, the version
of the format, a CRC-32 of all of that, and `_MARK`. Version 1, like torch's own, has none of them.

This loads DTensor and dynamo, so it is imported only when a checkpoint is saved or loaded.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    DefaultSavePlanner,
    FileSystemReader,
    LoadPlan,
    SavePlan,
)
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.utils import find_tensor_shard

from hyper_dtensor._compat import checkpoints
from hyper_dtensor.checkpoint.all_ranks import remove
from hyper_dtensor.checkpoint.coordinator import Coordinator
from hyper_dtensor.errors import ShardingError, some_of
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.protocols import blocks

VERSION = 2
METADATA = ".metadata"
_MARK = b"hyper_dtensor"
_BLOCK_BYTES = 1 << 24


class Writer:
    """One rank's part in a save. It writes beside the older checkpoint, until one rename."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.tag = uuid.uuid4().hex[:8]  # the first rank's names all files of this save
        self.metadata: Any = None
        self.is_published = False

    def prepare(
        self, values: dict[str, Any], places: dict[str, Any], notes: dict[Any, Any]
    ) -> None:
        """`values` has tensors and pickles by name, and `places` the keys that lead to each."""
        self.folder.mkdir(parents=True, exist_ok=True)
        items = [item for name, x in values.items() for item in checkpoints.write_items(name, x)]
        self.values, self.notes, self.plan = values, notes, SavePlan(items, planner_data=places)

    def write(self, ranks: Coordinator) -> None:
        try:
            self.tag, items = ranks.step(lambda: (self.plan, self.notes), self._assign)
            file = self.folder / f"__{ranks.rank}_{self.tag}_0.distcp"
            ranks.step(lambda: self._write_data(file, items), self._publish, self._remove_own)
        finally:
            self.values.clear()  # an error's traceback would keep the copy of the state

    def _assign(self, reports: list[Any]) -> list[Any]:
        """Choose one writer for each piece that several ranks hold."""
        plans, self.metadata = DefaultSavePlanner().create_global_plan([p for p, _ in reports])
        self.notes = {place: note for _, notes in reports for place, note in notes.items()}
        return [(self.tag, plan.items) for plan in plans]

    def _write_data(self, file: Path, items: list[Any]) -> list[Any]:
        pieces = []
        with _durable(file) as stream:
            for item in items:
                value, start = self.values[item.index.fqn], stream.tell()
                if isinstance(value, Tensor):
                    value = _alone_on_cpu(find_tensor_shard(value, item.index))
                checksum = _write_piece(value, stream)
                where = checkpoints.StorageInfo(file.name, start, stream.tell() - start)
                pieces.append((item.index, where, checksum))
        return pieces

    def _publish(self, reports: list[Any]) -> list[None]:
        pieces = [piece for report in reports for piece in report]
        self.metadata.storage_data = {index: where for index, where, _ in pieces}
        self.metadata.storage_meta = StorageMeta(save_id=self.tag)
        self.metadata.version = "1.0.0"  # of torch's format
        checksums = {(where.relative_path, where.offset): crc for _, where, crc in pieces}
        additions = {"ranks": len(reports), "notes": self.notes, "checksums": checksums}
        data = pickle.dumps(self.metadata) + pickle.dumps(additions) + _word(VERSION)
        with _durable(unfinished := self.folder / f"{METADATA}.tmp") as stream:
            stream.writelines([data, _word(zlib.crc32(data)), _MARK])
        os.replace(unfinished, self.folder / METADATA)
        self.is_published = True
        folder = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(folder)  # the rename must reach the disk before the removals do
        finally:
            os.close(folder)
        remove(file for file in self.folder.glob("__*.distcp") if self.tag not in file.name)
        return [None] * len(reports)

    def _remove_own(self) -> None:
        if not self.is_published:
            remove([*self.folder.glob(f"__*_{self.tag}_*"), self.folder / f"{METADATA}.tmp"])


def _word(number: int) -> bytes:
    return number.to_bytes(4, "little")


@contextlib.contextmanager
def _durable(file: Path) -> Iterator[IO[bytes]]:
    try:
        with file.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
    except BaseException:
        remove([file])
        raise


def _alone_on_cpu(x: Tensor) -> Tensor:
    """`torch.save` would write all of the storage that `x` is a part of."""
    x = x.detach().cpu()
    return x if x.untyped_storage().nbytes() == x.nbytes else x.clone()


class _Summing:
    """A stream that keeps a checksum, and the error that `torch.save` hides behind its own."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.flush = stream, stream.flush
        self.checksum = 0
        self.error: OSError | None = None

    def write(self, data: Any) -> None:
        try:
            if not self.error:
                self.checksum = zlib.crc32(data, self.checksum)
                self.stream.write(data)
        except OSError as error:
            self.error = error


def _write_piece(value: Tensor | bytes, stream: IO[bytes]) -> int:
    summing: Any = _Summing(stream)
    if isinstance(value, Tensor):
        torch.save(value, summing)
    else:
        summing.write(value)
    if summing.error:
        raise summing.error
    return int(summing.checksum)


class Reader:
    """A finished checkpoint. A rank opens only the files with pieces that it needs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        metadata, self.version, additions = _read_metadata(folder)
        self.save_id = getattr(metadata.storage_meta, "save_id", None)  # copies share it
        self.facts: dict[str, Any] = metadata.state_dict_metadata
        self.places: dict[str, Any] = metadata.planner_data or {}
        self.notes: dict[Any, Any] = additions.get("notes", {})
        self.ranks: int | None = additions.get("ranks")
        self._checksums = additions.get("checksums", {})
        self._pieces = metadata.storage_data
        self._reader = FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, False)

    def check_lengths(self, rank: int, count: int) -> None:
        """Each of `count` ranks looks at some of the files."""
        sizes: dict[str, int] = {}
        for piece in self._pieces.values():
            name = piece.relative_path
            sizes[name] = max(sizes.get(name, 0), piece.offset + piece.length)
        for name, size in sorted(sizes.items())[rank::count]:
            if not (file := self.folder / name).is_file():
                raise ShardingError(f"{file} is missing. Every rank must see the whole folder.")
            if (found := file.stat().st_size) < size:
                raise ShardingError(f"{file} is truncated: it has {found} of {size} bytes")

    def unpickled(self, name: str) -> Any:
        items, target = checkpoints.read_items(name, self.facts[name], None), _Target({})
        if self._checksums:
            self._check(items)
        self._read(items, target)
        return target.values[name]

    def verify(self, tensors: Mapping[str, Tensor]) -> None:
        """Go through the pieces that `fill` would read, and keep none of them."""
        by_piece = {
            item.storage_index: item
            for name, x in tensors.items()
            for item in create_read_items_for_chunk_list(name, self.facts[name], _chunks(x))
        }
        if self._checksums:
            self._check(by_piece.values())
        else:
            self._read(by_piece.values(), _Target({}))

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Every rank calls this, since preparing a view to be filled may communicate."""
        items = (i for n, x in tensors.items() for i in checkpoints.read_items(n, self.facts[n], x))
        self._read(items, _Target(tensors))

    def _by_file(self, items: Iterable[Any]) -> dict[Path, list[Any]]:
        found: dict[str, list[Any]] = {}
        for item in sorted(items, key=lambda item: self._pieces[item.storage_index].offset):
            found.setdefault(self._pieces[item.storage_index].relative_path, []).append(item)
        return {self.folder / name: inside for name, inside in found.items()}

    def _check(self, items: Iterable[Any]) -> None:
        for file, inside in self._by_file(items).items():
            with file.open("rb") as stream:
                for index in (item.storage_index for item in inside):
                    piece = self._pieces[index]
                    if _checksum(stream, piece) != self._checksums[file.name, piece.offset]:
                        raise ShardingError(
                            f'can\'t read {file}: "{index.fqn}" has changed since it was saved'
                        )

    def _read(self, items: Iterable[Any], target: Any) -> None:
        for file, inside in self._by_file(items).items():
            try:
                self._reader.read_data(LoadPlan(inside), target).wait()
            except Exception as error:
                names = some_of(list(dict.fromkeys(item.storage_index.fqn for item in inside)))
                raise OSError(f"can't read {file}: {error}, while loading {names}") from error


def _checksum(stream: IO[bytes], piece: Any) -> int:
    checksum = 0
    stream.seek(piece.offset)
    for start in range(0, piece.length, _BLOCK_BYTES):
        checksum = zlib.crc32(stream.read(min(_BLOCK_BYTES, piece.length - start)), checksum)
    return checksum


def _read_metadata(folder: Path) -> tuple[Any, int, dict[str, Any]]:
    file = folder / METADATA
    if not file.is_file():
        raise FileNotFoundError(f"{folder} holds no finished checkpoint: there is no {file}")
    data, version = file.read_bytes(), 1
    if data.endswith(_MARK):
        stop = len(data) - len(_MARK) - 4
        if _word(zlib.crc32(memoryview(data)[:stop])) != data[stop : stop + 4]:
            raise ShardingError(f"{file} has changed since it was saved")
        if (version := int.from_bytes(data[stop - 4 : stop], "little")) > VERSION:
            raise ShardingError(
                f"{folder} has version {version} of the format, and this hyper_dtensor reads "
                f"versions up to {VERSION}. Upgrade it."
            )
    try:
        metadata = pickle.load(stream := io.BytesIO(data))
        if version == 1 and stream.read(1):
            raise ValueError("its end is missing or has changed")
        if not isinstance(metadata.storage_data, dict):
            raise ValueError("it lists no files")
        return metadata, version, pickle.load(stream) if version > 1 else {}
    except Exception as error:
        raise ShardingError(f"{file} is damaged: {error}") from error


def _chunks(x: Tensor) -> list[ChunkStorageMetadata]:
    """A sharded tensor's own list for torch would also prepare it to be filled."""
    if not isinstance(x, ShardedTensorBase):
        return checkpoints.chunks_of(x)
    held = blocks.blocks_of(x._spec).values()
    return [ChunkStorageMetadata(torch.Size(each.start), torch.Size(each.shape)) for each in held]


class _Target:
    """Where torch's reader puts a piece: the three methods that it calls on a planner."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def load_bytes(self, item: Any, stream: io.BytesIO) -> None:
        self.values[item.dest_index.fqn] = torch.load(stream, _on_own_device, weights_only=False)

    def resolve_tensor(self, item: Any) -> Tensor:
        if item.dest_index.fqn not in self.values:  # a trial, which any dtype can be copied to
            return torch.empty(item.lengths, dtype=torch.complex64, device="meta")
        shard = find_tensor_shard(self.values[item.dest_index.fqn], item.dest_index).detach()
        return blocks.Block((), item.dest_offsets, item.lengths).of_shard(shard)

    def commit_tensor(self, *_: Any) -> None:
        """The piece was copied straight to its place."""


def own_device() -> str:
    """This rank's accelerator, or the CPU if it has none."""
    own = torch.accelerator.current_accelerator(check_available=True)
    return f"{own.type}:{torch.accelerator.current_device_index()}" if own else "cpu"


def _on_own_device(storage: Any, location: str) -> Any:
    """A pickle names its saver's device, where torch would put its tensors on every rank."""
    location = location if location in ("cpu", "meta") else own_device()
    return torch.serialization.default_restore_location(storage, location)
