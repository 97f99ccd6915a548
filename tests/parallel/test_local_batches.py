"""`local_batches=True`. The oracle is one device, with the mean of the ranks' losses."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import hyper_dtensor as hd
from harness import whole
from hyper_dtensor import plans, simulate
from training import VOCABULARY, Model, assert_same, tensor_parallel

DP, FSDP = plans.data_parallel("dp"), plans.fully_sharded("dp")
PLANS = {
    "data parallel": DP,
    "fully sharded": FSDP,
    "kept": plans.fully_sharded("dp", keep_gathered=True),
    "tensor parallel": [tensor_parallel(), DP],
    "both": [tensor_parallel(), FSDP],
    "sequence between layers": [tensor_parallel(), plans.sequence_parallel("tp"), FSDP],
    "sequence throughout": [plans.sequence_parallel("tp"), FSDP],
    "by hand": [{"*.up.weight": ("tp", "dp"), "layers.*:output": ("dp", None, "tp")}, DP],
}


def shard(model, mesh, plan):
    return hd.shard_module(model, mesh, plan, local_batches=True)


def token_loss(model, index, step=0):
    """Each rank's batch has its own number of rows, and its own length."""
    generator = torch.Generator().manual_seed(10 * step + index)
    tokens = torch.randint(VOCABULARY, (2, 2 + index, 4 + 2 * index), generator=generator)
    return F.cross_entropy(model(tokens[0]).flatten(0, 1), tokens[1].flatten())


def assert_trains_alike(model, reference, index, count, loss=token_loss, micro=1, **tolerances):
    optimizers = [torch.optim.SGD(m.parameters(), 0.05) for m in (model, reference)]
    for step in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        for i in range(micro):
            with hd.accumulating() if i < micro - 1 else contextlib.nullcontext():
                (got := loss(model, index, micro * step + i)).backward()
            want = [loss(reference, each, micro * step + i) for each in range(count)]
            (sum(want) / count).backward()
            torch.testing.assert_close(whole(got), want[index], check_dtype=False, **tolerances)
        assert all(p.grad is None or p.grad.placements == p.placements for p in model.parameters())
        for optimizer in optimizers:
            optimizer.step()
    assert_same(model, reference, **tolerances)


def check(model, mesh, plan, **options):
    reference = copy.deepcopy(model)
    index, count = mesh.get_local_rank("dp"), mesh["dp"].size()
    assert_trains_alike(shard(model, mesh, plan), reference, index, count, **options)


def named(*fast):
    """All plans' names. The slow suite has the others."""
    return [pytest.param(n, marks=[] if n in fast else pytest.mark.slow) for n in PLANS]


@pytest.mark.promise
@pytest.mark.parametrize("name", named("data parallel", "fully sharded", "sequence between layers"))
def test_gradients_are_the_average_over_ragged_batches(name):
    axes = {"dp": 3} if PLANS[name] in (DP, FSDP) else {"dp": 2, "tp": 2}
    simulate(lambda mesh: check(Model(1).double(), mesh, PLANS[name], micro=2), **axes)


@pytest.mark.slow
def test_on_real_processes(gloo):
    gloo(lambda mesh: check(Model(1).double(), mesh, PLANS["both"]), tp=2, dp=2)


def test_several_batch_axes():
    def body(mesh):
        reference = copy.deepcopy(model := Model(1).double())
        shard(model, mesh, plans.hybrid_sharded("dp", "tp"))
        assert_trains_alike(model, reference, mesh.get_rank(), 4, micro=2)

    simulate(body)


@pytest.mark.promise
@pytest.mark.parametrize("name", named("data parallel", "fully sharded")[:5])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_recomputation(name, is_reentrant):
    call = functools.partial(checkpoint, use_reentrant=is_reentrant)
    tp = 2 if isinstance(PLANS[name], list) else 1
    simulate(lambda mesh: check(Model(2, call).double(), mesh, PLANS[name]), dp=2, tp=tp)


def test_mixed_precision():
    plan = plans.fully_sharded("dp", dtype=torch.bfloat16)
    simulate(lambda mesh: check(Model(1), mesh, plan, rtol=0.1, atol=0.1), dp=2)


class Watched(nn.Linear):
    def forward(self, x):
        self.look(self.weight)
        return super().forward(x)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_with_no_other_axes_the_model_computes_on_plain_tensors(plan):
    def look(weight):
        assert not isinstance(weight, hd.ShardedTensor) and not hasattr(weight, "to_local")
        assert isinstance(weight, nn.Parameter) and weight.is_leaf and weight.tag == "kept"
        assert weight.data_ptr() and weight.untyped_storage().nbytes() == 4 * 24
        weight.count = getattr(weight, "count", 0) + 1

    def body(mesh):
        model = nn.Sequential(Watched(4, 6))
        model[0].look, model[0].weight.tag = look, "kept"
        assert type(shard(model, mesh, plan)(torch.ones(2, 4))) is torch.Tensor
        assert model[0].weight.count == 1 and model[0].weight.device_mesh == mesh

    simulate(body)


def test_with_other_axes_weights_are_on_their_mesh():
    def body(mesh):
        model, seen = Watched(4, 6), []
        model.look = lambda weight: seen.append((weight.device_mesh, weight.placements))
        shard(model, mesh, [{"weight": ("tp", None)}, FSDP])(torch.ones(2, 4))
        assert seen == [(mesh["tp"], (hd.Shard(0),))]

    simulate(body)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_buffers_are_a_ranks_own(plan):
    def body(mesh):
        reference = copy.deepcopy(model := nn.BatchNorm1d(3))
        with torch.device("meta"):
            late = shard(nn.BatchNorm1d(3), mesh, plan)
        x = torch.arange(12.0).view(4, 3) * (1 + mesh.get_rank())
        want = reference(x)
        for each in (shard(model, mesh, plan), hd.materialize(late)):
            torch.testing.assert_close(each(x), want)
            assert type(each.running_mean) is torch.Tensor
            torch.testing.assert_close(each.running_mean, reference.running_mean)

    simulate(body, dp=2)


class Twins(nn.Module):
    """Autograd hands both parameters one tensor as their gradient."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return ((self.a + self.b) * x).square().sum()


@pytest.mark.parametrize("dp", [1, 2])
def test_gradients_that_share_memory(dp):
    def loss(model, index, step):
        return model(torch.arange(4.0) / (4 + index + step))

    simulate(lambda mesh: check(Twins(), mesh, DP, loss=loss, micro=3), dp=dp)


@pytest.mark.parametrize("plan", [DP, plans.fully_sharded("dp", keep_gathered=True)])
def test_second_derivatives(plan):
    def penalty(loss, model):
        grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return sum(each.square().sum() for each in grads)

    def body(mesh):
        reference = copy.deepcopy(model := Twins())
        xs = [torch.arange(4.0) + i for i in range(2)]
        penalty(shard(model, mesh, plan)(xs[mesh.get_rank()]), model).backward()
        penalty(sum(map(reference, xs)) / 2, reference).backward()
        assert_same(model, reference)

    simulate(body, dp=2)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_a_layer_may_write_its_weights(plan):
    def body(mesh):
        reference = copy.deepcopy(model := nn.Embedding(6, 4, max_norm=0.5))
        for each in (shard(model, mesh, plan), reference):
            each(torch.tensor([1, 5])).sum().backward()
        assert_same(model, reference)

    simulate(body, dp=2)


def test_later_modules_and_copies_keep_the_contract():
    def body(mesh):
        reference = copy.deepcopy(model := Model(1).double())
        shard(model, mesh, PLANS["both"])
        reference.layers.append(copy.deepcopy(reference.layers[0]))
        model.layers.append(copy.deepcopy(reference.layers[0]))
        assert_trains_alike(copy.deepcopy(model), reference, mesh.get_local_rank("dp"), 2)

    simulate(body)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 3, 3))

    def forward(self, tokens, choices, weights):
        return torch.einsum("ni,nkio,nk->no", tokens, self.weight[choices], weights)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(3, 4), Experts()

    def forward(self, x):
        weights, choices = self.router(x).softmax(-1).topk(2)
        return self.experts(x, choices, weights)


@pytest.mark.parametrize("routed", [False, True])
def test_expert_parallel(routed):
    def loss(model, index, step):
        x = torch.randn(4 + index, 3, generator=torch.Generator().manual_seed(index + 2 * step))
        return model(x).square().mean()

    plan = [plans.expert_parallel("ep", experts="experts", routed=routed), FSDP]
    simulate(lambda mesh: check(Mixture(), mesh, plan, loss=loss), dp=2, ep=2)


@pytest.mark.slow
def test_compiled_layers():
    def body(mesh):
        reference = copy.deepcopy(model := nn.Sequential(Twins()))
        shard(model, mesh, FSDP)[0].compile(backend="aot_eager")
        assert_trains_alike(
            model, reference, mesh.get_rank(), 2, lambda m, i, step: m(torch.ones(4) / (2 + i))
        )

    simulate(body, dp=2)


def test_a_freed_plain_weight_raises():
    if torch.__version__ < "2.13" or not hd.replay_stats().native:
        pytest.skip("on the CPU, only native code can guard a storage for a while")

    def body(mesh):
        model, kept = nn.Sequential(Watched(4, 6)), []
        model[0].look = lambda weight: kept.append(weight.detach())
        shard(model, mesh, FSDP)(torch.ones(2, 4)).sum().backward()
        with pytest.raises(RuntimeError, match="keep_gathered=True"):
            kept[0] + 1

    simulate(body, dp=2)


def test_what_has_no_meaning_is_refused():
    def body(mesh):
        with pytest.raises(hd.ShardingError, match='communicate over mesh axis "dp"'):
            shard(Model(1), mesh, [tensor_parallel("dp"), DP])
        with pytest.raises(hd.ShardingError, match='buffer "running_mean" is split'):
            shard(nn.BatchNorm1d(4), mesh, [{"running_mean": ("dp",)}, DP])
        with pytest.raises(hd.ShardingError, match="an earlier call"):
            shard(hd.shard_module(Model(1), mesh, tensor_parallel()), mesh, DP)
        with pytest.raises(hd.ShardingError, match="local_batches=True already"):
            hd.shard_module(shard(Model(1), mesh, DP), mesh, tensor_parallel())
        with pytest.raises(hd.ShardingError, match="DataParallel can't wrap"):
            nn.DataParallel(shard(Model(1), mesh, DP))
        with pytest.raises(TypeError, match="True or False"):
            hd.shard_module(Model(1), mesh, DP, local_batches="yes")

    simulate(body)


def test_ranks_that_use_different_parameters_are_told():
    def body(mesh):
        model = shard(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), mesh, DP)
        with pytest.raises(hd.ShardingError, match=r"(?s)different gradients.*0\.bias.*1\.bias"):
            model[mesh.get_rank()](torch.ones(4)).sum().backward()

    simulate(body, dp=2)


def test_ranks_that_share_a_batch_must_pass_equal_inputs():
    def body(mesh):
        model = shard(nn.Linear(4, 4), mesh, [{"weight": ("tp", None)}, DP])
        model(torch.ones(4) * mesh.get_local_rank("dp"))
        with pytest.raises(hd.ShardingError, match="different plain tensors"):
            model(torch.ones(4) * mesh.get_rank())

    simulate(body)


@pytest.mark.parametrize("name", ["data parallel", "fully sharded", "both"])
def test_outside_its_layer_a_parameter_can_be_penalised_but_not_meet_a_batch(name):
    def loss(model, index, step):
        return token_loss(model, index, step) + model.layers[0].up.weight.square().mean()

    def body(mesh):
        reference, index = copy.deepcopy(model := Model(1).double()), mesh.get_local_rank("dp")
        loss(shard(model, mesh, PLANS[name]), index, 0).backward()
        (sum(loss(reference, each, 0) for each in range(2)) / 2).backward()
        assert_same(model, reference)
        for use in (model, lambda ids: torch.ones(3, VOCABULARY).double()):
            with pytest.raises(hd.ShardingError, match="outside its layer"):
                use(torch.full((1, 3), index)) @ model.head.weight
        logits = model(torch.full((1, 3), index)) @ model.head.weight.tanh()
        with pytest.raises(hd.ShardingError, match="outside its layer"):
            logits.sum().backward()

    simulate(body, dp=2, tp=2 if name == "both" else 1)


@pytest.mark.parametrize("name", ["data parallel", "fully sharded", "both"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient_a_parameter_may_meet_a_batch_outside_its_layer(name, mode):
    def evaluated(model, index):
        hidden = model(F.embedding(torch.arange(1 + index) + index, model.weight))
        hidden = F.layer_norm(hidden, (6,), model.bias) + model.bias
        return hidden @ model.weight.data, F.linear(hidden[None], model.weight.T)

    def body(mesh):
        reference, index = copy.deepcopy(model := nn.Linear(4, 6)), mesh.get_local_rank("dp")
        shard(model, mesh, [{"weight": ("tp", None)}, FSDP] if name == "both" else PLANS[name])
        with mode():
            for _ in range(2):
                got = [whole(each) for each in evaluated(model, index)]
                torch.testing.assert_close(got, list(evaluated(reference, index)))

    simulate(body, dp=2, tp=2 if name == "both" else 1)


def added_in_place(own, penalty):
    own = own.clone()
    own += penalty
    return own.square()


@pytest.mark.parametrize("name", ["data parallel", "fully sharded", "both"])
def test_a_loss_with_a_penalty_stays_the_ranks_own(name):
    def body(mesh):
        reference, index = copy.deepcopy(model := nn.Linear(4, 6)), mesh.get_local_rank("dp")
        plan = [{"weight": ("tp", None)}, FSDP] if name == "both" else PLANS[name]
        torch.ones(()) + hd.ones(6, device_mesh=mesh, placements=("dp",)).sum()  # an earlier plan
        shard(model, mesh, plan)
        for combine in [
            lambda own, penalty: own + penalty,
            lambda own, penalty: (penalty - own) * own + penalty.exp(),
            lambda own, penalty: torch.stack([own, penalty / own]).sum(),
            added_in_place,
        ]:

            def loss(model, index, step, combine=combine):
                own = model(torch.ones(1 + index, 4) * index).cos().mean()
                return combine(own, model.weight.square().sum() / 8)

            with torch.no_grad():
                assert loss(model, index, 0).item() == pytest.approx(
                    loss(reference, index, 0).item(), abs=1e-5
                )
            assert_trains_alike(model, reference, index, 2, loss)
        total = model.weight.sum()
        total += model(torch.ones(4)).sum()
        with pytest.raises(hd.ShardingError, match="outside its layer"):
            total.backward()

    simulate(body, dp=2, tp=2 if name == "both" else 1)


@pytest.mark.parametrize("plan", [DP, FSDP, PLANS["kept"]])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.clamp_(-0.2, 0.3),
        lambda weight: weight.data[1].mul_(0.5),
        lambda weight: setattr(weight, "data", weight.data.mul_(0.5)),
        lambda weight: setattr(weight, "data", weight.data.renorm(2, 0, 0.25)),
    ],
)
def test_a_layer_may_write_through_data(plan, write):
    def loss(model, index, step):
        return model(model(torch.ones(2, 4) + step)).sum()

    def body(mesh):
        model = nn.Sequential(Watched(4, 4))
        model[0].look = write
        reference = copy.deepcopy(model)
        shard(model, mesh, plan)
        for step in range(2):
            got, want = loss(model, 0, step), loss(reference, 0, step)
            torch.testing.assert_close(got, want)
            got.backward()
            torch.testing.assert_close(whole(model[0].weight), reference[0].weight)

    simulate(body, dp=2)


@pytest.mark.parametrize("name", ["data parallel", "fully sharded", "both"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_accumulating_saves_the_reductions(name, set_to_none):
    def body(mesh):
        model = shard(Model(1), mesh, PLANS[name])
        for _ in range(2):
            with hd.accumulating(), hd.explain() as report:
                for step in range(3):
                    token_loss(model, mesh.get_local_rank("dp"), step).backward()
            assert not [c for c in report.collectives if "reduce" in c.kind and "dp" in c.axes]
            assert PLANS[name] is not DP or not report.collectives
            token_loss(model, mesh.get_local_rank("dp")).backward()
            model.zero_grad(set_to_none)

    simulate(body, dp=2, tp=2 if name == "both" else 1)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_ranks_may_accumulate_over_several_batches(plan):
    simulate(lambda mesh: check(Model(1).double(), mesh, plan, micro=4), dp=3)


@pytest.mark.parametrize("name", ["data parallel", "fully sharded", "both"])
def test_a_model_may_be_pruned_after_it_was_sharded(name):
    def body(mesh):
        reference = copy.deepcopy(model := Model(1).double())
        for each in (shard(model, mesh, PLANS[name]), reference):
            prune.l1_unstructured(each.layers[0].down, "weight", 0.3)
        index = mesh.get_local_rank("dp")
        with torch.no_grad():
            got, want = token_loss(model, index), token_loss(reference, index)
        torch.testing.assert_close(whole(got), want)
        assert_trains_alike(model, reference, index, 2)

    simulate(body, dp=2, tp=2 if name == "both" else 1)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_evaluation_refuses_an_attribute_on_the_whole_mesh(plan):
    def body(mesh):
        model = shard(nn.Linear(4, 4), mesh, plan)
        scale = model.bias.detach().abs()
        model.register_forward_hook(lambda _, args, y: y * scale)
        with torch.no_grad(), pytest.raises(hd.ShardingError, match="mixes the ranks' batches"):
            model(torch.ones(2, 4) * mesh.get_rank())

    simulate(body, dp=2)


@pytest.mark.parametrize("plan", [DP, plans.fully_sharded("dp", layers=[])])
def test_forward_may_tie_weights(plan):
    def tie(model, _):
        model[1].weight = model[1].again = model[0].weight

    def loss(model, index, step):
        return model(torch.ones(2, 4) * (index + step)).square().mean()

    def body(mesh):
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model.register_forward_pre_hook(tie)
        reference = copy.deepcopy(model)
        assert_trains_alike(shard(model, mesh, plan), reference, mesh.get_rank(), 2, loss)
        assert model[1].again is model[0].weight is model[1].weight

    simulate(body, dp=2)


@pytest.mark.parametrize("plan", [DP, FSDP])
def test_a_rank_that_skips_a_step_is_found(plan):
    def body(mesh):
        model = shard(nn.Linear(4, 4), mesh, plan)
        model(torch.ones(4)).sum().backward()
        if mesh.get_rank():
            torch.optim.SGD(model.parameters()).step()
        with pytest.raises(hd.ShardingError, match=r"(?s)different updates.*none.*optimizer's"):
            model(torch.ones(4)).sum().backward()

    simulate(body, dp=2)


class Reaching(nn.Module):
    """Its forward reads a layer's weight, also in a part that is recomputed."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])

    def forward(self, x):
        x = self.layers[0](x) @ self.layers[1].weight
        return checkpoint(
            lambda x: self.layers[1](x @ self.layers[0].weight), x, use_reentrant=False
        )


def test_with_nothing_to_gather_the_model_may_use_any_of_its_weights():
    def loss(model, index, step):
        x = torch.ones(1 + index, 4) / (1 + index + step)
        return (model(x) + model.layers[1](x)).square().mean()

    simulate(lambda mesh: check(Reaching(), mesh, DP, loss=loss, micro=2), dp=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_warm_gradients_are_averaged_whatever_their_strides(dtype):
    def loss(model, index, step):
        x = torch.arange(8.0, dtype=dtype).view(2, 4) / (8 + index)
        return model(x.t().contiguous().t() if (index + step) % 2 else x).sum()

    def body(mesh):
        reference = copy.deepcopy(
            model := nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1)).to(dtype)
        )
        shard(model, mesh, DP)
        for micro in (1, 1, 2, 1):
            tolerance = 8 * torch.finfo(dtype).eps
            options = {"micro": micro, "rtol": tolerance, "atol": tolerance}
            assert_trains_alike(model, reference, mesh.get_rank(), 3, loss, **options)

    simulate(body, dp=3)


def test_ranks_that_come_to_use_different_parameters_are_told():
    def body(mesh):
        model = shard(Reaching(), mesh, DP)
        for _ in range(2):
            sum(layer(torch.ones(4)).sum() for layer in model.layers).backward()
            model.zero_grad()
        with pytest.raises(hd.ShardingError, match=r"(?s)different gradients.*0\.bias.*1\.bias"):
            model.layers[mesh.get_rank()](torch.ones(4)).sum().backward()

    simulate(body, dp=2)
