"""A process group that moves data by gloo, and refuses or spoils what another backend would.

The limits are written down here a second time, apart from the descriptions that they test.
"""

from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from hyper_dtensor._compat.groups import ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER

_COMMON = {torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}


class Limits(NamedTuple):
    moves: set
    all_reduces: set
    reduce_scatters: set


_NCCL = _COMMON | {torch.uint8, torch.float64}
_HCCL = _COMMON | {torch.int16}
LIMITS = {
    "nccl": Limits(_NCCL | {torch.bool}, _NCCL, _NCCL),
    "hccl": Limits(_HCCL | {torch.uint8, torch.bool, torch.float64}, _HCCL | {torch.uint8}, _HCCL),
}
_OPS = [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN, dist.ReduceOp.MAX]


class Later:
    """Like work on a stream: the output holds garbage until `wait`."""

    def __init__(self, work, output, result):
        self.work, self.output, self.result = work, output, result
        output.view(torch.uint8).fill_(0x55)

    def wait(self, timeout=None):
        assert timeout is None, "a timeout makes NCCL block the host"
        self.work.wait()
        self.output.copy_(self.result())
        return True


class LimitedGroup(dist.ProcessGroup):
    calls = 0

    def __init__(self, limits, on_cpu, store, rank, size, timeout):
        super().__init__(rank, size)
        self.limits, self.on_cpu = limits, on_cpu
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def group_name(self):
        return dist.distributed_c10d._world.pg_names[self]

    def _take(self, dtypes, *tensors):
        LimitedGroup.calls += 1
        for tensor in tensors:
            assert tensor.dtype in dtypes, f"{tensor.dtype} is not supported"
            assert tensor.is_contiguous(), "tensors must be contiguous"
            assert tensor.is_cpu or torch.ops.npu.get_npu_format(tensor) == 2, "tiled storage"
        return [self.on_cpu(tensor).as_strided([tensor.numel()], [1]) for tensor in tensors]

    def _reduce(self, source, op):
        assert any(op == known for known in _OPS), "AVG and bitwise reductions are not supported"
        total, options = source.clone(), dist.AllreduceOptions()
        if total.is_floating_point() and any(op == known for known in _OPS[2:]):
            total.masked_fill_(total.isnan(), 0)
        options.reduceOp = op
        return self.gloo.allreduce([total], options), total

    def allreduce(self, tensors, options):
        (tensor,) = self._take(self.limits.all_reduces, *tensors)
        assert tensor.numel()
        work, total = self._reduce(tensor, options.reduceOp)
        return Later(work, tensor, lambda: total)

    def broadcast(self, tensors, options):
        (tensor,) = self._take(self.limits.moves, *tensors)
        assert tensor.numel()
        copy = tensor.clone()
        return Later(self.gloo.broadcast([copy], options), tensor, lambda: copy)

    def _reduce_scatter(self, output, source, options):
        output, source = self._take(self.limits.reduce_scatters, output, source)
        assert 0 < source.numel() == output.numel() * self.size(), "sizes must be equal"
        work, total = self._reduce(source, options.reduceOp)
        return Later(work, output, lambda: total.chunk(self.size())[self.rank()])

    def _all_gather(self, output, source, options):
        output, source = self._take(self.limits.moves, output, source)
        assert 0 < output.numel() == source.numel() * self.size(), "sizes must be equal"
        pieces = [torch.empty_like(source) for _ in range(self.size())]
        return Later(self.gloo.allgather([pieces], [source]), output, lambda: torch.cat(pieces))

    def _all_to_all(self, output, source, receive, send, options):
        output, source = self._take(self.limits.moves, output, source)
        result = torch.empty_like(output)
        return Later(self.gloo.alltoall_base(result, source, receive, send), output, lambda: result)

    vars().update({ALL_GATHER: _all_gather, ALL_TO_ALL: _all_to_all})
    vars().update({REDUCE_SCATTER: _reduce_scatter})


def start(name, limits, device, on_cpu, rank, size, store):
    """Make a `LimitedGroup` the default process group, as backend `name`."""
    dist.Backend.register_backend(
        name, lambda *args: LimitedGroup(LIMITS[limits], on_cpu, *args), devices=[device]
    )
    dist.init_process_group(name, f"file://{store}", timedelta(minutes=3), size, rank)
