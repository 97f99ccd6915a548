"""Random small models under random plans train as they do on one device.

A seed decides the model, the plan and the training loop. A failure prints all three.
`make fuzz` runs 200, and FUZZ_SEED picks others.
"""

import contextlib
import functools
import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import hyper_dtensor as hd
from harness import whole
from hyper_dtensor import plans

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")

WIDTH, HIDDEN, TOKENS = 4, 6, 7
TRAITS = """frozen all_frozen tied borrows repeated skipped unused pre_hook post_hook weight_hook
attribute list dict norm buffer dropout clamps tuple view"""
RECOMPUTATIONS = [None, None, "layer", "reentrant layer", "method", "reentrant method", "submodule"]


@dataclass
class Case:
    axes: dict
    plan: list
    dtype: torch.dtype | None
    layers: list  # each one's traits
    ties_head: bool
    steps: list  # each one's micro-batches, as shapes, and its habits


def draw(seed):
    r = random.Random(seed)
    axes = r.choice([{"a": 2}, {"a": 3}, {"a": 2, "b": 2}, {"a": 1, "b": 2}])
    dtype = r.choice([None, None, torch.float64, torch.float16])
    options = {
        "dtype": dtype,
        "layers": r.choice([None, None, "layers.?", ("layers.?", "*.up"), "layers.0", "*.down"]),
        "keep_gathered": r.random() < 0.3,
        "cast_inputs": r.random() < 0.7,
    }

    def tensor(axis):
        found = plans.tensor_parallel(axis, columns="*.up", rows="*.down")
        return [found, *[plans.sequence_parallel(axis)] * r.randrange(2)]

    def by_hand(axis):
        return {"*.up.weight": (None, axis), "layers.0:output": (None, None, axis)}

    others = [plans.data_parallel, plans.sequence_parallel, tensor, tensor, by_hand]
    plan = [r.choice(others)(axis) for axis in list(axes)[1:]]
    if r.random() < 0.25:
        plan, dtype = [r.choice(others[:3])("a"), *[plans.data_parallel("b")] * len(plan)], None
    elif plan and r.random() < 0.3:
        both = plans.fully_sharded(("a", "b"), **options), plans.hybrid_sharded("a", "b", **options)
        plan = [r.choice(both)]
    else:
        plan.append(plans.fully_sharded("a", **options))
    layers = [
        {*r.sample(TRAITS.split(), r.randrange(5)), r.choice(RECOMPUTATIONS)} - {None}
        for _ in range(r.randint(1, 3))
    ]
    habits = ["accumulating", "evaluates", "one_backward", "clips", "keeps_zeros", "twice", "thaws"]
    steps = [
        (
            [(r.randint(1, 5), r.randint(2, 3)) for _ in range(r.randint(1, 2))],
            set(r.sample(habits, r.randrange(4))),
        )
        for _ in range(2)
    ]
    return Case(axes, plan, dtype, layers, r.random() < 0.5, steps)


def recomputed(function, traits, what):
    if what in traits or f"reentrant {what}" in traits:
        return functools.partial(checkpoint, function, use_reentrant=what not in traits)
    return function


class Layer(nn.Module):
    def __init__(self, traits, earlier):
        super().__init__()
        self.traits = traits
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.norm = nn.LayerNorm(WIDTH) if "norm" in traits else nn.Identity()
        self.register_buffer("mean", torch.zeros(WIDTH))
        if earlier and "tied" in traits:
            self.down.weight = earlier[0].down.weight
        if earlier and "borrows" in traits:
            self.up = earlier[-1].up
        if "unused" in traits:
            self.spare = nn.Linear(2, 3)
        if "attribute" in traits:
            self.gain.factor = 0.5
        if "weight_hook" in traits:
            self.gain.register_hook(lambda grad: grad * 2)
        if "pre_hook" in traits:
            self.register_forward_pre_hook(lambda me, args: (args[0] + me.gain / 4, *args[1:]))
        if "post_hook" in traits:
            self.down.register_forward_hook(lambda me, _, y: y * me.bias.cos())
        if "frozen" in traits:
            self.up.weight.requires_grad_(False)
        if "all_frozen" in traits:
            self.requires_grad_(False)

    def mix(self, x):
        hidden = recomputed(self.up, self.traits, "submodule")(self.norm(x)).tanh()
        return self.down(hidden) * self.gain * getattr(self.gain, "factor", 1)

    def forward(self, x, memory=None, notes=None):
        traits = self.traits
        if "clamps" in traits and traits.isdisjoint([*RECOMPUTATIONS, "pre_hook"]):
            self.gain.data.clamp_(0.75, 1.25)
        y = recomputed(self.mix, traits, "method")(x)
        if "dropout" in traits:
            y = y * (torch.rand_like(y, dtype=torch.float32) > 0.25)
        if "buffer" in traits and self.training:
            self.mean.mul_(0.5).add_(y.detach().mean((0, 1)))
        if "view" in traits:
            y = y + self.down.weight.t()[1]
        if memory is not None:
            y = y + memory[-1] / 2
            memory.append(y)
        if notes is not None:
            notes[len(notes)] = y.square().mean() + self.gain.sum() / 8
        return (x + y, y) if "tuple" in traits else x + y


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embed, self.head = nn.Embedding(TOKENS, WIDTH), nn.Linear(WIDTH, TOKENS)
        if case.ties_head:
            self.head.weight = self.embed.weight
        self.layers = nn.ModuleList()
        for traits in case.layers:
            self.layers.append(Layer(traits, list(self.layers)))

    def forward(self, tokens, notes):
        x = self.embed(tokens) / 2
        memory = [x]
        for layer in self.layers:
            traits = layer.traits
            if "skipped" in traits and tokens.shape[1] == 2:
                continue
            for _ in range(1 + ("repeated" in traits)):
                if (call := recomputed(layer, traits, "layer")) is layer:
                    shared = memory if "list" in traits else None
                    x = layer(x, shared, notes=notes if "dict" in traits else None)
                else:
                    x = call(x)
                x = x[0] + x[1] / 2 if "tuple" in traits else x
        return self.head(x + memory[-1])


def loss_of(model, shape):
    tokens, notes = torch.randint(TOKENS, shape), {}
    logits = model(tokens, notes).float()
    return F.cross_entropy(logits.flatten(0, 1), tokens.flip(1).flatten()) + sum(notes.values()) / 8


def train(case, shard):
    """Yields what can be seen of each step."""
    torch.manual_seed(0)
    model = shard(Model(case))
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
    for shapes, habits in case.steps:
        if "thaws" in habits:
            model.requires_grad_(True)
        if "evaluates" in habits:
            with torch.inference_mode():
                yield {"evaluation": loss_of(model.eval(), shapes[0])}
            model.train()
        losses = map(functools.partial(loss_of, model), shapes)
        for i, loss in enumerate([sum(losses)] if "one_backward" in habits else losses):
            waits = "accumulating" in habits and i + 1 < len(shapes)
            with hd.accumulating() if waits else contextlib.nullcontext():
                if "twice" in habits:
                    loss.backward(retain_graph=True)
                loss.backward()
            yield {"loss": loss}
        if "clips" in habits:
            yield {"norm": nn.utils.clip_grad_norm_(model.parameters(), 0.5)}
        yield {f"{name}.grad": p.grad for name, p in model.named_parameters()}
        optimizer.step()
        optimizer.zero_grad(set_to_none="keeps_zeros" not in habits)
        yield dict(model.state_dict())
    yield {"the generator": torch.rand(1)}


def record(case, shard):
    def copied(x):
        return whole(x.detach()).double().clone()

    return [tree_map_only(torch.Tensor, copied, each) for each in train(case, shard)]


def check(seed):
    case = draw(seed)
    tolerance = 2e-2 if case.dtype is torch.float16 else 1e-4
    expected = record(case, lambda model: model)

    def body(mesh):
        found = record(case, lambda model: hd.shard_module(model, mesh, case.plan))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)

    print(case)
    hd.simulate(body, **case.axes)


@pytest.mark.promise
@pytest.mark.parametrize("seed", [*range(3), "0 150"])  # which writes a cast weight's `.data`
def test_random_models(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.fuzz
@pytest.mark.parametrize("number", range(200))
def test_many_random_models(number, request):
    if "fuzz" not in request.config.option.markexpr:
        pytest.skip("run by `make fuzz`")
    check(f"{os.environ.get('FUZZ_SEED', 0)} {number}")
