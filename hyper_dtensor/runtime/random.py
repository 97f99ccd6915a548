"""Random ops with one device's values: draw the whole tensor as torch does, and keep the shard."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import Op
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.rules.schema import Schema
from hyper_dtensor.runtime import counter, graph_ops, holder
from hyper_dtensor.runtime.execute import Runner
from hyper_dtensor.runtime.holder import Held

aten = torch.ops.aten
PIECE = 1 << 22  # elements drawn at a time, where the generator's stream allows it
_ALIGNMENT = 64  # torch's CPU kernels transform numbers in blocks
_LIKE = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


def handler(schema: Schema) -> Callable[[Schema, dict[str, Any]], Any] | None:
    if schema.outs or schema.tensors not in (("self",), ("input",)):
        return None
    if schema.packet in counter.FILLS:
        return _fill
    if schema.packet in _LIKE:
        return _like
    if schema.name == "bernoulli.p":
        return lambda _, named: torch.empty_like(named["self"]).bernoulli_(
            named["p"], generator=named["generator"]
        )
    return _dropout if schema.packet in ("native_dropout", "npu::_npu_dropout") else None


def _like(schema: Schema, named: dict[str, Any]) -> Tensor:
    options = ("dtype", "layout", "device", "pin_memory", "memory_format")
    x = aten.empty_like(named["self"], **{name: named[name] for name in options})
    bounds = (named.get("low", 0), named["high"]) if "high" in named else ()
    result: Tensor = getattr(x, _LIKE[schema.packet])(*bounds, generator=named.get("generator"))
    return result


def _fill(schema: Schema, named: dict[str, Any]) -> Tensor:
    x: Held = named["self"]
    (_, *args), kwargs = schema.unbind(named)
    if x.is_meta:
        return x
    with _agreed(x._spec.mesh, kwargs["generator"], x.device):
        if counter.is_enabled():
            trial = torch.empty(1, dtype=x.dtype, device="cpu")
            schema.op(trial, *args, generator=torch.Generator())  # checks the arguments
            x.copy_(counter.draw(schema.packet, x, args, kwargs["generator"]))
        elif _can_stream(x) and _streams(schema.op, x.dtype, *args):
            d = next(d for d in x._spec.order if x.shape[d] > 1)
            for start, stop in _pieces(x.shape[d], x.numel() // x.shape[d]):
                part = x.narrow(d, start, stop - start)
                part.copy_(schema.op(_whole_like(part), *args, **kwargs))
        else:
            x.copy_(schema.op(_whole_like(x), *args, **kwargs))
    return x


def _whole_like(x: Tensor) -> Tensor:
    """Kernels fill memory in an order that depends on the strides."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def _can_stream(x: Held) -> bool:
    if _compat.is_tracing() or x.numel() <= PIECE:
        return False
    outermost = next(d for d in x._spec.order if x.shape[d] > 1)
    return x.device.type == "cpu" and x.is_contiguous() and len(x._spec.dims[outermost]) == 1


def _pieces(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Runs of rows that start on a block boundary. The last one takes the remainder too."""
    step = max(PIECE // width // _ALIGNMENT, 1) * _ALIGNMENT
    return itertools.pairwise([*range(0, max(rows - step, 0) + 1, step), rows])


@functools.lru_cache(256)
def _streams(op: Op, dtype: torch.dtype, *args: Any) -> bool:
    """Whether drawing in pieces gives the values of one draw. That depends on torch's build."""

    def draw(*sizes: int) -> tuple[Tensor, Tensor]:
        source = torch.Generator().manual_seed(0)
        parts = [
            op(torch.empty(n, dtype=dtype, device="cpu"), *args, generator=source) for n in sizes
        ]
        return torch.cat(parts), source.get_state()

    return all(map(torch.equal, draw(64 * 1024 + 1003), draw(64 * 1024, 64, 939)))


def _dropout(schema: Schema, named: dict[str, Any]) -> Any:
    (x, p, *train), _ = schema.unbind(named)
    keep = torch.empty_like(x, dtype=torch.bool)
    if train == [False] or x.is_meta:
        return x.clone(), keep.fill_(True)
    if counter.is_enabled():
        mask = keep.bernoulli_(1 - p)
    else:
        with _agreed(x._spec.mesh, None, x.device):
            kept, mask = schema.op(_whole_like(x).fill_(1), p, *train)
        if mask.dtype == torch.bool:
            mask = keep.copy_(mask)
        else:  # Ascend's bit mask stays whole, since only its own kernels can read it
            keep.copy_(kept != 0)
    return x * keep * (1 / (1 - p) if p < 1 else 0.0), mask


def run_replicated(runner: Runner, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    named = runner.schema.bind(args, kwargs)
    device = holder.local_of(next(runner.schema.walk(named, Held))[2]).device
    with _agreed(runner.plan.call.mesh, named.get("generator"), device):
        return runner(args, kwargs)


@contextlib.contextmanager
def _agreed(mesh: Mesh, generator: torch.Generator | None, device: torch.device) -> Iterator[None]:
    """Draw from the first rank's generator state, if the ranks' states differ.

    States are compared through the store. On an accelerator that would stall the host, so there it
    is skipped while the generator has moved only by sharded draws.
    """
    if len(mesh.ranks) > 1:
        graph_ops.check_generators(mesh)  # only while a graph is being traced
    if len(mesh.ranks) == 1 or not _has_readable_state(device):
        yield
        return
    source = generator or _compat.default_generator(device)
    known = comm.this_rank().setdefault("generator states", {})
    own = source.get_state()
    digest = _digest(own)
    is_known = device.type != "cpu" and known.get(mesh) == digest
    if is_known or len(set(comm.meet(mesh, "a random op", digest))) == 1:
        yield
        known[mesh] = _digest(source.get_state()) if device.type != "cpu" else None
        return
    warnings.warn(
        "the ranks' random generators differ, so sharded tensors draw from the first rank's; "
        "call torch.manual_seed with one seed on every rank to get one device's values",
        stacklevel=1,
    )
    is_first = not any(mesh.coordinate)
    state = comm.meet(mesh, "a random op", own.tolist() if is_first else None)[0]
    source.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    known[mesh] = None
    try:
        yield
    finally:
        if not is_first:
            source.set_state(own)


def _has_readable_state(device: torch.device) -> bool:
    if device.type == "meta" or _compat.is_tracing():
        return False
    if device.type == "cuda":
        return not torch.cuda.is_current_stream_capturing()
    return device.type == "cpu" or hasattr(torch.get_device_module(device), "default_generators")


def _digest(state: Tensor) -> int:
    return zlib.crc32(_compat.as_bytes(state))
