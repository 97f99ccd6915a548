"""torch.compile on sharded tensors, against the same program run eagerly on one device."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import hyper_dtensor as hd
from harness import assert_like_one_device, whole
from hyper_dtensor import Partial, Replicate, Shard, ShardedTensor
from hyper_dtensor._compat.symbolic import SIZES_CAN_VARY

since_2_12 = pytest.mark.skipif(torch.__version__ < "2.12", reason="see docs/compile.md")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=64):  # simulated ranks share the count
        yield


def compiled_on_shards(program, backend="aot_eager", **options):
    compiled = torch.compile(program, backend=backend, fullgraph=True, **options)

    def run(*args):
        return (compiled if any(isinstance(x, ShardedTensor) for x in args) else program)(*args)

    return run


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


def block(x, scale, up, down):
    y = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (8,), scale), up)), down)
    return y[..., 1:].square().mean(), y


def check_block(program, mesh, layout, length):
    parameters = weights(8), (weights(5, 8), ("tp", None)), (weights(8, 5), (None, "tp"))
    x = weights(3, length, 8), layout
    assert_like_one_device(program, mesh, x, *parameters, atol=1e-4, rtol=1e-4)


@pytest.mark.promise
def test_forward_and_backward_with_uneven_shards_and_a_plain_operand():
    run = compiled_on_shards(block, dynamic=False)
    hd.simulate(lambda mesh: check_block(run, mesh, ("dp", None, None), 4))


@pytest.mark.promise
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_length(backend):
    def program(x, w):
        return (x @ w).relu()

    def body(mesh):
        for length in (5, 7, 9):
            x = weights(length, 4), (None, "tp")
            assert_like_one_device(run, mesh, x, (weights(4, 3), ("tp", None)))

    counter = CompileCounterWithBackend(backend)
    run = compiled_on_shards(program, counter, dynamic=True)
    hd.simulate(body, tp=2)
    assert counter.frame_count == (2 if SIZES_CAN_VARY else 6)  # for two ranks


@pytest.mark.slow
@pytest.mark.timeout(1800)
@since_2_12
def test_changing_lengths_of_a_split_sequence_stop_recompiling(gloo):
    def body(mesh):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        run, counts = compiled_on_shards(block, counter), []
        for length in (20, 21, 22, 27, 30, 23, 40, 41, 64, 99, 20):
            check_block(run, mesh, (None, "tp", None), length)
            counts.append(counter.frame_count)
        assert counts[5] == counts[-1] <= 5, counts

    gloo(body, tp=2, timeout=1500)


@pytest.mark.promise
@since_2_12
def test_a_rank_whose_shard_kept_its_size_compiles_what_the_others_do(gloo):
    def body(mesh):
        torch.compiler.reset()
        counter = CompileCounterWithBackend("aot_eager")
        run, counts = compiled_on_shards(lambda x: x.sin().sum(0), counter), []
        for length in (20, 21, 25, 31):
            assert_like_one_device(run, mesh, (torch.randn(length, 3), ("tp", None)))
            counts.append(counter.frame_count)
        return counts

    assert gloo(body, tp=4) == [[1, 2, 2, 3]] * 4


def test_as_strided_never_reads_past_an_input():
    def body(mesh):
        x = hd.distribute_tensor(torch.arange(12.0).view(3, 4), mesh, ("tp", None))
        own = compiled_on_shards(lambda t: t.as_strided((2, 2), (1, 4)) + 0)
        assert own(x[1:]).tolist() == [[4, 8], [5, 9]]
        for view, offset in ((x[1:], 4), (x[:, ::2], None)):
            with pytest.raises(Exception, match="can't use as_strided"):
                compiled_on_shards(lambda t, at=offset: t.as_strided((2,), (1,), at) + 0)(view)

    hd.simulate(body, tp=2)


@pytest.mark.promise
def test_a_length_that_backward_fixes_is_compiled_again():
    def program(x):
        return torch.cat([x, x.sin()], 1)  # only its backward slices the split dim

    def body(mesh):
        for length in (8, 10):
            assert_like_one_device(run, mesh, (weights(3, length), (None, "tp")))

    run = compiled_on_shards(program, dynamic=True)
    hd.simulate(body, tp=2)


@pytest.mark.promise
def test_empty_shards_ragged_ones_and_partial_inputs():
    def program(x, w, total):
        return (x @ w + total).softmax(0), x.amax(0)

    def body(mesh):
        x = weights(4, 3), [Shard(0, sizes=[0, 4])]
        assert_like_one_device(
            run, mesh, x, (weights(3, 1), (None, "tp")), (weights(1), [Partial()])
        )

    run = compiled_on_shards(program, dynamic=False)
    hd.simulate(body, tp=2)


def test_an_output_that_backward_does_not_use():
    def body(mesh):
        x = hd.ones(4, device_mesh=mesh, placements=("tp",), requires_grad=True)
        run(x)[0].backward()
        assert x.grad.tolist() == [2, 2, 2, 2]

    run = compiled_on_shards(lambda x: ((2 * x).sum(), x.sin()))
    hd.simulate(body, tp=2)


@pytest.mark.promise
@since_2_12
def test_layout_methods_in_a_graph():
    def body(mesh):
        layout = hd.Layout.from_device_mesh(mesh)(None, "tp")

        def program(x, local):
            y = x.redistribute(mesh, [Shard(1)]).redistribute(x.device_mesh, ("tp", None))
            z = ShardedTensor.from_local(2 * y.to_local(), mesh, y.placements, run_check=False)
            terms = ShardedTensor.from_local(local, mesh, [Partial()], run_check=False)
            return (z * terms).redistribute(mesh, layout), z.full_tensor().sum()

        def results(run):
            x = hd.distribute_tensor(torch.arange(16.0).view(4, 4), mesh, [Replicate()])
            local = torch.full((4,), 1.0 + mesh.get_rank(), requires_grad=True)
            product, total = run(x.requires_grad_(), local)
            (product.sum() + total).backward()
            assert product.placements == (Shard(1),)
            return [whole(t) for t in (product, total, x.grad, local.grad)]

        compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
        torch.testing.assert_close(results(compiled), results(program))

    hd.simulate(body, tp=2)


def test_from_local_exchanges_sizes_between_graphs():
    def body(mesh):
        def program(local):
            return ShardedTensor.from_local(local + 1, mesh, ("tp",)).cumsum(0)

        local = torch.zeros(1 + 2 * mesh.get_rank())
        with pytest.raises(torch._dynamo.exc.Unsupported, match="run_check=False"):
            torch.compile(program, backend="aot_eager", fullgraph=True)(local)
        assert torch.compile(program, backend="aot_eager")(local).tolist() == [1, 2, 3, 4]

    hd.simulate(body, tp=2)


def test_views_as_inputs_and_outputs():
    def program(x):
        return x.T, x[:, 1:] * 2

    def body(mesh):
        for length in (6, 9):
            x = weights(3, length), ("tp", None)
            assert_like_one_device(lambda x: run(x[:, 2:]), mesh, x)

    run = compiled_on_shards(program, dynamic=True)
    hd.simulate(body, tp=2)


@pytest.mark.promise
def test_an_optimizer_step():
    def body(mesh):
        plain = nn.Linear(3, 5)
        model = hd.shard_module(copy.deepcopy(plain), mesh, {"weight": ("tp", None)})
        for each in (plain, model):
            optimizer = torch.optim.Adam(each.parameters(), foreach=True)
            step = optimizer.step
            step = torch.compile(step, backend="aot_eager") if each is model else step
            for _ in range(2):
                each(torch.ones(3)).square().sum().backward()
                step()
        torch.testing.assert_close(whole(model.weight), plain.weight)

    hd.simulate(body, tp=2)


def test_writes_to_inputs():
    def program(x, y):
        x[1:].mul_(y.sum(0))
        return x + 1

    def body(mesh):
        assert_like_one_device(
            run, mesh, (torch.randn(5, 3), ("tp", None)), (torch.randn(4, 3), ("tp", None))
        )

    run = compiled_on_shards(program, dynamic=False)
    hd.simulate(body, tp=2)


def test_aliases_stay_in_step_or_the_graph_is_refused():
    def body(mesh):
        x = hd.distribute_tensor(torch.arange(12.0).view(3, 4), mesh, ("tp", None))
        copy_of_x = x.view(4, 3)
        x.add_(1)
        assert compiled_on_shards(lambda t: t * 2)(copy_of_x)[0].tolist() == [2, 4, 6]
        for tied in (x, copy_of_x):
            with pytest.raises(Exception, match="can't write its input"):
                compiled_on_shards(lambda t: t.mul_(2))(tied)
        y = x.clone()
        with pytest.raises(Exception, match="can't write its input"):
            compiled_on_shards(lambda a, b: a.mul_(2) + b.sum())(y, y[:, 1:])
        with pytest.raises(Exception, match="view of an input that needs a collective"):
            compiled_on_shards(lambda t: t.view(4, 3))(x.clone())

    hd.simulate(body, tp=2)


def test_an_asynchronous_copy_as_an_input_that_is_written(gloo):
    def body(mesh):
        run = compiled_on_shards(lambda t: t.mul_(2))
        x = hd.distribute_tensor(torch.arange(4.0), mesh, ("tp",))
        return [run(x.redistribute(mesh, (None,), async_op=True)).tolist() for _ in range(2)]

    assert gloo(body, tp=4) == [[[0, 2, 4, 6]] * 2] * 4


def test_dropout_needs_equal_generators():
    def body(mesh):
        assert_like_one_device(run, mesh, (weights(5, 4), ("tp", None)))
        torch.manual_seed(mesh.get_rank())
        x = hd.ones(5, 4, device_mesh=mesh, placements=("tp", None), requires_grad=True)
        with pytest.raises(hd.ShardingError, match="generators differ"):
            run(x)

    run = compiled_on_shards(lambda x: F.dropout(x, 0.5), dynamic=False)
    hd.simulate(body, tp=2)


def test_explain_and_strict_see_into_a_graph():
    def body(mesh):
        x = hd.ones(4, 4, device_mesh=mesh, placements=("tp", None))
        for _ in range(2):
            with hd.explain() as report:
                run(x)
            assert [(c.kind, c.op) for c in report.collectives] == [("all_reduce", "relu")]
        with (
            pytest.raises(hd.ShardingError, match=r"^relu needs a collective(.|\n)*all_reduce"),
            hd.strict(),
        ):
            run(x)

    run = compiled_on_shards(lambda x: x.sum(0).relu())
    hd.simulate(body, tp=2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)

    def forward(self, x):
        return x + checkpoint(lambda x: self.down(self.up(x).relu()), x, use_reentrant=False)


TENSOR_PARALLEL = hd.plans.tensor_parallel("x", columns="*.up", rows="*.down")


@pytest.mark.promise
@pytest.mark.parametrize(
    "plan, fullgraph",
    [
        ([hd.plans.data_parallel("x"), {"0:output": (None, "x", None)}], True),
        ([TENSOR_PARALLEL, hd.plans.sequence_parallel("x")], True),
        (hd.plans.fully_sharded("x"), False),
    ],
    ids=["data", "tensor and sequence", "fully sharded"],
)
def test_ready_plans_with_activation_checkpointing(plan, fullgraph):
    def body(mesh):
        plain, x = nn.Sequential(Layer(), Layer()), torch.randn(3, 5, 4)
        model = hd.shard_module(copy.deepcopy(plain), mesh, plan)
        compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph, dynamic=False)
        for each in (compiled, plain):
            each(x).square().sum().backward()
        grads = [[whole(p.grad) for p in each.parameters()] for each in (model, plain)]
        torch.testing.assert_close(*grads)

    hd.simulate(body, x=2)


def test_a_forward_that_builds_a_module_list_compiles_once():
    """It runs the global hooks by which we follow transformers' import and a model's changes."""
    pytest.importorskip("transformers.modeling_utils")
    hd.simulate(lambda mesh: hd.shard_module(torch.nn.Linear(2, 2), mesh, {}), x=1)
    layers, counter = torch.nn.ModuleList([torch.nn.Tanh()]), CompileCounterWithBackend("eager")
    compiled = torch.compile(lambda x: layers[:1][0](x), backend=counter, fullgraph=True)
    for _ in range(3):
        compiled(torch.ones(2))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@since_2_12
def test_a_hugging_face_llama_with_changing_batches_and_lengths(gloo, backend):
    def body(mesh):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.compiler.reset()
        sizes = dict(vocab_size=51, hidden_size=32, intermediate_size=44, num_hidden_layers=1)
        heads = dict(num_attention_heads=4, num_key_value_heads=2)
        plain = LlamaForCausalLM(LlamaConfig(**sizes, **heads, use_cache=False))
        model = hd.shard_module(copy.deepcopy(plain), mesh, hd.plans.tensor_parallel())
        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(model, backend=counter, fullgraph=True)
        for shape in [(4, 20), (6, 23), (6, 30), (8, 41), (4, 64)]:
            tokens = torch.randint(51, shape)
            for each in (compiled, plain):
                each.zero_grad()
                each(tokens, labels=tokens).loss.backward()
            grads = [[whole(p.grad) for p in each.parameters()] for each in (model, plain)]
            torch.testing.assert_close(*grads)
        assert counter.frame_count == 3  # fixed sizes, then small all-reduces, then large ones

    gloo(body, tp=2, timeout=1500)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_input_may_have_to_wait_for_a_collective(backend):
    doubled = torch.compile(lambda x: x * 2, backend=backend)

    def body(mesh):
        for step in range(3):
            want = torch.arange(12.0).view(4, 3) + step
            x = hd.distribute_tensor(want, mesh, ("dp", None), src_data_rank=None)
            on_its_way = x.redistribute(mesh, (None, None), async_op=True)
            assert torch.equal(whole(doubled(on_its_way)), want * 2)
            linked = x[1]
            x.add_(1)
            assert torch.equal(whole(doubled(linked)), (want[1] + 1) * 2)

    hd.simulate(body, dp=2)
