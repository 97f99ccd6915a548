"""Small models, and the order of products and collectives in their backward passes."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hyper_dtensor as hd
from hyper_dtensor.comm.group import Group, Work

TENSOR = hd.plans.tensor_parallel("tp", columns="*.{gate,up}", rows="*.down")


class Mlp(nn.Module):
    def __init__(self, width=8, recomputes=False):
        super().__init__()
        self.norm, self.recomputes = nn.LayerNorm(width), recomputes
        self.gate, self.up, self.down = (nn.Linear(width, width) for _ in range(3))

    def compute(self, x):
        h = self.norm(x)
        return x + self.down(self.gate(h).sigmoid_() * self.up(h))

    def forward(self, x):
        if self.recomputes:
            return checkpoint(self.compute, x, use_reentrant=False)
        return self.compute(x)


class Events(TorchDispatchMode):
    """A rank's products, and the starts and waits of its collectives."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.log += ["product"] * (op is torch.ops.aten.mm.default)
        return op(*args, **(kwargs or {}))


def events_of_backward(loss):
    start, wait, events, labels = Group._start, Work.wait, Events(), {}

    def started(self, kind, label, *args):
        work = start(self, kind, label, *args)
        labels[id(work)] = label, work
        events.log.append(f"start {label}")
        return work

    def awaited(self):
        events.log.append(f"wait {labels.get(id(self), '?')[0]}")
        return wait(self)

    with pytest.MonkeyPatch.context() as patch, events:
        patch.setattr(Group, "_start", started)
        patch.setattr(Work, "wait", awaited)
        loss.backward()
    return events.log


def order_under_tensor_parallel(mesh):
    model = hd.shard_module(nn.Sequential(Mlp(64), Mlp(64)).to(mesh.device_type), mesh, TENSOR)
    log = events_of_backward(model(torch.ones(4, 4096, 64, device=mesh.device_type)).square().sum())
    starts = [i for i, event in enumerate(log) if event == "start tensor_parallel"]
    return [log[i + 1 : i + 3] for i in starts]


def order_under_data_parallel(mesh):
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12))).to(mesh.device_type)
    hd.shard_module(model, mesh, hd.plans.data_parallel("tp"))
    for _ in range(2):
        model.zero_grad()
        log = events_of_backward(model(torch.ones(4, 256, device=mesh.device_type)).square().sum())
    between = log[log.index("start backward") : log.index("wait backward")]
    return between.count("product"), between.count("start backward")
