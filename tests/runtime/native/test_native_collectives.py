"""Native replay runs plans that communicate, and nothing that watches collectives can tell."""

import pytest
import torch
import torch.nn.functional as F

import hyper_dtensor as hd
from harness import assert_like_one_device
from hyper_dtensor.comm.meshes import current_world
from hyper_dtensor.runtime.collectives import launch

ROWS, COLUMNS, WHOLE = ("x", None), (None, "x"), (None, None)
IDS = torch.tensor([[0, 6, 3], [3, 2, 5]])

pytestmark = pytest.mark.native


def into(x, placements):
    return x.redistribute(None, placements) if isinstance(x, hd.ShardedTensor) else x


# The layouts of `x` and `w`, and a function of them.
PROGRAMS = {
    "all_reduce": (COLUMNS, ROWS, lambda x, w: (x @ w).relu()),
    "remembered": (COLUMNS, ROWS, lambda x, w: [f(y) for y in [x @ w] for f in (abs, torch.sin)]),
    "all_gather": (ROWS, COLUMNS, lambda x, w: x @ w),
    "all_to_all": (ROWS, COLUMNS, lambda x, w: x + w),
    "reduce_scatter": (COLUMNS, ROWS, lambda x, w: (x @ w) * w),
    "copies": (ROWS, COLUMNS, lambda x, w: (into(x, COLUMNS), into(w, WHOLE), into(w.t(), WHOLE))),
    "copy of a sum": (COLUMNS, ROWS, lambda x, w: (into(x @ w, COLUMNS), into(x @ w, WHOLE))),
    "embedding": (ROWS, WHOLE, lambda x, w: F.embedding(IDS, x).relu()),
    "lookups": (COLUMNS, WHOLE, lambda x, w: (x.gather(1, IDS), x.index_select(1, IDS[0].int()))),
    "loss": (COLUMNS, WHOLE, lambda x, w: F.nll_loss(x[:6], IDS.view(-1), reduction="none")),
    "mean loss": (ROWS, WHOLE, lambda x, w: F.nll_loss(x[:6], IDS.view(-1), ignore_index=3)),
    "weighted mean": (ROWS, WHOLE, lambda x, w: F.nll_loss(x[:6], IDS.view(-1), w[0].detach() + 9)),
    "mean over classes": (COLUMNS, WHOLE, lambda x, w: F.nll_loss(x[:6], IDS.view(-1))),
    "ignored class": (
        COLUMNS,
        WHOLE,
        lambda x, w: F.nll_loss(x[:6], IDS.view(-1), ignore_index=3, reduction="none"),
    ),
}


def operands(mesh, name, size):
    return [hd.randn(size, size, device_mesh=mesh, placements=p) for p in PROGRAMS[name][:2]]


@pytest.mark.parametrize("size", [7, pytest.param(8, marks=pytest.mark.slow)])
def test_warm_collectives_give_one_devices_results(ranks, size):
    def body(mesh):
        for first, second, program in PROGRAMS.values():
            for _ in range(2):
                x, w = torch.randn(2, size, size)
                assert_like_one_device(program, mesh, (x, first), (w, second))

    ranks(body, x=4)


@pytest.mark.parametrize("name", PROGRAMS)
def test_warm_collectives_do_not_enter_python(name, monkeypatch):
    def body(mesh):
        x, w = operands(mesh, name, 7)
        PROGRAMS[name][2](x, w)

    hd.simulate(body, x=2)
    monkeypatch.setattr(launch, "start", None)
    before = hd.replay_stats().misses
    hd.simulate(lambda mesh: operands(mesh, name, 7), x=2)
    between = hd.replay_stats().misses
    hd.simulate(body, x=2)
    assert hd.replay_stats().misses - between == between - before


@pytest.mark.parametrize("name", ["remembered", "all_gather", "copies", "mean loss"])
def test_one_rank_alone_may_explain_warm_collectives(name):
    def body(mesh):
        x, w = operands(mesh, name, 8)
        with hd.explain() as cold:
            PROGRAMS[name][2](x, w)
        PROGRAMS[name][2](x, w)
        if mesh.get_rank():
            PROGRAMS[name][2](x, w)
            return
        with hd.explain() as warm:
            PROGRAMS[name][2](x, w)
        assert [c.kind for c in warm.collectives] == [c.kind for c in cold.collectives] != []

    hd.simulate(body, x=2)


def test_a_reduction_that_native_code_remembered_ends_with_the_next_write():
    def program(x, w):
        y = x @ w
        seen = [y.sin(), y[1:].cos()]
        y[2:].mul_(2)
        return [*seen, y.sin()]

    def body(mesh):
        for _ in range(3):
            x, w = torch.randn(2, 4, 4)
            assert_like_one_device(program, mesh, (x, COLUMNS), (w, ROWS))

    hd.simulate(body, x=2)


def test_a_warm_copy_shares_no_memory():
    def body(mesh):
        for _ in range(3):
            x = hd.ones(4, 4, device_mesh=mesh)
            total = hd.ones(4, 4, device_mesh=mesh, placements=ROWS).sum(0)
            total.abs()
            x.redistribute(mesh, ROWS).zero_(), total.redistribute(mesh, (None,)).zero_()
            assert (x.sum().item(), total.tolist()) == (16, [4] * 4)

    hd.simulate(body, x=2)


@pytest.mark.parametrize("bad", [-1, 8, 2**62])
def test_a_bad_index_in_a_warm_lookup_raises_on_every_rank(bad):
    def body(mesh):
        x = hd.ones(8, 8, device_mesh=mesh, placements=ROWS)
        uses = [lambda i: F.embedding(i, x), lambda i: F.nll_loss(x.t()[:1], i, reduction="sum")]
        for use in uses:
            use(torch.tensor([7])), use(torch.tensor([0]))
            with pytest.raises(IndexError):
                use(torch.tensor([bad]))

    hd.simulate(body, x=2)


def count_warm_collectives(mesh):
    x, w = operands(mesh, "all_reduce", 8)
    counts = current_world()._detector.counts
    (x @ w).relu(), x.redistribute(mesh, WHOLE)
    before, misses = sum(counts.values()), hd.replay_stats().misses
    (x @ w).relu(), x.redistribute(mesh, WHOLE)
    return sum(counts.values()) - before, hd.replay_stats().misses - misses


def test_warm_collectives_are_counted_for_the_report_of_missing_ranks(gloo):
    assert gloo(count_warm_collectives, x=4) == [(2, 0)] * 4
