"""A recipe that C++ derives for new sizes is the one that planning would give."""

import contextlib
import copy
import os
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hyper_dtensor as hd
from hyper_dtensor.comm.simulated_world import _SimulatedTransport
from hyper_dtensor.planner.tracing import Trace
from hyper_dtensor.runtime import native
from llama import Config, Llama, next_token_loss

aten = torch.ops.aten
SEED = int(os.environ.get("FUZZ_SEED", 0))
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 7, 8, 8, 9, 12, 12]

pytestmark = pytest.mark.native


class InPython(TorchDispatchMode):
    """Under any mode, native replay steps aside and learns nothing."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def classes(target, count):
    return target.abs().long() % max(count, 1)


# The dims of each operand by letter, and a function of the operands and of all letters' sizes.
OPS = {
    "add": ("abc abc", lambda x, y, n: x + y),
    "broadcast": ("abc b1", lambda x, y, n: x * y),
    "in place": ("abc bc", lambda x, y, n: x.add_(y, alpha=2)),
    "copy": ("ab ab", lambda x, y, n: x.copy_(y)),
    "where": ("abcd 1b1d", lambda x, y, n: torch.where(x > 0, x, y)),
    "unary": ("abcd", lambda x, n: (x.relu(), x.double(), x.clone(), torch.ones_like(x))),
    "gaps": ("abc", lambda x, n: (x[:, 1:].neg(), x[..., ::2].contiguous(), x[:, :1].clone())),
    "mm": ("ab bc", lambda x, y, n: (x @ y).relu()),
    "linear": ("abc dc d", lambda x, w, b, n: F.linear(x, w, b)),
    "bmm": ("abc acd", lambda x, y, n: x @ y),
    "sums": ("abc", lambda x, n: (x.sum(1), x.sum((0, 2), True).abs(), x.amax(2), x.mean(1))),
    "softmax": ("abc", lambda x, n: (x.log_softmax(-1), x.cumsum(1), x.max(1)[0])),
    "layer_norm": ("abc c", lambda x, w, n: aten.native_layer_norm(x, [n["c"]], w, w, 1.0)),
    "attention": ("abcd abed", lambda q, k, n: F.scaled_dot_product_attention(q, k, k)),
    "cat": ("abcd aecd", lambda x, y, n: torch.cat((x, y), 1)),
    "cat to none": ("abcd", lambda x, n: torch.cat((torch.empty(0), x), 2)),
    "stack": ("ab ab", lambda x, y, n: torch.stack((x, y), 1)),
    "pad": ("abc", lambda x, n: F.pad(x, (n["d"] - 1, 1, 0, n["e"]))),
    "repeat": ("ab", lambda x, n: x.repeat(2, 1, n["c"])),
    "new": ("ab", lambda x, n: x.new_ones(n["c"] - 1, n["a"])),
    "tril": ("abc", lambda x, n: x.tril(n["d"] - 4)),
    "topk": ("ab", lambda x, n: x.topk(n["c"])[0]),
    "gather": ("ab cd", lambda x, i, n: x.gather(1, classes(i, n["b"]))),
    "index": ("abc d", lambda x, i, n: x[:, classes(i, n["b"])]),
    "index_select": ("abc d", lambda x, i, n: x.index_select(1, classes(i, n["b"]))),
    "embedding": ("ab cd", lambda w, i, n: F.embedding(classes(i, n["a"]), w).relu()),
    "nll_loss": ("ab a", lambda x, t, n: F.nll_loss(x, classes(t, n["b"]), ignore_index=n["c"])),
    "flatten": ("abc", lambda x, n: (x.view(-1, n["c"]), x.view(n["a"], -1))),
    "unflatten": ("abc", lambda x, n: x.reshape(n["a"] * n["b"], -1).view(n["a"], n["b"], -1)),
    "regroup": ("abc", lambda x, n: x.view(n["a"], -1, n["d"])),
    "permute": ("abc", lambda x, n: (x.permute(2, 0, 1), x.mT, x.detach(), x.sum(0).t())),
    "squeeze": ("a1b", lambda x, n: (x.squeeze(), x.squeeze(1), x.unsqueeze(2), x[..., None])),
    "expand": ("a1b", lambda x, n: x.expand(n["d"], -1, n["c"], n["b"]).abs()),
    "slice": ("abc", lambda x, n: x[:, n["d"] - 4 : n["e"] : 1 + n["a"] % 2]),
    "select": ("abc", lambda x, n: x[:, n["d"] - 4]),
    "split": ("abc", lambda x, n: (x.unbind(1), x.split([1, n["c"] - 1], 2), x.split(n["d"], 2))),
    "unslice": ("abc", lambda x, n: aten.slice_backward(x, [*x.shape[:2], 9], 2, 2, n["c"] + 2, 1)),
    "unselect": ("ab", lambda x, n: aten.select_backward(x, [n["a"], n["c"], n["b"]], 1, n["d"])),
    "redistribute": ("abc", lambda x, n: x.redistribute(None, n["goal"])),
}
MESHES = [{"x": 2}, {"x": 3}, {"x": 2, "y": 2}]


def random_placements(rng, ndim, axes):
    options = [hd.Replicate(), hd.Partial(), *(hd.Shard(d) for d in (0, *range(ndim)))]
    return [rng.choice(options) for _ in axes]


def random_sizes(rng, patterns, count):
    """Some sizes stay, as a model's widths do. One may be large enough to change what is cheap."""
    sizes = {letter: rng.choice(SIZES[3:]) for letter in "abcde"} | {"1": 1}
    varying = rng.sample(sorted(set("".join(patterns)) - {"1"} | {"d"}), 2)
    for _ in range(count):
        sizes = sizes | {letter: rng.choice(SIZES) for letter in varying}
        if rng.random() < 0.15:
            sizes[varying[0]] = rng.randrange(40, 400)
        shapes = [[sizes[letter] for letter in pattern] for pattern in patterns]
        if rng.random() < 0.15:  # most likely a misuse
            shape = rng.choice(shapes)
            shape[rng.randrange(len(shape))] = rng.choice(SIZES)
        yield sizes, shapes


def outcome(function, *args):
    try:
        return tree_leaves(function(*args))
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error)


def compare_with_planning(name, seed, count, monkeypatch):
    """Each call runs both ways on each rank, and neighbours take different ways at once."""
    patterns, function = OPS[name][0].split(), OPS[name][1]
    log, start = threading.local(), _SimulatedTransport.start

    def spy(transport, collective, where):
        log.calls.append((collective.describe(where), collective.input.numel()))
        return start(transport, collective, where)

    def body(mesh):
        rng = random.Random(f"{SEED} {name} {seed}")
        layouts = [random_placements(rng, len(pattern), axes) for pattern in patterns]
        orders = [
            rng.sample(range(len(p)), len(p)) if rng.random() < 0.3 else None for p in patterns
        ]
        goal = random_placements(rng, 3, axes)

        def placed(whole, layout, order):
            order = order or list(range(whole.ndim))
            moved = [hd.Shard(order.index(p.dim)) if p.is_shard() else p for p in layout]
            x = hd.distribute_tensor(
                whole.permute(order).contiguous(), mesh, moved, src_data_rank=None
            )
            return x.permute([order.index(d) for d in range(whole.ndim)])

        def run(is_native, wholes, sizes):
            log.calls = []
            operands = list(map(placed, wholes, layouts, orders))
            with contextlib.nullcontext() if is_native else InPython():
                return outcome(function, *operands, sizes | {"goal": goal}), log.calls

        for sizes, shapes in random_sizes(rng, patterns, count):
            wholes = [torch.randint(-9, 9, shape).float() for shape in shapes]
            turns = [True, False] if mesh.get_rank() % 2 else [False, True]
            found = {is_native: run(is_native, wholes, sizes) for is_native in turns}
            (got, calls), (planned, planned_calls) = found[True], found[False]
            case = f"{name} of {shapes} in {layouts}, {orders}, with {sizes}"
            assert calls == planned_calls, case
            if not isinstance(planned, list) or not isinstance(got, list):
                assert got == planned, case
                continue
            for a, b in zip(got, planned, strict=True):
                assert a._spec is b._spec, f"{case}: {a._spec}{a.stride()}, {b._spec}{b.stride()}"
                assert (a.stride(), a.storage_offset()) == (b.stride(), b.storage_offset()), case
                torch.testing.assert_close(a.to_local(), b.to_local(), equal_nan=True, msg=case)

    monkeypatch.setattr(_SimulatedTransport, "start", spy)
    axes = random.Random(f"{SEED} {name} {seed}").choice(MESHES)
    hd.simulate(body, **axes)
    monkeypatch.undo()


@pytest.mark.parametrize("name", OPS)
def test_derived_recipes_are_what_planning_gives(name, monkeypatch):
    compare_with_planning(name, 0, 6, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_derived_recipes_in_many_layouts(name, monkeypatch):
    for seed in range(1, 4):
        compare_with_planning(name, seed, 24, monkeypatch)


@pytest.mark.parametrize("layout", ["data", "tensor"])
def test_a_step_with_a_new_length_is_not_planned(layout, monkeypatch):
    """Also once the cache has had to make room, and when the lengths come round again."""
    monkeypatch.setattr(native, "MAX_RECIPES", 1500)
    split = {"*.{query,key,value,gate,up}.weight": ("x", None), "*.{out,down}.weight": (None, "x")}

    def body(mesh):
        whole = Llama(Config(32, 16, 24, 4, 1))
        model = hd.shard_module(copy.deepcopy(whole), mesh, split if layout == "tensor" else {})
        planned = []
        for length in [*range(34, 46), 36]:
            tokens = torch.randint(32, (2, length))
            placements = ("x" if layout == "data" else None, None)
            before = hd.replay_stats().plans
            loss = next_token_loss(model, hd.distribute_tensor(tokens, mesh, placements))
            loss.backward()
            model.zero_grad()
            torch.testing.assert_close(loss.full_tensor(), next_token_loss(whole, tokens))
            planned.append(hd.replay_stats().plans - before)
        return planned[3:]

    assert hd.simulate(body, x=2) == [[0] * 10] * 2


def test_sizes_that_outlive_their_trace_record_nothing():
    trace = Trace()
    a, b = trace.input(0, 6), trace.input(1, 3)
    doubled = 2 * b
    assert a == doubled and trace.program
    trace.close()
    assert a != doubled and {a: 1, doubled: 2}[doubled] == 2 and not trace.program
