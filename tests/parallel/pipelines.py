"""Models and a comparison for the tests of pipelines."""

import copy
import gc
import re
import threading
import warnings
from collections import Counter

import torch
from torch import nn
from torch.testing import assert_close

import hyper_dtensor as hd
from harness import whole

calls = Counter()  # of `Block.forward`, by simulated rank


def rank_of(module):
    x = next(module.parameters())
    return x.device_mesh.get_rank() if isinstance(x, hd.ShardedTensor) else -1


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        calls[rank_of(self)] += 1
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, count=4, block=Block):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.layers = nn.ModuleList(block() for _ in range(count))
        self.head = nn.Linear(4, 7, bias=False)

    def run(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, ids):
        logits = self.head(self.run(self.embed(ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten())


def tokens(count, rows=2, vocabulary=7):
    return [torch.randint(vocabulary, (rows, 3 + i % 2)) for i in range(count)]


def train(model, microbatches, loss, schedule=None, steps=2):
    """The losses and gradients of each step. With no schedule, from an ordinary loop."""
    torch.manual_seed(1)
    optimizer, log = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(steps):
        if schedule:
            losses = hd.forward_backward(lambda x: loss(model, x), microbatches, schedule=schedule)
        else:
            losses = []
            for each in microbatches:
                losses.append(loss(model, each))
                losses[-1].backward()
        log.append([x.item() for x in losses])
        log.append(
            [x.grad if x.grad is None else whole(x.grad).clone() for x in model.parameters()]
        )
        optimizer.step()
        optimizer.zero_grad()
    return log


def compare(
    plain,
    plan,
    microbatches,
    loss=None,
    schedule="1f1b",
    run=hd.simulate,
    turns=None,
    stalls=None,
    **axes,
):
    """Train `plain` on one device and under `plan`. Gives how often each rank ran a `Block`.

    `turns` is a pattern for why micro-batches take turns, and `stalls` for why they stall.
    """
    loss = loss or (lambda model, x: model(x))
    wanted = train(copy.deepcopy(plain), microbatches, loss)

    def body(mesh):
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, src_data_rank=None)
        assert_close(train(model, microbatches, loss, schedule), wanted, rtol=1e-4, atol=1e-5)

    calls.clear()
    callbacks = list(gc.callbacks)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run(body, **axes or {"pp": 2})
        finally:
            assert gc.callbacks == callbacks
    for words, pattern in (("at a time", turns), ("pipeline stalls", stalls)):
        reasons = " ".join(str(w.message) for w in caught if words in str(w.message))
        assert re.search(pattern or "^$", reasons), reasons
    assert not [each for each in threading.enumerate() if each.name == "micro-batch"]
    return [calls[rank] for rank in sorted(calls)]
