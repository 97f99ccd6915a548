"""Pipelines give one device's results, whatever the model does."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import hyper_dtensor as hd
import pipelines
from harness import Pool, whole
from hyper_dtensor import Owned, simulate
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.parallel.plans import pipeline
from pipelines import Block, Stack, compare, tokens, train

BOTH_ORDERS = pytest.mark.parametrize("chunks", [1, 2])
ORDERS = pytest.mark.parametrize("chunks", [1, pytest.param(2, marks=pytest.mark.slow)])


def owners(model, plan, ranks):
    mesh = Mesh((ranks,), ("pp",), tuple(range(ranks)), (0,))
    return {name: p for name, (p,) in plan.resolve(model, mesh).layouts.items()}


def test_stages_are_balanced_with_the_embedding_and_the_head():
    model = Stack(7)
    model.head = nn.Linear(4, 40)
    found = owners(model, pipeline(), 3)
    assert [found[f"layers.{i}.up.bias"].rank for i in range(7)] == [0, 0, 0, 1, 1, 1, 2]
    assert (found["embed.weight"], found["head.bias"]) == (Owned(0), Owned(2))


def test_parts_go_where_they_run_in_whatever_order_they_are_defined():
    model = nn.Module()
    model.head, model.layers = nn.Linear(4, 4), nn.ModuleList([Block(), Block()])
    model.tokens = nn.Embedding(3, 4)
    model.register_buffer("angles", torch.ones(3))
    found = owners(model, pipeline(), 2)
    assert (found["head.weight"], found["tokens.weight"]) == (Owned(1), Owned(0))
    assert found["angles"] == hd.Replicate()


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda: pipeline(counts=[1, 2]), "add up to the model's 4 layers"),
        (lambda: pipeline(counts=[1, 1, 2]), "expected 2 numbers"),
        (lambda: pipeline(counts=[0, 4]), "positive integer per stage"),
        (lambda: pipeline(counts=4), "positive integer per stage"),
        (lambda: pipeline(stages_per_rank=3), "6 stages, but found only 4 layers"),
        (lambda: pipeline(stages_per_rank=0), "stages_per_rank"),
        (lambda: pipeline(layers="blocks.*"), "matches no submodule"),
        (lambda: [pipeline(), pipeline()], "one pipeline plan"),
        (lambda: [pipeline(), hd.plans.fully_sharded("pp")], '"pp" for itself'),
    ],
)
def test_a_bad_plan_changes_nothing(plan, message):
    def body(mesh):
        model = Stack()
        with pytest.raises(hd.ShardingError, match=message):
            hd.shard_module(model, mesh, plan())
        assert not any(isinstance(x, hd.ShardedTensor) for x in model.parameters())

    simulate(body, pp=2)


def test_bad_arguments_of_forward_backward():
    with pytest.raises(hd.ShardingError, match="schedule: expected one of"):
        hd.forward_backward(pytest.fail, [1], schedule="zero bubble")
    with pytest.raises(TypeError, match="a list of micro-batches"):
        hd.forward_backward(pytest.fail, torch.ones(2))
    with pytest.raises(TypeError, match="must return a tensor, not int"):
        hd.forward_backward(abs, [1])
    with pytest.raises(hd.ShardingError, match="from another one's loss_fn"):
        hd.forward_backward(lambda x: hd.forward_backward(abs, [x]), [1])
    assert hd.forward_backward(pytest.fail, []) == []


@ORDERS
def test_an_ordinary_loop(chunks):
    compare(Stack(), pipeline(stages_per_rank=chunks), tokens(2), schedule=None)


@pytest.mark.promise
@BOTH_ORDERS
def test_a_rank_runs_only_its_own_layers_after_the_first_microbatch(ranks, chunks):
    counts = compare(Stack(8), pipeline(stages_per_rank=chunks), tokens(5), run=ranks, pp=4)
    assert counts in ([8 + 9 * 2] * 4, [])  # real ranks count in their own processes


def test_skipping_can_be_switched_off():
    assert compare(Stack(), pipeline(skip_others=False), tokens(3)) == [24, 24]


@pytest.mark.promise
@pytest.mark.parametrize(
    "other",
    [
        hd.plans.data_parallel("x"),
        hd.plans.fully_sharded("x"),
        hd.plans.fully_sharded("x", keep_gathered=True),
        hd.plans.tensor_parallel("x", columns="*.up", rows="*.down"),
        [
            hd.plans.tensor_parallel("x", columns=["*.up", "head"], rows=["*.down", "embed"]),
            hd.plans.sequence_parallel("x"),
        ],
    ],
    ids=["data", "fully sharded", "kept", "tensor", "sequence"],
)
@ORDERS
def test_with_other_plans_and_tied_weights(other, chunks):
    model = Stack()
    model.head.weight = model.embed.weight
    plan = [pipeline(stages_per_rank=chunks), other]
    assert compare(model, plan, tokens(3, rows=3), pp=2, x=2) == [4 + 5 * 2] * 4


@pytest.mark.promise
@pytest.mark.parametrize("other", [hd.plans.data_parallel, hd.plans.fully_sharded])
@ORDERS
def test_with_local_batches(other, chunks):
    plain, batches = Stack(), [tokens(3, rows=1), tokens(3, rows=2)]
    plain.head.weight = plain.embed.weight
    reference = copy.deepcopy(plain)
    (sum(reference(x) for own in batches for x in own) / 2).backward()

    def body(mesh):
        plan = [pipeline(stages_per_rank=chunks), other("dp")]
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, local_batches=True)
        for _ in range(2):
            model.zero_grad()
            losses = hd.forward_backward(model, own := batches[mesh.get_local_rank("dp")])
            assert_close([x.item() for x in losses], [plain(x).item() for x in own])
            assert_close(
                [whole(x.grad) for x in model.parameters()],
                [x.grad for x in reference.parameters()],
            )

    simulate(body, dp=2, pp=2)


@pytest.mark.slow
def test_gradients_and_tied_weights_travel_once_per_call():
    def body(mesh):
        model = Stack()
        model.head.weight = model.embed.weight
        hd.shard_module(model, mesh, [pipeline(), hd.plans.fully_sharded("dp", keep_gathered=True)])
        counts = []
        for count in (2, 2, 5):
            with torch.no_grad():
                for x in model.parameters():
                    x.mul_(0.5).grad = None
            with hd.explain() as report:
                hd.forward_backward(model, [torch.zeros(2, 3, dtype=torch.long)] * count)
            weights = [each for each in report.collectives if "[7" in each.reason]
            others = [
                each for each in report.collectives if each.kind in ("all_gather", "reduce_scatter")
            ]
            counts.append((len(weights), len(others)))
        assert counts[1] == counts[2]

    simulate(body, pp=2, dp=2)


class Skips(Stack):
    def run(self, x):
        kept, half = [], len(self.layers) // 2
        for layer in self.layers[:half]:
            kept.append(x := layer(x).tanh())
        for layer in self.layers[half:]:
            x = layer(x * kept.pop()).tanh()
        return x


class Routed(Block):
    def forward(self, x):
        self.balance = self.up(x).square().mean()
        return super().forward(x)


class Noisy(Block):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.3)


class InPlace(Block):
    def forward(self, x):
        x += self.down(self.up(x.clone()))
        return x


class Recomputed(Stack):
    def __init__(self, how):
        super().__init__(6)
        self.how = how

    def run(self, x):
        if self.how == "across stages":
            return checkpoint_sequential(self.layers, 2, x, use_reentrant=False)
        for layer in self.layers:
            if self.how == "with glue":
                x = checkpoint(lambda x, layer=layer: layer(x.tanh()), x, use_reentrant=False)
            else:
                x = checkpoint(layer, x, use_reentrant=self.how == "reentrant")
        return x


def frozen(*parts):
    model = Stack(6)
    for name in parts:
        model.get_submodule(name).requires_grad_(False)
    return model


@BOTH_ORDERS
def test_connections_that_skip_stages(chunks):
    compare(Skips(8), pipeline(stages_per_rank=chunks), tokens(5), pp=4)


@ORDERS
def test_losses_from_every_layer(chunks):
    def loss(model, x):
        return model(x) + sum(layer.balance for layer in model.layers)

    turns = "Routed.balance" * (chunks - 1)  # the next micro-batch would overwrite it
    compare(Stack(6, Routed), pipeline(stages_per_rank=chunks), tokens(4), loss, turns=turns, pp=3)


@pytest.mark.promise
@ORDERS
def test_losses_in_a_list_that_all_microbatches_use(chunks):
    lists = {}

    class Listing(Block):
        def forward(self, x):
            lists[pipelines.rank_of(self)].append(x.square().mean())
            return super().forward(x)

    def loss(model, x):
        lists[pipelines.rank_of(model)] = []
        return model(x) + sum(lists.pop(pipelines.rank_of(model)))

    turns = "kept a tensor" * (chunks - 1)
    compare(Stack(4, Listing), pipeline(stages_per_rank=chunks), tokens(4), loss, turns=turns)


@ORDERS
@pytest.mark.parametrize("parts", [["embed", *(f"layers.{i}" for i in range(4))], ["layers"]])
def test_frozen_stages(parts, chunks):
    compare(frozen(*parts), pipeline(stages_per_rank=chunks), tokens(4), pp=3)


@pytest.mark.promise
@ORDERS
@pytest.mark.parametrize("how", ["plain", "reentrant"])
def test_recomputed_layers(how, chunks):
    compare(Recomputed(how), pipeline(stages_per_rank=chunks), tokens(4), pp=3)


@pytest.mark.promise
@ORDERS
@pytest.mark.parametrize("how", ["with glue", "across stages"])
def test_recomputation_of_more_than_a_layer(how, chunks):
    turns = "a later one" * (chunks - 1)
    compare(Recomputed(how), pipeline(stages_per_rank=chunks), tokens(4), turns=turns, pp=3)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_layers_that_recompute_themselves_are_skipped(is_reentrant):
    class Thrifty(Block):
        def forward(self, x):
            return checkpoint(super().forward, x * 2, use_reentrant=is_reentrant)

    plan = pipeline(stages_per_rank=2)
    assert compare(Stack(4, Thrifty), plan, tokens(3)) == [2 * (4 + 5 * 2)] * 2


def test_dropout_is_one_devices():
    compare(Stack(4, Noisy), pipeline(), tokens(3))
    compare(Stack(4, Noisy), pipeline(stages_per_rank=2), tokens(3), turns="random numbers")


def test_layers_with_dropout_are_skipped_under_shard_random():
    plain, batches = Stack(4, Noisy), tokens(3)

    def body(mesh, chunks=1):
        model = hd.shard_module(copy.deepcopy(plain), mesh, pipeline(stages_per_rank=chunks))
        with hd.shard_random():
            return train(model, batches, Stack.__call__, "1f1b")

    pipelines.calls.clear()
    assert_close(simulate(body, pp=2)[0], simulate(body, pp=1)[0])
    assert pipelines.calls[1] == 4 + 5 * 2
    assert_close(*simulate(lambda mesh: body(mesh, 2), pp=2))


def test_generators_that_differ_are_refused():
    def body(mesh):
        model, batches = hd.shard_module(Stack(2, Noisy), mesh, pipeline()), tokens(2)
        torch.manual_seed(mesh.get_rank())
        with pytest.raises(hd.ShardingError, match="generators differ"):
            hd.forward_backward(model, batches)

    simulate(body, pp=2)


def test_a_layer_that_writes_its_input():
    compare(Stack(4, InPlace), pipeline(), tokens(3), turns="a later one")


@ORDERS
def test_reading_a_value_makes_microbatches_take_turns(chunks):
    def loss(model, x):
        value = model(x)
        return value * (1 + (value.item() > 2))

    compare(
        Stack(),
        pipeline(stages_per_rank=chunks),
        tokens(3),
        loss,
        turns=r"needs a value from a later one, at .*test_pipeline.py",
    )


@BOTH_ORDERS
def test_a_read_that_comes_unforeseen(chunks):
    batches = list(enumerate(tokens(5)))

    def loss(model, batch):
        value = model(batch[1])
        return value * value.item() if batch[0] == 3 else value

    if chunks == 1:
        compare(Stack(), pipeline(), batches, loss, stalls="stalls, because a stage needs")
    else:
        with pytest.raises(hd.ShardingError, match="several micro-batches under way"):
            compare(Stack(), pipeline(stages_per_rank=2), batches, loss)


def test_two_calls_of_the_model_and_an_unused_parameter():
    model = Stack()
    model.layers[3].spare = nn.Parameter(torch.ones(2))
    compare(model, pipeline(), tokens(3), lambda model, x: model(x) - model(x.flip(1)).sigmoid())


def test_a_gradient_penalty():
    def loss(model, x):
        x = model.embed(x)
        (slope,) = torch.autograd.grad(model.run(x).sum(), x, create_graph=True)
        return slope.square().mean()

    compare(Stack(2), pipeline(), tokens(3), loss, turns="a later one")


@pytest.mark.promise
@pytest.mark.parametrize("other", [hd.plans.data_parallel, hd.plans.fully_sharded])
@pytest.mark.filterwarnings("ignore:the pipeline runs one micro-batch at a time")
@pytest.mark.parametrize("one_reads", [False, True])
def test_ranks_with_local_batches_may_differ_in_what_they_learn(other, one_reads):
    """One meets new lengths, and so follows layers that the other skips. Or it can't overlap."""
    plain = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    batches = [[torch.randn(2, 3 + rank * i, 4) for i in range(4)] for rank in range(2)]
    reference = copy.deepcopy(plain)
    (sum(reference(x).square().mean() for own in batches for x in own) / 2).backward()

    def body(mesh):
        plan, rank = [pipeline(), other("dp")], mesh.get_local_rank("dp")
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, local_batches=True)

        def loss(x):
            found = model(x).square().mean()
            assert not (one_reads and rank) or found.item() > 0
            return found

        for _ in range(2):
            model.zero_grad()
            hd.forward_backward(loss, copy.deepcopy(batches[rank]))
            for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
                assert_close(whole(got.grad), wanted.grad)

    simulate(body, dp=2, pp=2)


@pytest.mark.filterwarnings("ignore:the pipeline stalls")
@pytest.mark.parametrize("chunks", [1, 2])
def test_a_rank_with_local_batches_may_meet_something_new_while_stages_overlap(chunks):
    """It reads its loss, or follows layers that get a mask, and must still gather in order."""

    class Masked(Block):
        def forward(self, x, mask):
            return super().forward(x if mask is None else x * mask)

    class Model(Stack):
        def forward(self, ids, mask):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x, mask)
            return self.head(x).square().mean()

    plain, ids = Model(4, Masked), tokens(3)
    batches = [[(x, None) for x in ids], [(ids[0], None), (ids[1], None), (ids[2], torch.rand(4))]]
    reference = copy.deepcopy(plain)
    (sum(reference(*each) for own in batches for each in own) / 2).backward()

    def body(mesh):
        plan = [pipeline(stages_per_rank=chunks), hd.plans.fully_sharded("dp")]
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, local_batches=True)

        def loss(batch):
            found = model(*batch)
            assert chunks > 1 or batch[1] is None or found.item() > 0
            return found

        for _ in range(2):
            model.zero_grad()
            hd.forward_backward(loss, batches[mesh.get_local_rank("dp")])
            for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
                assert_close(whole(got.grad), wanted.grad)

    simulate(body, dp=2, pp=2)


@pytest.mark.filterwarnings("ignore:the pipeline stalls")
def test_a_penalty_on_a_weight_may_start_late_with_local_batches():
    def loss(model, batch):
        found = model(batch[1])
        return found + model.layers[2].up.weight.square().mean() if batch[0] else found

    plain, batches = Stack(), list(enumerate(tokens(4)))
    wanted = train(copy.deepcopy(plain), batches, loss)

    def body(mesh):
        plan = [pipeline(), hd.plans.data_parallel("dp")]
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan, local_batches=True)
        assert_close(train(model, batches, loss, "1f1b"), wanted)

    simulate(body, dp=2, pp=2)


def test_a_first_microbatch_of_one_sample_leaves_gradients_in_their_parameters_layouts():
    plain, batches = Stack(), tokens(3, rows=1)
    plain.embed = nn.Embedding(24, 4)
    reference = copy.deepcopy(plain)
    for each in batches:
        reference(each).backward()

    def body(mesh):
        model = hd.shard_module(
            copy.deepcopy(plain), mesh, [pipeline(), hd.plans.data_parallel("dp")]
        )
        hd.forward_backward(model, batches)
        for got, wanted in zip(model.parameters(), reference.parameters(), strict=True):
            assert got.grad.placements == got.placements
            assert_close(whole(got.grad), wanted.grad)

    simulate(body, dp=2, pp=2)


def test_ranks_may_first_borrow_weights_in_different_orders():
    class Drops(Stack):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(4)
            self.head.weight = self.embed.weight

        def forward(self, count):
            x = self.embed(torch.arange(6).view(2, 3))
            for layer in self.layers[:count]:
                x = layer(x)
            return self.head(self.norm(x)).square().mean()

    compare(Drops(), pipeline(stages_per_rank=2), [4, 4, 4, 3, 4])


def tied():
    model = Stack(2)
    model.head.weight = model.embed.weight
    return model


def test_loss_fn_may_take_the_gradient_of_a_tied_weight():
    def loss(model, x):
        y = model(x)
        return y + torch.autograd.grad(y, model.embed.weight, create_graph=True)[0].square().sum()

    compare(tied(), pipeline(), tokens(3), loss, turns="a later one")


def test_a_hook_on_a_tied_weight_sees_each_whole_gradient():
    def loss(model, x):
        if not model.embed.weight._backward_hooks:
            model.embed.weight.register_hook(lambda grad: grad.clamp(-0.05, 0.05))
        return model(x)

    compare(tied(), pipeline(), tokens(3), loss)


def bare_block():
    """Its products are one node each, and all tensors have one size, so none may be swapped."""
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())


@pytest.mark.native
def test_ranks_order_second_derivatives_alike_whichever_layers_they_own(ranks):
    def loss(model, x):
        x = model.embed(x)
        y = model.run(x).square().sum()
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    compare(Stack(4, bare_block), pipeline(), tokens(2), loss, schedule=None, run=ranks, pp=4)


@pytest.mark.native
@BOTH_ORDERS
def test_a_weight_that_two_stages_share_accumulates(chunks):
    def body(mesh):
        plain = Stack(4, bare_block)
        plain.layers[2][0].weight = plain.layers[1][0].weight
        plan = pipeline(stages_per_rank=chunks)
        model, batches = hd.shard_module(copy.deepcopy(plain), mesh, plan), tokens(6)
        for each in (model, plain):
            with hd.accumulating():
                for x in batches[1:]:
                    each(x).backward()
            each(batches[0]).backward()
        for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(whole(got.grad), wanted.grad)

    simulate(body, pp=2)


@pytest.mark.filterwarnings("ignore:the pipeline runs one micro-batch at a time")
def test_a_plain_gradient_that_the_user_set():
    def body(mesh):
        plain, batches = Stack(), tokens(4)
        model = hd.shard_module(copy.deepcopy(plain), mesh, pipeline())
        for each in (model, plain):
            each.layers[1].up.weight.grad = torch.ones(8, 4)
            hd.forward_backward(each, batches)
        for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            assert_close(whole(got.grad), wanted.grad)

    simulate(body, pp=2)


@pytest.mark.slow
def test_mixed_precision_and_an_outer_accumulation():
    plain, batches = Stack(), tokens(4)
    plain.head.weight = plain.embed.weight

    def body(mesh, stages):
        plan = [*stages, hd.plans.fully_sharded("dp", dtype=torch.bfloat16)]
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan)
        with hd.accumulating():
            hd.forward_backward(model, batches)
        early = [whole(x.grad) for x in model.parameters()]
        hd.forward_backward(model, batches)
        assert all(x.grad.placements == x.placements for x in model.parameters())
        return early, [whole(x.grad) for x in model.parameters()]

    wanted = simulate(lambda mesh: body(mesh, []), dp=2)[0]
    for chunks in (1, 2):
        plan = [pipeline(stages_per_rank=chunks)]
        found = simulate(lambda mesh, plan=plan: body(mesh, plan), pp=2, dp=2)[0]
        assert_close(found, wanted, rtol=0.05, atol=0.05)


def test_a_model_on_meta_gets_one_devices_values():
    def body(mesh):
        model = hd.materialize(hd.shard_module(Stack().to("meta"), mesh, pipeline()), None)
        torch.manual_seed(1)
        built = hd.shard_module(Stack, mesh, pipeline())
        assert all(x.placements[0] in (Owned(0), Owned(1)) for x in model.parameters())
        return [whole(x) for x in built.parameters()]

    torch.manual_seed(1)
    assert_close([*Stack().parameters()], simulate(body, pp=2)[0])


def test_hooks_run_on_every_rank():
    def body(mesh):
        model, seen = hd.shard_module(Stack(), mesh, pipeline()), []
        hd.forward_backward(model, tokens(3))
        model.layers[0].up.register_forward_hook(lambda *_: seen.append("forward"))
        model.layers[3].up.bias.register_hook(lambda _: seen.append("backward"))
        hd.forward_backward(model, tokens(3))
        return sorted(seen)

    assert simulate(body, pp=2) == [["backward"] * 3 + ["forward"] * 3] * 2


CHANGES = {
    "kept a tensor that it made": lambda self, x, kept: kept.append(x.sum()) or x,
    "kept an argument": lambda self, x, kept: kept.append(x) or x,
    "set the attribute Fickle.last": lambda self, x, kept: setattr(self, "last", 1) or x,
    "drew random numbers": lambda self, x, kept: x * torch.rand(4),
    "returned other shapes": lambda self, x, kept: x[:, :2],
    "needs other stages": lambda self, x, kept: x * x.sum().item(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_owner_raises_if_a_skipped_layer_changes_its_ways(change):
    def body(mesh):
        kept, changes = [], []

        class Fickle(Block):
            def forward(self, x):
                return super().forward(CHANGES[change](self, x, kept) if changes else x)

        model = hd.shard_module(Stack(2, Fickle), mesh, pipeline())
        hd.forward_backward(model, tokens(3))
        changes.append(True)
        with pytest.raises(hd.ShardingError, match=f'"layers.0" {change}.*skip_others=False'):
            hd.forward_backward(model, tokens(3))

    simulate(body, pp=2)


@ORDERS
def test_an_exception_in_one_stage_reaches_the_others(ranks, chunks):
    def body(mesh):
        model, batches = Stack(8), tokens(6)
        plain = copy.deepcopy(model)
        hd.shard_module(model, mesh, pipeline(stages_per_rank=chunks))

        def loss(x):
            if x is batches[3] and mesh.get_rank() == 2:
                raise MemoryError("no room")
            return model(x)

        with pytest.raises((MemoryError, hd.ShardingError)) as caught:
            hd.forward_backward(loss, batches)
        again = hd.forward_backward(model, batches)
        assert_close([x.item() for x in again], [plain(x).item() for x in batches])
        return str(caught.value)

    told = (
        'The pipeline stage on rank 2, position 2 of mesh axis "pp", failed in micro-batch 3 '
        "with MemoryError: no room"
    )
    assert ranks(body, pp=4) == [told, told, "no room", told]


def test_autocast_reaches_the_threads_of_interleaved_stages():
    def body(mesh):
        model = hd.shard_module(Stack(), mesh, pipeline(stages_per_rank=2))
        with torch.autocast("cpu", torch.bfloat16):
            losses = hd.forward_backward(
                lambda x: model.head(model.run(model.embed(x))).sum(), tokens(3)
            )
        return {x.dtype for x in losses}

    assert simulate(body, pp=2) == [{torch.bfloat16}] * 2


def test_check_and_strict_and_copies():
    def body(mesh):
        model = copy.deepcopy(hd.shard_module(Stack(2), mesh, pipeline()))
        with hd.strict():
            hd.forward_backward(model, tokens(3))
        with hd.check():
            hd.forward_backward(model, tokens(2))
        model.layers[1].extra = nn.Linear(4, 40)
        return model.layers[1].extra.weight.placements

    assert simulate(body, pp=2) == [(Owned(1),)] * 2


@pytest.mark.slow
def test_compiled_layers():
    plain, batches = Stack(2), [torch.randint(7, (2, 3))] * 3
    wanted = train(copy.deepcopy(plain), batches, Stack.__call__)

    def body(mesh):
        model = hd.shard_module(copy.deepcopy(plain), mesh, pipeline())
        for layer in model.layers:
            layer.forward = torch.compile(
                lambda x, up=layer.up, down=layer.down: x + down(up(x).tanh()), backend="aot_eager"
            )
        assert_close(train(model, batches, Stack.__call__, "1f1b"), wanted)

    simulate(body, pp=2)


@pytest.mark.slow
def test_a_compiled_model():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    batches = list(torch.randn(3, 2, 4))
    wanted = train(copy.deepcopy(plain), batches, lambda model, x: model(x).sum())

    def body(mesh):
        model = hd.shard_module(copy.deepcopy(plain), mesh, pipeline())
        model = torch.compile(model, backend="aot_eager")
        assert_close(train(model, batches, lambda model, x: model(x).sum(), "1f1b"), wanted)

    with Pool() as pool:
        pool.run(body, pp=2)


@pytest.mark.promise
def test_a_dry_run_counts_the_microbatches_in_flight():
    def peak(schedule):
        def prepare(mesh):
            with torch.device("meta"):
                model = hd.shard_module(Stack(8), mesh, pipeline())
                batches = [torch.zeros(64, 64, dtype=torch.long)] * 16
            return lambda: hd.forward_backward(model, batches, schedule=schedule)

        found = hd.dry_run(prepare, pp=4)
        assert [each.kind for each in found.report.collectives].count("send") == 2 * 16
        return found.peak_nbytes - found.resident_nbytes

    assert 3 < peak("gpipe") / peak("1f1b") <= 4
