"""Checks that the ranks make the same call of a model, or of backward, with equal plain tensors."""

from __future__ import annotations

import array
import functools
import itertools
import os
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import observing, transforms
from hyper_dtensor.comm import comparison
from hyper_dtensor.comm.rank_errors import by_rank, different_calls
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.planner.route import Step
from hyper_dtensor.rules.schema import Schema
from hyper_dtensor.runtime.collectives import eager
from hyper_dtensor.runtime.core import buffers
from hyper_dtensor.runtime.observe import observers

CAUSE = observers.Cause(
    "rank_check", "the ranks must make this call alike, with equal plain inputs", is_explicit=True
)
_ROW = 1021  # odd, so that a sum of equal words loses none of their bits
_UPDATES = "updates of weights"
_READS = ("_local_scalar_dense", "is_nonzero", "equal")


class Call(NamedTuple):
    what: str
    inputs: str  # the plain tensors' dtypes and shapes
    line: str
    updates: str = ""  # what has written weights since the call before

    def __str__(self) -> str:
        return f"{self.what}{f', on {self.inputs},' if self.inputs else ''} at {self.line}"


def forward(
    mesh: Mesh, what: str, plain: Sequence[Tensor], by_line: bool, may_differ: Callable[[], bool]
) -> None:
    """`by_line` tells calls apart by their source line, where the inputs' values can't."""
    inputs = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in plain)
    updates = take_updates(mesh)
    call = Call(what, inputs, comm.user_line(), updates)
    facts = what, inputs, updates, os.path.basename(call.line) if by_line else ""
    _start(mesh, facts, plain, call, functools.partial(_judge, may_differ))


def note_update(mesh: Mesh, what: str) -> None:
    """A write to weights moves nothing, so only the next call can find a rank that skipped it."""
    comm.this_rank().setdefault((_UPDATES, mesh), set()).add(what)


def take_updates(mesh: Mesh) -> str:
    return " and ".join(sorted(comm.this_rank().pop((_UPDATES, mesh), ())))


def expect_backward(mesh: Mesh) -> None:
    comm.this_rank().setdefault("awaiting backward", set()).add(mesh)


def backward(mesh: Mesh) -> None:
    """Before a backward pass. The first after a model's call finds the ranks that skip it."""
    if mesh in (awaiting := comm.this_rank().get("awaiting backward", ())):
        awaiting.remove(mesh)
        _start(mesh, (), (), Call("backward", "", comm.user_line()), _judge_paths)


def gradients(mesh: Mesh, made: list[str], earlier: list[str], updates: str) -> None:
    """With local batches, the parameters that got gradients: in order, and only in earlier passes.

    Buckets would otherwise add up the gradients of different parameters.
    """
    note = [*made, *earlier], Call("backward", "", comm.user_line(), updates)
    _start(mesh, (made, earlier, updates), (), note, _judge_gradients)
    comparison.settle_on_cpu()


def _judge_gradients(notes: dict[int, tuple[list[str], Call]]) -> ShardingError:
    if error := _judge_updates({rank: call for rank, (_, call) in notes.items()}):
        return error
    names = {rank: made for rank, (made, _) in notes.items()}
    rows = itertools.zip_longest(*names.values(), fillvalue="no more")
    first = next((row for row in rows if len(set(row)) > 1), ["another order"] * len(names))
    return ShardingError(
        "with local_batches=True the ranks must use the same parameters in the same order, but "
        f"backward made different gradients:\n{by_rank(dict(zip(names, first, strict=True)))}\n"
        "Run a part that a rank has no data for on an empty input, and add its sum to the loss."
    )


def handler(schema: Schema) -> Callable[..., object] | None:
    """No number reaches Python before the ranks are known to have made it together."""
    return _settle_first if schema.packet in _READS else None


def _settle_first(*_: object) -> object:
    comparison.settle()
    return NotImplemented


def _start(
    mesh: Mesh, facts: object, plain: Sequence[Tensor], call: object, judge: comparison.Judge
) -> None:
    device = comm.device_of(mesh)
    if device.type != "cpu" and _is_capturing(device):
        return
    if observers.active():
        eager.announce(CAUSE, [("a checksum", _step(mesh))])
    with _compat.no_dispatch_modes(), observing.no_function_modes(), transforms.suspended():
        seed = zlib.crc32(repr((facts, [buffers.checksum(x) for x in plain if x.is_cpu])).encode())
        if device.type == "cpu":
            pair = torch.frombuffer(array.array("q", (seed, -seed)), dtype=torch.int64)
        else:  # by kernels alone, since a copy from the host would wait
            number = torch.full((), seed, dtype=torch.int64, device=device)
            if here := [x for x in plain if x.device == device]:
                number += _checksum(here)
            pair = torch.stack([number, -number])
        comparison.compare(mesh, pair, call, functools.partial(_verdict, mesh, judge))


def _verdict(mesh: Mesh, judge: comparison.Judge, notes: dict[int, Any]) -> ShardingError | None:
    """Ranks that catch the error start again alike, whichever paths they were on."""
    if error := judge(notes):
        comm.this_rank().get("awaiting backward", set()).discard(mesh)
        comm.this_rank().pop((_UPDATES, mesh), None)
    return error


@functools.lru_cache(64)
def _step(mesh: Mesh) -> Step:
    total = Spec.replicated(mesh, (2,), (1,), torch.int64)
    axes = tuple(axis for axis in mesh.axes if mesh.shape[axis] > 1)
    return Step(
        "all_reduce", total.placed(total.dims, tuple((a, "max") for a in axes)), total, axes
    )


def _is_capturing(device: torch.device) -> bool:
    module = torch.get_device_module(device)
    return bool(getattr(module, "is_current_stream_capturing", lambda: False)())


def _checksum(tensors: Sequence[Tensor]) -> Tensor:
    """On the device. A large tensor is folded into the sums of its rows and of its columns."""
    parts = []
    for x in tensors:
        flat = buffers.resolved(x.detach()).contiguous().view(-1)
        words = flat.view(torch.int32) if flat.itemsize >= 4 and len(flat) > 1 else _widened(flat)
        if (rows := len(words) // _ROW) > 8:
            table, words = words[: rows * _ROW].view(rows, _ROW), words[rows * _ROW :]
            parts += [table.sum(0, dtype=torch.int32), table.sum(1, dtype=torch.int32)]
        parts.append(words)
    words = torch.cat(parts).long()
    position = torch.arange(1, len(words) + 1, device=words.device)
    return (words * (position * position * 0x9E3779B1 + position * 0x85EBCA6C + 1)).sum()


def _widened(flat: Tensor) -> Tensor:
    """Words of a tensor whose offset or length may not suit a view."""
    padded = flat.new_zeros(-(-len(flat) // 4) * 4 or 4)
    padded[: len(flat)] = flat
    return padded.view(torch.int32)


def _judge_paths(calls: dict[int, Call]) -> ShardingError:
    return different_calls({rank: str(call) for rank, call in calls.items()})


def _judge_updates(calls: dict[int, Call]) -> ShardingError | None:
    if len({call.updates for call in calls.values()}) == 1:
        return None
    rows = {rank: f"{call.updates or 'none'}, before {call}" for rank, call in calls.items()}
    return ShardingError(
        f"the ranks made different updates of the weights.\n{by_rank(rows)}\n"
        "Every rank must make each one, since it changes only that rank's shards and copies."
    )


def _judge(may_differ: Callable[[], bool], calls: dict[int, Call]) -> ShardingError | None:
    if len({(call.what, os.path.basename(call.line)) for call in calls.values()}) > 1:
        return _judge_paths(calls)
    if error := _judge_updates(calls):
        return error
    if may_differ():
        return None
    return ShardingError(
        "the ranks passed the model different plain tensors, but a plain tensor stands for the "
        f"whole batch.\n{by_rank({rank: str(call) for rank, call in calls.items()})}\n"
        "Join the ranks' batches with hd.global_batch(batch, mesh, axis), or pass "
        "local_batches=True to shard_module."
    )
