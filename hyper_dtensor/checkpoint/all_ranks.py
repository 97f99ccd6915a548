"""Work on files that every rank of the job takes part in, and that fails on all of them or none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hyper_dtensor import comm
from hyper_dtensor.comm import comparison
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh


def _widest() -> Mesh | None:
    return max(comm.known_meshes(), key=lambda mesh: len(mesh.ranks), default=None)


def place() -> tuple[int, int]:
    """This rank's number, and how many there are. A process without a mesh is alone."""
    mesh = _widest()
    return (mesh.ranks.index(mesh.rank_at(mesh.coordinate)), len(mesh.ranks)) if mesh else (0, 1)


def gather_objects(tag: str, payload: Any) -> list[Any]:
    mesh = _widest()
    return comm.gather_objects(mesh, tag, payload) if mesh else [payload]


def check_same_source(call: str, path: Any, identity: Any, content: Any = None) -> None:
    """Shards from different files would make one tensor of several. Copies may lie anywhere.

    Only ranks that agree on `content` are compared.
    """
    first: dict[Any, Any] = {}
    for rank, (kind, found, where) in enumerate(
        gather_objects(call, (content, identity, str(path)))
    ):
        other, expected, there = first.setdefault(kind, (rank, found, where))
        if found != expected:
            raise ShardingError(
                f"{call}: the ranks must load the same files, but rank {other} finds other values "
                f"in {there} than rank {rank} does in {where}"
            )


@contextlib.contextmanager
def all_ranks_or_none(call: str) -> Iterator[None]:
    """If the block raises on any rank, raise the first one's message on every rank."""
    comparison.settle()  # nothing is saved that diverged ranks have made
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    text = str(error) if isinstance(error, (ShardingError, OSError)) else repr(error)
    reports = gather_objects(call, error and (isinstance(error, FileNotFoundError), text))
    for is_absent, text in filter(None, reports):
        raise (FileNotFoundError if is_absent else ShardingError)(f"{call}: {text}") from error


def remove(files: Iterable[Path]) -> None:
    """Tidy up, which is no reason to fail: the next save tries again."""
    for file in files:
        with contextlib.suppress(OSError):
            file.unlink()
