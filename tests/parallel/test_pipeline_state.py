"""Pipelines of layers that have state in Python, which ranks that skip a layer must not miss."""

import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hyper_dtensor as hd
from pipelines import Block, Stack, calls, compare, tokens, train

# Each way to count has a new counter, a function that adds one, and a function that reads it.
COUNTERS = {
    "dict": (lambda: {"n": [0]}, lambda c: c["n"].append(0), lambda c: len(c["n"])),
    "object": (
        lambda: types.SimpleNamespace(n=0),
        lambda c: setattr(c, "n", c.n + 1),
        lambda c: c.n,
    ),
    "tensor": (lambda: [torch.zeros(())], lambda c: c[0].add_(1), lambda c: int(c[0])),
}


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("kind", COUNTERS)
def test_a_layer_that_changes_an_object_is_followed(kind, is_argument):
    new, add, read = COUNTERS[kind]

    class Counts(Block):
        def forward(self, x, counter):
            add(counter or self.counter)
            return super().forward(x)

    class Model(Stack):
        def run(self, x):
            counter = new() if is_argument else None
            for layer in self.layers:
                x = layer(x, counter) / (1 + read(counter or layer.counter))
            return x

    model = Model(2, Counts)
    for layer in model.layers:
        layer.counter = new()
    compare(model, hd.plans.pipeline(), tokens(2))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_layer_that_draws_from_another_generator_is_followed(draw):
    class Draws(Block):
        def forward(self, x):
            draw()
            return super().forward(x)

    assert compare(Stack(2, Draws), hd.plans.pipeline(), tokens(2)) == [8, 8]


def _in_two_phases(plain, first, change, second):
    def run(model, schedule):
        log = train(model, first, lambda model, x: model(x), schedule)
        change(model)
        return log + train(model, second, lambda model, x: model(x), schedule, steps=1)

    def body(mesh):
        model = hd.shard_module(copy.deepcopy(plain), mesh, hd.plans.pipeline())
        assert_close(run(model, "1f1b"), wanted)

    wanted = run(copy.deepcopy(plain), None)
    calls.clear()
    hd.simulate(body, pp=2)


def test_dropout_may_start_between_steps():
    def start(model):
        for layer in model.layers:
            layer[1].p = 0.5

    plain = Stack(2, lambda: nn.Sequential(Block(), nn.Dropout(0.0)))
    _in_two_phases(plain, tokens(2), start, tokens(2))


def test_a_layer_may_grow_its_table_for_a_longer_input():
    class Positions(Block):
        table = torch.zeros(0, 1)

        def forward(self, x):
            if len(self.table) < x.shape[1]:
                self.table = torch.arange(x.shape[1])[:, None] / 8
            return super().forward(x + self.table[: x.shape[1]])

    short, long = tokens(2)
    _in_two_phases(Stack(2, Positions), [short] * 2, lambda model: None, [long] * 2)
    assert calls[0] < 12  # it was skipped in between


def test_a_rate_may_be_an_argument():
    class Drops(Block):
        def forward(self, x, rate):
            return nn.functional.dropout(super().forward(x), rate)

    class Model(Stack):
        rate = 0.0

        def run(self, x):
            return self.layers[1](self.layers[0](x, self.rate), self.rate)

    _in_two_phases(Model(2, Drops), tokens(2), lambda m: setattr(m, "rate", 0.5), tokens(2))


def test_a_hook_on_an_argument_gets_the_gradient_from_all_its_users():
    class Hooks(Block):
        def forward(self, x):
            x.register_hook(lambda grad: grad * 2)
            return super().forward(x)

    class Model(Stack):
        def run(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return x / 8

    compare(Model(2, Hooks), hd.plans.pipeline(), tokens(2))


class Reaches(Stack):
    """Its last stage uses parameters of the first layer."""

    reaches = True

    def run(self, x):
        x = super().run(x)
        return x + self.layers[0].up(x) @ self.layers[0].down.weight.T if self.reaches else x


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_whose_parameters_are_used_outside_it_is_followed(sharded):
    plan = [hd.plans.pipeline(), *[hd.plans.fully_sharded("dp")] * sharded]
    counts = compare(Reaches(2), plan, tokens(3), pp=2, dp=1 + sharded)
    assert (counts[0], counts[-1]) == (6 + 1, 6 + 6)


def test_such_a_use_that_starts_late_is_refused():
    model = Reaches(2)
    model.reaches = False
    with pytest.raises(hd.ShardingError, match=r'a parameter of the layer "layers\.0", unlike'):
        _in_two_phases(model, tokens(2), lambda m: setattr(m, "reaches", True), tokens(2))


class Conditioned(Block):
    condition = 1.0

    def forward(self, x):
        return super().forward(x * self.condition)


class Recomputes(Stack):
    def run(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(("model", "chunks"), [(Recomputes, 1), (Stack, 2), (Recomputes, 2)])
def test_a_microbatch_keeps_the_attributes_that_it_has_set(model, chunks, kind, schedule):
    def loss(model, batch):
        for layer in model.layers:
            layer.condition = kind(1 / (1 + batch[0]))
        return model(batch[1])

    plan = hd.plans.pipeline(stages_per_rank=chunks)
    compare(model(4, Conditioned), plan, list(enumerate(tokens(4))), loss, schedule)


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
@pytest.mark.parametrize("chunks", [1, 2])
def test_each_microbatch_may_train_other_parameters(chunks, schedule, skips):
    def loss(model, batch):
        is_odd = bool(batch[0] % 2)
        model.embed.requires_grad_(not is_odd)
        for layer in model.layers:
            layer.up.requires_grad_(is_odd)
            layer.down.requires_grad_(not is_odd)
        model.layers[0].up.bias.requires_grad_()
        return model(batch[1])

    model, plan = Stack(), hd.plans.pipeline(stages_per_rank=chunks, skip_others=skips)
    model.head.weight = model.embed.weight
    compare(model, plan, list(enumerate(tokens(4))), loss, schedule)


def test_an_attribute_that_is_set_between_interleaved_stages_makes_them_take_turns():
    class Model(Stack):
        def run(self, x):
            for layer in self.layers:
                layer.condition = 1 / x.shape[1]
                x = layer(x)
            return x

    plan = hd.plans.pipeline(stages_per_rank=2)
    compare(Model(4, Conditioned), plan, tokens(4), turns="forward sets Conditioned.condition")


def test_a_counter_that_recomputation_advances_makes_stages_take_turns():
    class Counts(Conditioned):
        def forward(self, x):
            self.condition *= 0.9
            return super().forward(x)

    compare(
        Recomputes(2, Counts), hd.plans.pipeline(), tokens(3), turns="forward and backward change"
    )


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize("first", [0, 1])
def test_some_microbatches_may_train_only_the_last_layer(chunks, skips, first):
    def loss(model, batch):
        model.requires_grad_(batch[0] % 2 == first)
        model.layers[-1].requires_grad_()
        return model(batch[1])

    plan = hd.plans.pipeline(stages_per_rank=chunks, skip_others=skips)
    compare(Stack(), plan, list(enumerate(tokens(4))), loss)


def test_a_recomputed_layer_with_local_batches_trains_what_its_microbatch_did():
    class Model(Stack):
        def run(self, x):
            for layer in self.layers:
                x = checkpoint(layer, x, use_reentrant=True)
            return x

    def loss(model, batch):
        for layer in model.layers:
            layer.up.requires_grad_(batch[0] % 2 == 0)
        return model(batch[1])

    plain, batches = Model(), list(enumerate(tokens(4)))
    wanted = train(copy.deepcopy(plain), batches, loss)

    def body(mesh):
        plan = [hd.plans.pipeline("pp", stages_per_rank=2), hd.plans.data_parallel("dp")]
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, local_batches=True)
        assert_close(train(model, batches, loss, "1f1b"), wanted)

    hd.simulate(body, pp=2, dp=2)


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_hook_for_one_microbatch_is_refused_while_stages_overlap(chunks):
    def loss(model, batch):
        if batch[0] != 2:
            return model(batch[1])
        with model.layers[3].up.register_forward_hook(lambda module, args, y: y * 2):
            return model(batch[1])

    with pytest.raises(hd.ShardingError, match=r'the layer "layers\.3" has hooks'):
        compare(
            Stack(), hd.plans.pipeline(stages_per_rank=chunks), list(enumerate(tokens(4))), loss
        )


def test_a_buffer_that_recomputation_replaces_makes_stages_take_turns():
    class Averages(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.ones(()))

        def forward(self, x):
            self.level = self.level * 0.9
            return super().forward(x * self.level)

    compare(Recomputes(2, Averages), hd.plans.pipeline(), tokens(3), turns="change Averages.level")


def test_a_batch_norm_may_not_go_back_to_training_while_stages_overlap():
    def loss(model, batch):
        return model.train(batch[0] != 2)(batch[1]).square().mean()

    model = nn.Sequential(*(nn.Sequential(Block(), nn.BatchNorm1d(4)) for _ in range(2)))
    batches = list(enumerate(torch.randn(4, 3, 4)))
    with pytest.raises(hd.ShardingError, match="a BatchNorm1d goes back to training"):
        compare(model, hd.plans.pipeline(), batches, loss)


def test_a_model_may_hook_its_layers_once_its_first_call_has_begun():
    class Model(Stack):
        def run(self, x):
            if not hasattr(self, "outputs"):
                self.outputs = []
                self.layers[1].register_forward_hook(lambda _, __, y: self.outputs.append(y))
            return super().run(x) + self.outputs.pop()

    compare(Model(), hd.plans.pipeline(), tokens(3))
