"""Whole training steps and generation on real ranks: their time, traffic and peak memory."""

from __future__ import annotations

import functools
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import hyper_dtensor as hd
import meters
from cases import Case, Work, contenders
from llama import Llama
from sizes import TINY, Size


def resized(case: Case, size: Size) -> Case:
    new_tokens = min(case.new_tokens, 2) if size.config == TINY.config else case.new_tokens
    return case._replace(size=size, rounds=size.rounds or case.rounds, new_tokens=new_tokens)


def _meshes(cases: list[Case], device: str) -> Iterator[tuple[Case, DeviceMesh]]:
    mesh_of = functools.cache(hd.init_mesh)
    for case in cases:
        mesh = mesh_of(device=device, **case.axes)
        if mesh.get_rank() == 0:
            print(f"  {case.name}: {case.size}", file=sys.stderr, flush=True)
        yield case, mesh


def build(case: Case, name: str, mesh: DeviceMesh) -> Work:
    size = case.size
    torch.manual_seed(0)
    with torch.device(mesh.device_type):  # the host would take seconds to draw a large model
        model = Llama(size.config)
        tokens = torch.randint(size.config.vocabulary, (size.batch, size.length + 1))
    work = contenders(case)[name](case, model, tokens, mesh)

    def finished() -> Tensor:
        result = work()
        meters.synchronize(mesh.device_type)
        return result

    return finished


def _by_rank(value: float) -> list[float]:
    values = torch.zeros(dist.get_world_size(), dtype=torch.float64)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values.tolist()


def slowest(seconds: list[float]) -> list[float]:
    """The longest that any rank took, in each round."""
    return [max(_by_rank(each)) for each in seconds]


def _check_agreement(case: Case, works: dict[str, Work]) -> None:
    """A time means nothing unless all contenders have computed the same."""
    results = {}
    for name, work in works.items():
        result = work()
        whole = result.full_tensor() if hasattr(result, "full_tensor") else result
        values = _by_rank(whole.sum().item())
        results[name] = values[0] if name == "plain" else statistics.mean(values)
    tolerance = 1e-2 if case.size.autocast else 1e-3  # bfloat16 has 8 bits
    if not all(math.isclose(v, results["plain"], rel_tol=tolerance) for v in results.values()):
        raise AssertionError(f"{case.name}: the contenders' results differ: {results}")


def _tables() -> dict[str, meters.Table]:
    return defaultdict(lambda: defaultdict(dict))


def times(cases: list[Case], device: str) -> dict[str, meters.Table]:
    """Median milliseconds until the slowest rank is done, and the number of collectives."""
    tables = _tables()
    for case, mesh in _meshes(cases, device):
        for kind, row in _timed(case, mesh).items():
            tables[kind][case.name] = row
        meters.release_garbage(device)  # the next case needs the memory
    return tables


def _timed(case: Case, mesh: DeviceMesh) -> dict[str, Any]:
    works = {name: build(case, name, mesh) for name in contenders(case)}
    rivals = dict(works)
    if case.new_lengths:
        rivals["seen"] = build(case._replace(new_lengths=False), "ours", mesh)
    turns = meters.in_turns(rivals, case.rounds, settle=lambda: _by_rank(0))
    longest = {name: slowest(seconds) for name, seconds in turns.items()}
    _check_agreement(case, works)
    return {
        "time": {name: statistics.median(longest[name]) * 1e3 for name in works},
        "time spreads": meters.spreads(longest),
        "collectives": {n: meters.count_collectives(w) for n, w in works.items() if n != "plain"},
    }


def overlaps(device: str, tiny: bool) -> dict[str, meters.Table]:
    """Median milliseconds for a gather that is awaited at once, or at its first use."""
    mesh, size = hd.init_mesh(device=device, dp=-1), 8 if tiny else 1024
    torch.manual_seed(0)
    x = hd.randn(size, size, device_mesh=mesh, placements=("dp", None))
    other = torch.randn(size // 2, size // 2, device=x.device)

    def work(async_op: bool, products: int) -> None:
        gathered = x.redistribute(mesh, (None, None), async_op=async_op)
        for _ in range(products):
            other @ other
        gathered.sum()
        meters.synchronize(device)

    tables = _tables()
    for row, products in (("used at once", 0), ("used after two products", 2)):
        works = {n: functools.partial(work, n == "ours", products) for n in ("waits", "ours")}
        for name, seconds in meters.in_turns(works, 1 if tiny else 40, lambda: _by_rank(0)).items():
            tables["overlap"][row][name] = statistics.median(slowest(seconds)) * 1e3
    return tables


def _footprint(case: Case, name: str, mesh: DeviceMesh) -> dict[str, float]:
    device, tiny = mesh.device_type, resized(case, TINY._replace(autocast=case.size.autocast))
    build(tiny, name, mesh)()  # imports, connections and workspaces are not the model's memory
    before = meters.memory_in_use(device)
    work = build(case, name, mesh)
    for _ in range(1 if "tp" in case.axes else 2):  # DDP settles its buckets in its second step
        work()
    sent = meters.bytes_sent() if device == "cpu" else 0  # other backends bypass the kernel
    found = {"memory": max(_by_rank(meters.peak_memory(work, device) - before))}
    if device == "cpu" and name != "plain":
        found["traffic"] = sum(_by_rank(meters.bytes_sent() - sent))
    return found


def footprints(cases: list[Case], device: str) -> dict[str, meters.Table]:
    """Megabytes at the fullest rank's peak, and megabytes sent by all ranks."""
    tables = _tables()
    for case, mesh in _meshes([case for case in cases if not case.compiled], device):
        for name in contenders(case):
            for kind, nbytes in _footprint(case, name, mesh).items():
                tables[kind][case.name][name] = nbytes / 1e6
    return tables
