"""Caches are bounded, memory stays flat, threads are safe, and limits are refused at once."""

import gc
import importlib
import itertools
import pkgutil
import resource
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hyper_dtensor as hd
from hyper_dtensor.layout import spec
from hyper_dtensor.runtime import dispatch, native
from hyper_dtensor.runtime.handlers.rng import agreement
from hyper_dtensor.runtime.observe import observers
from messages import placed

# A cache without a size may only be keyed by what is finite anyway: ops, and their names.
FINITE_KEYS = {"Op", "Schema"}
FINITE_CACHES = {"hyper_dtensor.rules.registry._parsed"}


def function_caches():
    for module in pkgutil.walk_packages(hd.__path__, "hyper_dtensor."):
        if not module.name.endswith("__main__"):
            for value in vars(importlib.import_module(module.name)).values():
                if hasattr(type(value), "cache_info") and value.__module__ == module.name:
                    yield value


def clear_sized_caches():
    for cache in function_caches():
        if cache.cache_info().maxsize and not cache.__module__.startswith("hyper_dtensor.comm"):
            cache.cache_clear()


@pytest.fixture
def tiny_caches(monkeypatch):
    dispatch.forget_plans()
    monkeypatch.setattr(dispatch, "MAX_PLANS", 3)
    monkeypatch.setattr(native, "MAX_RECIPES", 3)


def test_every_function_cache_has_a_size_or_finite_keys():
    caches = list(function_caches())
    assert len(caches) > 5
    for cache in caches:
        name = f"{cache.__module__}.{cache.__name__}"
        keys = {kind for arg, kind in cache.__annotations__.items() if arg != "return"}
        assert cache.cache_info().maxsize or keys <= FINITE_KEYS or name in FINITE_CACHES, name


def program(mesh, between=lambda: None):
    """Ops of many kinds, whose layouts and collectives the planner has to choose."""
    torch.manual_seed(0)
    x, w = placed(mesh, (6, 4), "dp", "tp"), placed(mesh, (4, 4), "dp", None).requires_grad_()
    layouts = []
    with hd.explain() as report:
        for _ in range(2):
            y = x
            for op in (lambda t: t @ w, torch.tanh, lambda t: t.view(3, 8).softmax(0), torch.exp):
                y = op(y)
                layouts.append(y.placements)
                between()
            y.cumsum(1).sum().backward()
    moved = [(c.kind, c.axis, c.nbytes) for c in report.collectives]
    return layouts, moved, w.grad.to_local().tolist()


def test_eviction_changes_no_decision(request):
    wanted = hd.simulate(program)
    request.getfixturevalue("tiny_caches")
    assert hd.simulate(program) == wanted
    assert len(dispatch._plans) <= 3


@pytest.mark.promise
def test_one_rank_alone_may_forget_everything(gloo):
    def body(mesh):
        def forget():
            if mesh.get_rank() == 1:
                dispatch.forget_plans()
                clear_sized_caches()
                gc.collect()

        return program(mesh), program(mesh, forget)

    for wanted, found in gloo(body):
        assert found == wanted


def test_scalars_share_their_plans():
    def body(mesh):
        x = placed(mesh, 4, "dp")
        for i in range(1, 1000):
            if i == 3:
                before = hd.replay_stats().plans
            (x * (i / 7) + i).clamp(min=-i).add_(x, alpha=i + 0.5).fill_(i)
        return hd.replay_stats().plans - before

    assert hd.simulate(body, dp=1) == [0]


def test_evicted_plans_leave_no_layouts_behind(tiny_caches):
    def body(mesh):
        for size in range(100, 200):
            (placed(mesh, size, "dp") + 1).sum().item()

    def count():
        clear_sized_caches()
        gc.collect()
        return len(spec._interned)

    before = count()
    hd.simulate(body, dp=2)
    assert count() < before + 20


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(4, 8), nn.LayerNorm(4), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(F.dropout(self.up(self.norm(x)).relu(), 0.1))


def trainer(mesh):
    plan = {"up.weight": ("tp", None), "up.bias": ("tp",), "down.weight": (None, "tp")}
    model = hd.shard_module(Network(), mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step(number):
        optimizer.param_groups[0]["lr"] = 1e-3 / (1 + number)
        output = model(placed(mesh, (6, 4), "dp", None))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        return output

    return step


def test_tensors_are_freed_without_the_cycle_collector():
    steps = hd.simulate(lambda mesh: (step := trainer(mesh), step(0))[0])

    def body(mesh):
        for number in range(1, 3):
            output = weakref.ref(steps[mesh.get_rank()](number))
            assert output() is None
        with hd.explain(), hd.check():
            x = placed(mesh, (6, 4), "dp", "tp")
            x.view(3, 8).add_(1).sum(0).exp()

    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        hd.simulate(body)
        gc.collect()
        assert not [each for each in gc.garbage if issubclass(type(each), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def growth(work, warm_up, count):
    """How many Python blocks and bytes of memory `count` more calls add."""

    def measure():
        gc.collect()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return sys.getallocatedblocks(), peak * (1 if sys.platform == "darwin" else 1024)

    for i in range(warm_up):
        work(i)
    before = measure()
    for i in range(warm_up, warm_up + count):
        work(i)
    return [after - start for after, start in zip(measure(), before, strict=True)]


def shapes(mesh):
    def work(i):  # each size is new, but if they kept growing, freed memory could never serve them
        size = 1000 + i * 7919 % 160_000
        x = hd.empty(size, device_mesh=mesh, placements=("dp",), dtype=torch.uint8).zero_()
        if i % 8 == 0:
            x.full_tensor()

    # Native replay empties its cache when that is full, so both readings are at one fill level.
    return growth(work, 40_000, 7 * native.MAX_RECIPES)


def scalars(mesh):
    x = placed(mesh, 4, "dp")
    return growth(lambda i: (x * (i / 7)).add(i).roll(i % 3).new_full((), i), 1000, 100_000)


def steps(mesh):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(agreement, "_MAX_DRAWS", 100)  # so that the warm-up fills their record
        return growth(trainer(mesh), 200, 10_000)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("body", [shapes, scalars, steps])
def test_memory_is_flat(gloo, body):
    """A leak of one object per call would be at least 10,000 blocks."""
    for blocks, nbytes in gloo(body, dp=2, tp=1, timeout=1700):
        assert blocks < 5000 and nbytes < 16 * 2**20, (blocks, nbytes)


def test_threads_plan_evict_and_run_backward_at_once(tiny_caches):
    def loss(x, w):
        return (x.tanh() * w).t().contiguous().exp()

    def work(x):
        w = torch.full_like(x, 0.5).requires_grad_()
        for _ in range(4):
            result = loss(x, w)
            result.backward(torch.ones_like(result))
        return result.detach(), w.grad

    def body(mesh):
        sizes = itertools.islice(itertools.cycle([3, 4, 5]), 8)
        inputs = [placed(mesh, (size, 4), "dp", None) for size in sizes]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(work, inputs))
        for x, found in zip(inputs, results, strict=True):
            torch.testing.assert_close([t.full_tensor() for t in found], work(x.full_tensor()))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        hd.simulate(body, dp=2)
    finally:
        sys.setswitchinterval(interval)


def test_threads_communicate_over_different_axes(gloo):
    def body(mesh):
        values = {axis: placed(mesh, 6, axis) for axis in ("dp", "tp")}
        wanted = {axis: x.full_tensor().sum().item() for axis, x in values.items()}

        def work(axis):
            return [(values[axis] * i).sum().item() for i in range(1, 30)]

        with ThreadPoolExecutor(2) as pool:
            for axis, found in zip(values, pool.map(work, values), strict=True):
                assert found == pytest.approx([wanted[axis] * i for i in range(1, 30)], abs=1e-4)

    gloo(body)


def test_a_tool_watches_only_its_own_thread():
    with hd.strict(), ThreadPoolExecutor(1) as pool:
        assert observers.active() and not pool.submit(observers.active).result()


def test_limits():
    names = [f"axis{i}" for i in range(9)]
    layout = hd.Layout([2] * 8, names[:8])
    x = ((2,) * 32, layout(*names[:8], *[None] * 24))
    assert hd.infer(torch.add, x, x).outputs == (x[1],)
    with pytest.raises(hd.ShardingError, match="1 to 8 axes"):
        hd.Layout([2] * 9, names)
    with pytest.raises(hd.ShardingError, match="at most 32 dims"):
        layout(*[None] * 33)
    with pytest.raises(hd.ShardingError, match="1000"):
        hd.register_rule(torch.ops.aten.neg, "* -> *".ljust(1001))
