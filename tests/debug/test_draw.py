import re
import sys
import types

import pytest
import torch
from expecttest import assert_expected_inline

import hyper_dtensor as hd
from messages import placed, same_everywhere


def picture(shape, *placements):
    def body(mesh):
        x = placed(mesh, shape, *placements)
        with hd.explain() as report:
            text = str(hd.draw(x, show=False))
        assert not report.collectives
        return text

    return same_everywhere(hd.simulate(body))


def test_uneven_blocks():
    assert_expected_inline(
        picture((5, 4), "dp", "tp"),
        """\
f32[5@dp, 4@tp] on Mesh(dp=2, tp=2)
+------------+--------+--------+
| dim 0 by 1 |  0:2   |  2:4   |
+------------+--------+--------+
| 0:3        | rank 0 | rank 1 |
+------------+--------+--------+
| 3:5        | rank 2 | rank 3 |
+------------+--------+--------+""",
    )


def test_terms_and_empty_shards():
    assert_expected_inline(
        picture(1, hd.Partial(), hd.Shard(0)),
        """\
f32[1@tp] +dp on Mesh(dp=2, tp=2)
+-------+-----------------+
| dim 0 |       0:1       |
+-------+-----------------+
|       | rank 0 + rank 2 |
+-------+-----------------+
Nothing is on ranks 1, 3.""",
    )


def test_only_the_split_dims_of_many_are_drawn():
    assert_expected_inline(
        picture((2, 3, 4, 5), "dp", None, "tp", None),
        """\
f32[2@dp, 3, 4@tp, 5] on Mesh(dp=2, tp=2)
+------------+--------+--------+
| dim 0 by 2 |  0:2   |  2:4   |
+------------+--------+--------+
| 0:1        | rank 0 | rank 1 |
+------------+--------+--------+
| 1:2        | rank 2 | rank 3 |
+------------+--------+--------+""",
    )


def test_a_scalar_and_a_dim_in_many_runs():
    assert "ranks 0-3" in picture(())
    assert picture(4000, hd.Shard(0, blocks=1000), hd.Replicate()).count("rank") == 16


@pytest.mark.parametrize(
    "placements",
    [
        [("dp", "tp")],
        [("tp", "dp")],
        [hd.Shard(0, blocks=3), hd.Replicate()],
        [hd.Shard(0, sizes=[0, 12]), hd.Shard(0, "ceil")],
        [hd.Shard(0), hd.Shard(0, blocks=4)],
    ],
)
def test_the_picture_is_true(placements):
    def body(mesh):
        x = hd.distribute_tensor(torch.arange(12), mesh, placements)
        return x.to_local().tolist(), hd.draw(x, show=False)._repr_html_()

    shards, pages = zip(*hd.simulate(body), strict=True)
    runs, cells = (
        re.findall(r"<th>(\d+):(\d+)", pages[0]),
        re.findall(r">(rank[^<]*)</td", pages[0]),
    )
    for rank, shard in enumerate(shards):
        held = [run for run, cell in zip(runs, cells, strict=True) if str(rank) in cell]
        assert [i for start, stop in held for i in range(int(start), int(stop))] == shard


def test_terminal_and_notebook(capsys, monkeypatch):
    x = hd.simulate(lambda mesh: placed(mesh, 4, "dp"))[0]
    hd.draw(x)
    assert "ranks 2, 3" in capsys.readouterr().out
    shown, shell = [], types.SimpleNamespace(kernel=None)
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=shown.append))
    hd.draw(x)
    assert "<table>" in shown[0]._repr_html_() and not capsys.readouterr().out


def test_a_plain_tensor():
    with pytest.raises(TypeError, match="ShardedTensor"):
        hd.draw(torch.ones(2))
