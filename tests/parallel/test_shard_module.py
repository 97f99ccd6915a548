"""`shard_module` with a dict: patterns, ties, buffers, inputs and outputs, and bad plans."""

# ruff: noqa: E501

import copy
import gc
import weakref
from dataclasses import dataclass

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn

import hyper_dtensor as hd
from hyper_dtensor import Partial, Replicate, Shard, simulate
from training import Model, assert_same, assert_trains_alike, layouts


def test_patterns_ties_and_frozen_parameters():
    plan = {
        "layers.*.weight": [Shard(0), Replicate()],
        "layers.*.{gate,up}.weight": ("tp", None),
        "head.weight": (None, "tp"),
        ":input": ("dp", None),
    }

    def body(mesh):
        model = Model(1)
        model.layers[0].up.requires_grad_(False)
        assert_trains_alike(model, mesh, plan)
        assert model.head.weight is model.embed.weight
        assert not model.layers[0].up.weight.requires_grad
        return layouts(model)

    assert_expected_inline(
        simulate(body)[0],
        """\
embed.weight f64[23, 16@tp]
layers.0.qkv.weight f64[48@dp, 16]
layers.0.qkv.bias f64[48]
layers.0.out.weight f64[16@dp, 16]
layers.0.out.bias f64[16]
layers.0.gate.weight f64[22@tp, 16]
layers.0.gate.bias f64[22]
layers.0.up.weight f64[22@tp, 16]
layers.0.up.bias f64[22]
layers.0.down.weight f64[16@dp, 22]
layers.0.down.bias f64[16]""",
    )


def test_buffers():
    x = torch.randn(5, 3, dtype=torch.float64)

    def body(mesh):
        model = nn.BatchNorm1d(3)
        model.register_buffer("scratch", torch.arange(4), persistent=False)
        plan = {"*": ("tp",), "running_*": ("tp",), ":input": ("dp", "tp")}
        assert_trains_alike(model, mesh, plan, lambda m, step: m(x + step).sin().sum())
        assert "scratch" not in model.state_dict()
        return [str(buffer._spec) for buffer in model.buffers()]

    assert simulate(body)[0] == ["f64[3@tp]", "f64[3@tp]", "i64[]", "i64[4]"]


def test_values_come_from_one_rank(ranks):
    def body(mesh):
        model = nn.Linear(3, 5)
        nn.init.constant_(model.weight, mesh.get_rank())
        hd.shard_module(model, mesh, {"weight": ("dp", None)}, src_data_rank=2)
        return model.weight.full_tensor().unique().tolist()

    assert ranks(body) == [[2.0]] * 4


def test_an_earlier_optimizer_and_hooks_go_on_working():
    def body(mesh):
        reference = copy.deepcopy(model := nn.Linear(3, 5))
        optimizers = [torch.optim.SGD(m.parameters(), 0.1) for m in (model, reference)]
        for each in (model, reference):
            each.weight.register_hook(lambda grad: grad * 2)
            each.weight.note = "kept"
            each(torch.ones(3)).sum().backward()
        memory = weakref.ref(model.weight.untyped_storage())
        hd.shard_module(model, mesh, {"weight": ("dp", None)})
        gc.collect(0)
        assert memory() is None and model.weight.note == "kept"
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            each(torch.arange(3.0)).sum().backward()
            optimizer.step()
        assert_same(model, reference)

    simulate(body, dp=2)


def test_a_second_plan_adds_to_the_first():
    def body(mesh):
        model = hd.shard_module(nn.Linear(4, 6), mesh["tp"], {"weight": ("tp", None)})
        reference = copy.deepcopy(model)
        with pytest.raises(hd.ShardingError, match="Pass the mesh that both were sliced from"):
            hd.shard_module(model, mesh["dp"], hd.plans.fully_sharded())
        hd.shard_module(model, mesh, hd.plans.fully_sharded())
        for each in (model, reference):
            each(torch.ones(2, 4)).square().sum().backward()
        assert_same(model, reference)
        assert model.weight.grad.placements == model.weight.placements
        return layouts(model)

    assert simulate(body)[0] == "weight f32[6@tp, 4@dp]\nbias f32[6@dp]"


@dataclass(frozen=True)
class Result:
    note: str
    total: torch.Tensor
    given: list


class Adder(nn.Module):
    def forward(self, scale, x, y=None):
        return Result("note", x * scale if y is None else x + y, [x, y])


@pytest.mark.parametrize(
    ("key", "total", "x", "y"),
    [
        (":input", True, True, False),
        (":input.1", True, True, False),
        (":input.y", True, False, True),
        (":input.2", True, False, True),
        (":output", True, False, False),
        (":output.given", False, True, True),
        (":output.2", False, True, True),
    ],
)
def test_inputs_and_outputs(key, total, x, y):
    def body(mesh):
        model, a, b = hd.shard_module(Adder(), mesh, {key: ("dp",)}), torch.ones(3), torch.rand(3)
        for result in (model(2, a, b), model(y=b, x=a, scale=2)):
            found = [isinstance(t, hd.ShardedTensor) for t in (result.total, *result.given)]
            assert found == [total, x, y]
            assert result.total.tolist() == (a + b).tolist()
        assert model(2, a).total.tolist() == [2, 2, 2]

    simulate(body, dp=2)


def test_bad_plans_change_nothing():
    bad = [
        {"layers.*.gaet.weight": ("tp", None)},
        {"layers.*.{up,dwon}.weight": ("tp", None)},
        {"layers.0.up": ("tp", None)},
        {"*.up.*": ("tp", None)},
        {"embed.weight": ("pp", None)},
        {"embed.weight": [Shard(2), Replicate()]},
        {"embed.weight": [Partial(), Replicate()]},
        {"embed.weight": ("tp", None), "head.weight": (None, "tp")},
        {"*.uo:input": ("dp", None, None)},
        {"*.up:inputs": ("dp", None, None)},
        {"*.up:input.x": ("dp", None, None)},
        {"*.up:output": [Shard(0)]},
        {1: ("dp",)},
        hd.plans.data_parallel.__name__,
    ]

    def body(mesh):
        model, messages = Model(), []
        for plan in bad:
            with pytest.raises((hd.ShardingError, TypeError)) as error, hd.explain() as report:
                hd.shard_module(
                    model, mesh, [{"*.out.bias": ("tp",), ":input": ("dp", None)}, plan]
                )
            messages.append(str(error.value))
            assert not report.collectives
        assert {type(p) for p in model.parameters()} == {nn.Parameter}
        assert type(model(torch.zeros(1, 2, dtype=torch.long))) is torch.Tensor
        return "\n".join(messages)

    assert_expected_inline(
        simulate(body, dp=1, tp=2)[0],
        """\
plan: "layers.*.gaet.weight" matches no parameter or buffer. The nearest names are "layers.*.gate.weight", "layers.*.out.weight", "layers.*.up.weight".
plan: "layers.*.dwon.weight" matches no parameter or buffer. The nearest names are "layers.*.down.weight", "layers.*.out.weight", "layers.*.up.weight".
plan: "layers.0.up" matches no parameter or buffer. The nearest names are "layers.0.up.bias", "layers.0.up.weight", "layers.1.up.bias".
plan: "layers.0.up.bias" of shape [22], matched by "*.up.*": placements names axes for 2 dims, but the tensor has 1: ('tp', None)
plan: "embed.weight" of shape [23, 16]: placements: 'pp' is not a mesh axis of ('dp', 'tp')
plan: "embed.weight" of shape [23, 16]: placements: the dim of Shard(2) is out of range for a 2-d tensor
plan: "embed.weight" of shape [23, 16]: a parameter or buffer can't be Partial
plan: "embed.weight" and "head.weight" are one tensor, but get different placements: [Replicate(), Shard(0)] and [Replicate(), Shard(1)]
plan: "*.uo" matches no submodule. The nearest names are "layers.*.up", "layers.*.out", "layers.*.down".
plan: "*.up:inputs": after the colon comes "input" or "output", or one of them with a position or name, such as "input.mask" or "output.1"
plan: "*.up:input.x": Linear.forward has no argument "x", only input
plan: "*.up:output": placements has 1 entries, but the mesh has 2 axes ('dp', 'tp')
plan: a pattern is a string, not 1
plan: expected a dict from name patterns to placements, a plan from hd.plans, or a list of those, not 'data_parallel'""",
    )


def test_ranks_that_disagree():
    def body(mesh):
        with pytest.raises(hd.ShardingError) as error:
            hd.shard_module(nn.Linear(2, 2, bias=mesh.get_rank() < 2), mesh)
        return str(error.value)

    (message,) = set(simulate(body, dp=3))
    assert_expected_inline(
        message,
        """\
shard_module: the ranks' modules or plans differ, first at "bias".
  rank 0: torch.float32 [2] with [Replicate()]
  rank 2: missing""",
    )


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("plan", ["data_parallel", "fully_sharded", "pipeline"])
@pytest.mark.parametrize("inner", [nn.Tanh, lambda: nn.Linear(4, 4)])
def test_a_model_may_have_scripted_parts(plan, inner):
    def build():
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(4, 4), torch.jit.script(inner())) for _ in range(2))
        return nn.Sequential(*layers)

    plain, *models = build(), build(), build()
    batches = list(torch.randn(3, 4, 4))
    for x in batches:
        plain(x).square().sum().backward()

    def body(mesh):
        model = hd.shard_module(models[mesh.get_rank()], mesh, getattr(hd.plans, plan)("dp"))
        hd.forward_backward(lambda x: model(x).square().sum(), batches)
        for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(got.grad.full_tensor(), wanted.grad)

    hd.simulate(body, dp=2)
