"""A `linear` is one node, which computes and communicates as torch's four do."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import hyper_dtensor as hd
from hyper_dtensor.runtime import dispatch, native

LAYOUTS = {
    "batch": (("x", None, None), (None, None)),
    "sequence": ((None, "x", None), (None, None)),
    "columns": ((None, None, None), ("x", None)),
    "rows": ((None, None, "x"), (None, "x")),
    "both split": (("x", None, None), ("x", None)),
}

pytestmark = pytest.mark.native


def operands(mesh, name="batch", rows=4):
    plain = [torch.randn(size).double().requires_grad_() for size in ((rows, 3, 6), (5, 6))]
    pairs = zip(plain, LAYOUTS[name], strict=True)
    return plain, [hd.distribute_tensor(x.detach(), mesh, at).requires_grad_() for x, at in pairs]


def layer(x, weight):
    return F.linear(x * 2, weight)


def warm(mesh, name="batch"):
    for _ in range(2):
        _, sharded = operands(mesh, name)
        layer(*sharded).sum().backward()
    return operands(mesh, name)


def assert_alike(program, plain, sharded):
    for got, wanted in zip(program(*sharded), program(*plain), strict=True):
        torch.testing.assert_close(got.full_tensor(), wanted)


def first_order(x, weight):
    y = layer(x, weight)
    return y, *torch.autograd.grad(y.sin().sum(), (x, weight))


def second_order(x, weight):
    firsts = torch.autograd.grad(layer(x, weight).sin().sum(), (x, weight), create_graph=True)
    return torch.autograd.grad(sum(each.square().sum() for each in firsts), (x, weight))


def one_gradient_each(x, weight):
    y = layer(x, weight).transpose(0, 2).exp2().sum()
    frozen = layer(x, weight.detach()).sum() + layer(x.detach(), weight).sum()
    return [torch.autograd.grad(y + frozen, each, retain_graph=True)[0] for each in (x, weight)]


def batched_gradients(x, weight):
    y = layer(x, weight).sum((0, 1))
    return torch.autograd.grad(y, (x, weight), torch.eye(5).double(), is_grads_batched=True)


def rounded(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x.round().float(), weight.round().float())
    return y, layer(x, weight)


def tangent(x, weight):
    with forward_ad.dual_level():
        return [forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()), weight)).tangent]


def without_gradients(x, weight):
    with torch.no_grad():
        y = layer(x, weight)
    with torch.inference_mode():
        return y, layer(x, weight)


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_gives_one_devices_values_and_gradients(name):
    programs = first_order, second_order, one_gradient_each, rounded, tangent, without_gradients

    def body(mesh):
        for rows in (4, 4, 4, 7, 7):
            for program in programs:
                assert_alike(program, *operands(mesh, name, rows))

    hd.simulate(body, x=2)


@pytest.mark.filterwarnings("error::hyper_dtensor.FallbackWarning")
def test_a_tangent_is_set_without_a_gather():
    hd.simulate(lambda mesh: assert_alike(tangent, *operands(mesh)), x=2)


def test_a_warm_call_is_one_node_and_takes_batched_gradients():
    def body(mesh):
        plain, sharded = warm(mesh)
        assert native.is_linear(layer(*sharded).grad_fn)
        for got, wanted in zip(batched_gradients(*sharded), batched_gradients(*plain), strict=True):
            torch.testing.assert_close(got.full_tensor(), wanted)

    hd.simulate(body, x=2)


def test_it_refuses_what_torchs_nodes_refuse():
    def body(mesh):
        _, (x, weight) = warm(mesh)
        y = layer(x, weight).sum()
        y.backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.backward()
        for written in range(2):
            inputs = x * 2, weight * 2
            y = F.linear(*inputs)
            assert native.is_linear(y.grad_fn)
            inputs[written].add_(1)
            with pytest.raises(RuntimeError, match="inplace"):
                y.sum().backward()

    hd.simulate(body, x=2)


@pytest.mark.parametrize("create_graph", [False, True])
def test_backward_reads_the_operands_that_forward_read(create_graph):
    def program(x, weight):
        y = F.linear(h := x * 2, weight)
        weight.data, h.data = torch.zeros_like(weight), torch.zeros_like(h)
        h.detach_()
        return torch.autograd.grad(y.sum(), (x, weight), create_graph=create_graph)

    hd.simulate(lambda mesh: assert_alike(program, *warm(mesh)), x=2)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_rank_that_takes_torchs_way_communicates_like_the_others(name):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    def body(mesh):
        def program(x, weight):
            h = x * 2
            if isinstance(x, hd.ShardedTensor) and mesh.get_rank() == 0:
                with Watching():
                    y = F.linear(h, weight) * F.linear(h, weight)
            else:
                y = F.linear(h, weight) * F.linear(h, weight)
            (y.sum() + h.sin().sum()).backward()
            return x.grad, weight.grad

        for _ in range(3):
            assert_alike(program, *operands(mesh, name))

    hd.simulate(body, x=2)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_graph_is_the_same_without_recipes(name):
    def body(mesh):
        plain, sharded = warm(mesh, name)
        if mesh.get_rank():
            dispatch.forget_plans()
        assert native.is_linear(layer(*sharded).grad_fn)
        if not mesh.get_rank():
            dispatch.forget_plans()
        assert_alike(second_order, plain, sharded)

    hd.simulate(body, x=2)


def accumulated(x, weight):
    for scale in range(1, 5):
        with hd.accumulating() if scale < 4 else contextlib.nullcontext():
            loss = layer(x * scale, weight).sin().sum()
            (loss + weight.square().sum() if scale % 2 else loss).backward()
    return x.grad, weight.grad


@pytest.mark.parametrize("name", LAYOUTS)
def test_accumulated_gradients_are_one_devices(name):
    def body(mesh):
        plain, sharded = warm(mesh, name)
        for set_to_none in (False, True, True):
            assert_alike(accumulated, plain, sharded)
            for tensors in (plain, sharded):
                torch.optim.SGD(tensors).zero_grad(set_to_none)

    hd.simulate(body, x=2)


def hook_on_accumulator(y, hook):
    y.grad_fn.next_functions[1][0].register_prehook(lambda grads: hook(grads[0]))


WATCHERS = {
    "tensor": lambda weight, y, hook: weight.register_hook(hook),
    "accumulation": lambda weight, y, hook: weight.register_post_accumulate_grad_hook(hook),
    "node": lambda weight, y, hook: y.grad_fn.register_hook(lambda grads, _: hook(grads[1])),
    "accumulator": lambda weight, y, hook: hook_on_accumulator(y, hook),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_hook_sees_each_accumulated_gradient(watcher):
    def body(mesh):
        (_, (x, weight)), seen = warm(mesh), []
        with hd.accumulating():
            layer(x, weight).sum().backward()
            y = layer(x, weight)
            WATCHERS[watcher](weight, y, seen.append)
            y.sum().backward()
        assert [each.shape for each in seen] == [weight.shape]

    hd.simulate(body, x=2)


def test_the_product_is_added_by_its_own_kernel_unless_it_is_asked_for():
    def body(mesh):
        _, (x, weight) = warm(mesh, "columns")
        with hd.accumulating():
            layer(x, weight).sum().backward()
            once, version = weight.grad.clone(), weight.grad._version
            (asked,) = torch.autograd.grad(layer(x, weight).sum(), weight)
            assert torch.equal(asked, once) and torch.equal(weight.grad, once)
            y = layer(x.detach() * x.new_ones((), requires_grad=True), weight).sum()
            with torch.autograd.profiler.profile() as profile:
                y.backward()
        assert [e.name for e in profile.function_events].count("aten::addmm_") == 1
        assert torch.allclose(weight.grad, 2 * once) and weight.grad._version > version

    hd.simulate(body, x=1)


def test_a_weight_that_is_frozen_before_backward_keeps_its_gradient():
    def program(x, weight):
        with hd.accumulating():
            layer(x, weight).sum().backward()
            y = layer(x, weight).sum()
            weight.requires_grad_(False)
            y.backward()
        return [weight.grad]

    hd.simulate(lambda mesh: assert_alike(program, *warm(mesh, "columns")), x=2)


class Stack(nn.Module):
    """The weights' sizes leave gaps in a bucket, and one of them is used twice."""

    def __init__(self, width=5):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(6))

    def forward(self, x):
        for each in (*self.layers, self.layers[2]):
            x = each(x.sin())
        return x.square().sum()


def stacks(mesh, width=5):
    plain = Stack(width).double()
    model = hd.shard_module(copy.deepcopy(plain), mesh, hd.plans.data_parallel("x"))
    x = torch.randn(4, 3, width).double()
    for _ in range(2):
        model(x).backward()
        model.zero_grad()
    return plain, model, x


def assert_same_gradients(plain, model, x):
    for each in (plain, model):
        each(x).backward()
    for got, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), wanted.grad)
        assert got.grad.placements == got.placements


def products_with_out(run):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        run()
    return sum(e.name == "aten::mm" and len(e.input_shapes) == 3 for e in profile.function_events)


def test_a_product_is_written_into_its_bucket_on_the_ranks_that_can():
    def body(mesh):
        plain, model, x = stacks(mesh)
        check = functools.partial(assert_same_gradients, plain, model, x)
        if mesh.get_rank():
            model.layers[3].weight.register_hook(lambda grad: None)
            check()
        else:  # all but the one that opens the bucket, and the one with two uses
            assert products_with_out(check) == 4
        check()

    hd.simulate(body, x=2)


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_hook_sees_a_gradient_on_its_way_to_a_bucket(watcher):
    def body(mesh):
        (_, (x, weight)), (_, (_, last)), seen = warm(mesh), warm(mesh), []
        y = layer(x, weight)
        WATCHERS[watcher](weight, y, seen.append)
        (y.sum() + layer(x, last).sum()).backward()
        assert [each.shape for each in seen] == [weight.shape]

    hd.simulate(body, x=2)


def test_a_gradient_in_a_bucket_has_the_dtype_that_its_leaf_asks_for():
    def body(mesh):
        plain, model, x = stacks(mesh)
        for each in (plain, model):
            each.layers[1].weight.grad_dtype = torch.float32
        assert_same_gradients(plain, model, x)

    hd.simulate(body, x=2)


def test_a_gradient_that_is_read_during_backward_is_whole():
    def body(mesh):
        plain, model, x = stacks(mesh)
        seen = []

        def watch(stack):
            def read(_):
                seen.append(stack.layers[3].weight.grad.square().sum())

            stack.layers[1].register_forward_hook(lambda _, __, y: y.register_hook(read) and None)

        watch(plain)
        watch(model)
        assert_same_gradients(plain, model, x)
        torch.testing.assert_close(seen[1].full_tensor(), seen[0])

    hd.simulate(body, x=2)
