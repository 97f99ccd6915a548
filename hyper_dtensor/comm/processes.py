"""Ranks that are processes, connected by torch.distributed."""

from __future__ import annotations

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from hyper_dtensor._compat import groups
from hyper_dtensor.comm.backends import backend_named
from hyper_dtensor.comm.failure import MissingRankError, missing_ranks
from hyper_dtensor.comm.source import user_line
from hyper_dtensor.comm.world import Collective, Link, World
from hyper_dtensor.errors import ShardingError

DEFAULT_TIMEOUT = timedelta(minutes=5)
SCRATCH: dict[Any, Any] = {}
_REDUCE_OPS = {op: getattr(dist.ReduceOp, op.upper()) for op in ("sum", "max", "min", "product")}


def _options(kind: Any, **values: Any) -> Any:
    options = kind()
    for name, value in {"asyncOp": True, **values}.items():
        setattr(options, name, value)
    return options


_ALL_REDUCE = {op: _options(dist.AllreduceOptions, reduceOp=r) for op, r in _REDUCE_OPS.items()}
_SCATTER = {op: _options(dist.ReduceScatterOptions, reduceOp=r) for op, r in _REDUCE_OPS.items()}
_ALL_GATHER = _options(groups.AllgatherOptions)
_ALL_TO_ALL = _options(dist.AllToAllOptions)


class ProcessLink(Link):
    """Calls the process group directly: torch.distributed's wrappers only repeat our checks."""

    def __init__(self, world: ProcessWorld, group: Any, device: str) -> None:
        self.world, self.group = world, group
        self.ranks = tuple(dist.get_process_group_ranks(group))
        backends = groups.backends_by_device(group)
        if device not in backends and not world.fake:
            raise ShardingError(
                f"device_mesh: its process group ({dist.get_backend_config(group)}) "
                f"has no backend for {device} tensors"
            )
        self.backend = backend_named("fake" if world.fake else backends[device])

    def start(self, collective: Collective, where: str) -> Any:
        kind, _, output, source, argument = collective
        group = self.group
        if kind == "all_reduce":
            return group.allreduce([output], _ALL_REDUCE[argument])
        if kind == "all_gather":
            return getattr(group, groups.ALL_GATHER)(output, source, _ALL_GATHER)
        if kind == "all_to_all":
            send, receive = argument
            return getattr(group, groups.ALL_TO_ALL)(output, source, receive, send, _ALL_TO_ALL)
        if kind == "reduce_scatter":
            return getattr(group, groups.REDUCE_SCATTER)(output, source, _SCATTER[argument])
        return group.broadcast([output], _options(dist.BroadcastOptions, rootRank=argument))

    def finish(self, handle: Any) -> None:
        handle.wait()


class ProcessWorld(World):
    """Lasts as long as torch's default process group."""

    def __init__(self, group: Any) -> None:
        super().__init__(group.rank(), group.size(), SCRATCH)
        self.group = group
        backends = groups.backends_by_device(group)
        self.fake = "fake" in backends.values()
        self.store = dist.PrefixStore("hyper_dtensor", groups.default_store())
        self.timeout = groups.group_timeout(group, next(iter(backends))) or DEFAULT_TIMEOUT
        self._made: dict[tuple[tuple[int, ...], str], Any] = {}
        self._meetings: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._lock = threading.Lock()

    def new_mesh(self, device: str, shape: tuple[int, ...], **options: Any) -> DeviceMesh:
        return init_device_mesh(device, shape, **options)

    def link(self, mesh: DeviceMesh, axes: Sequence[int], ranks: Sequence[int], where: str) -> Link:
        group = mesh.get_group(axes[0])
        if group.size() != len(ranks):
            group = self._spanning(tuple(sorted(ranks)), dist.get_backend(group), where)
        return ProcessLink(self, group, mesh.device_type)

    def _spanning(self, ranks: tuple[int, ...], backend: str, where: str) -> Any:
        if len(ranks) == self.size and backend == dist.get_backend():
            return self.group
        with self._lock:
            if (ranks, backend) not in self._made:
                # Connecting blocks, and would not say for whom.
                what = f"the first collective over {where}"
                self.exchange(ranks, what, b"", None, topic="connect")
                self._made[ranks, backend] = groups.new_local_group(ranks, backend, self.timeout)
        return self._made[ranks, backend]

    def exchange(
        self, ranks: tuple[int, ...], what: str, data: bytes, timeout: float | None, topic: str = ""
    ) -> list[bytes]:
        if self.fake:
            return [data] * len(ranks)
        store, seconds = self.store, self.timeout.total_seconds() if timeout is None else timeout
        series = groups.digest((topic, sorted(ranks)))
        prefix = f"{series}/{next(self._meetings[series])}"
        keys, done = [f"{prefix}/{rank}" for rank in ranks], f"{prefix}/done"
        store.set(f"{prefix}/{self.rank}", data)  # type: ignore[arg-type]
        if not _until(lambda: store.check(keys), seconds):
            missing = [r for r, key in zip(ranks, keys, strict=True) if not store.check([key])]
            states = dict.fromkeys(missing, "not here")
            raise MissingRankError(missing_ranks(what, user_line(), states, missing))
        found = store.multi_get(keys)
        store.add(done, 1)
        # The lowest rank leaves last, because it may be the one that serves the store.
        if self.rank == min(ranks) and _until(lambda: store.add(done, 0) == len(ranks), seconds):
            for key in (*keys, done):
                store.delete_key(key)
        return found


def _until(ready: Callable[[], bool], seconds: float) -> bool:
    """Polls, because a store's own wait ignores Ctrl-C and logs noise when it expires."""
    start = time.monotonic()
    while not ready():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(0.05, 5e-5 + waited / 8))
    return True


_world: ProcessWorld | None = None


def process_world() -> ProcessWorld:
    global _world
    group = dist.group.WORLD
    if group is None:
        _world = None
        raise ShardingError("device_mesh: there is no process group. Make a mesh with init_mesh().")
    if _world is None or _world.group is not group:
        _world = ProcessWorld(group)
    return _world
