"""Placements, `Layout` and shard geometry. Nothing here needs ranks."""

import itertools
import pickle

import pytest
import torch
from expecttest import assert_expected_inline
from hypothesis import given
from hypothesis import strategies as st

import hyper_dtensor as hd
from hyper_dtensor import Layout, Partial, Replicate, Shard
from hyper_dtensor.layout.convert import placements_of
from hyper_dtensor.layout.reshape import regroup
from layouts import described, held, quickly, random_spec
from twins import refusal

MESH = Layout((2, 4, 8), ("dp", "sp", "tp"))


def test_layout_names_axes_per_dim():
    layout = MESH(("tp", "dp"), None, "sp")
    assert layout.alias_tensor_map == (("tp", "dp"), "None", "sp")
    assert layout.tensor_map == ((0, 2), -1, 1)
    assert layout.placements == (Shard(0, order=1), Shard(2), Shard(0))
    assert MESH("dp", None) == MESH("dp", "None") != MESH(None, "dp")
    assert len({MESH("dp"), MESH("dp"), pickle.loads(pickle.dumps(MESH("dp")))}) == 1
    assert eval(repr(layout)) == layout
    with pytest.raises(AttributeError):
        layout.placements = ()


@pytest.mark.parametrize(
    ("size", "placements", "parts"),
    [
        (10, [Shard(0)], "012 345 67 89"),
        (2, [Shard(0)], "0 1 - -"),
        (5, [Shard(0, split="ceil")], "01 23 4 -"),
        (5, [Shard(-1, sizes=[0, 3, 0, 2])], "- 012 - 34"),
        (10, [Shard(0, blocks=2)], "0156 27 38 49"),
        (5, [("a", "b")], "01 2 3 4"),
        (5, [("b", "a")], "01 3 2 4"),
        (6, [Shard(0, sizes=[1, 5]), Shard(0, split="ceil")], "0 - 123 45"),
        (8, [Shard(0, blocks=2), Shard(0)], "01 45 23 67"),
    ],
)
def test_who_holds_what(size, placements, parts):
    mesh_shape = (4,) if len(placements) == 1 and isinstance(placements[0], Shard) else (2, 2)
    spec = described(mesh_shape, [size], placements)
    found = [held(spec.dims, c).tolist() for c in spec.mesh.line(spec.mesh.axes)]
    assert " ".join("".join(map(str, part)) or "-" for part in found) == parts


def test_torchs_placements_keep_their_meaning():
    from torch.distributed import tensor

    theirs = described((4, 2, 2), [5], [tensor.Shard(0), tensor.Partial("max"), tensor.Replicate()])
    assert placements_of(theirs) == (Shard(0, "ceil"), Partial("max"), Replicate())


@pytest.mark.parametrize(("size", "count"), [*itertools.product([0, 1, 5, 8, 9], [1, 4])])
def test_ceil_geometry_is_torch_chunks(size, count):
    chunks = torch.arange(size).chunk(count) if size else ()
    for rank in range(count):
        found = hd.compute_local_shape_and_global_offset_by_ceil_chunk((3, size), -1, count, rank)
        length, start = (len(chunks[rank]), chunks[rank][0]) if rank < len(chunks) else (0, size)
        assert found == ((3, length), (0, start))


def test_specs_print_their_factors():
    specs = [
        described((2, 2), [8, 6], [Shard(0), Partial()]),
        described((2, 2), [5], [("b", "a")]),
        described((2, 2), [12, 5], [Shard(0, blocks=3), Shard(1, sizes=[1, 4])]),
        described((2, 2), [], [Partial("max"), Replicate()]),
    ]
    assert_expected_inline(
        "\n".join(map(repr, specs)),
        """\
f32[8@a, 6] +b
f32[5@b@a]
f32[(3 4@a), 5@b{1,4}]
f32[] max(a)""",
    )


@quickly(200)
@given(st.randoms(use_true_random=True))
def test_shards_tile_the_tensor(rng):
    spec = random_spec(rng)
    parts = [held(spec.dims, c).flatten() for c in spec.mesh.line(spec.sharded_axes)]
    assert torch.cat(parts).sort().values.tolist() == list(range(spec.numel))
    assert max(map(len, parts)) * 4 == spec.largest_nbytes


@quickly(300)
@given(st.randoms(use_true_random=True))
def test_regrouping_moves_no_element(rng):
    spec = random_spec(rng)
    flat = regroup(spec.dims, [spec.numel])
    assert flat is not None
    rows = rng.choice([n for n in range(1, spec.numel + 2) if spec.numel % n == 0])
    back, other = regroup(flat, spec.shape), regroup(flat, [rows, spec.numel // rows])
    for dims in filter(None, (flat, back, other)):
        told = described(spec.mesh.shape, held(dims, None).shape, placements_of(spec.placed(dims)))
        for c in spec.mesh.line(spec.mesh.axes):
            mine = held(spec.dims, c).flatten().tolist()
            assert held(dims, c).flatten().tolist() == held(told.dims, c).flatten().tolist() == mine
    assert back is not None or spec.ndim == 0


def test_bad_input_is_named():
    ceil_chunk = hd.compute_local_shape_and_global_offset_by_ceil_chunk
    misuses = [
        lambda: Layout((2, 0), ("a", "b")),
        lambda: Layout((2, 2), ("a",)),
        lambda: Layout((2, 2), "ab"),
        lambda: Layout((2, 2), ("a", "a")),
        lambda: Layout((2,), ("None",)),
        lambda: Layout((2,), ("a",), [1, 1]),
        lambda: MESH("dp", "dp"),
        lambda: MESH("pp"),
        lambda: MESH(Shard(0)),
        lambda: Shard(0, "floor"),
        lambda: Shard(0, sizes=[2, -1]),
        lambda: Shard(0, "ceil", [2, 1]),
        lambda: Shard(0, blocks=0),
        lambda: Partial("mean"),
        lambda: ceil_chunk((4,), 1, 2, 0),
        lambda: ceil_chunk((4,), 0, 0, 0),
        lambda: ceil_chunk((4,), 0, 2, 2),
        lambda: ceil_chunk((-4,), 0, 2, 0),
    ]
    misuses += [
        lambda placements=placements: described((2, 2), [4, 6], placements)
        for placements in (
            "a",
            Shard(0),
            [Shard(0)],
            ["a"],
            [Shard(0), "b"],
            [Shard(2), Replicate()],
            [Partial(), Partial("max")],
            [Shard(0, sizes=[1, 2]), Replicate()],
            [Shard(0, sizes=[1, 2, 1]), Replicate()],
            [Shard(0, blocks=3), Replicate()],
            MESH("dp", None),
            Layout((2, 2), ("a", "b"))("a"),
        )
    ]
    messages = map(refusal, misuses)
    assert_expected_inline(
        "\n".join(messages),
        """\
mesh_shape: sizes must be positive integers, not (2, 0)
alias_name: 1 names for 2 mesh axes
alias_name must be a sequence of names, not 'ab'
alias_name: "a" names two mesh axes
alias_name: 'None' can't name a mesh axis
rank_list must hold 2 different ranks, not (1, 1)
placements uses mesh axis 'dp' twice: ('dp', 'dp')
placements: 'pp' is not a mesh axis of ('dp', 'sp', 'tp')
a Layout is called with axis names, not placements: (Shard(0),)
Shard: split must be "balanced" or "ceil", not 'floor'
Shard: sizes needs one size >= 0 per rank, not (2, -1)
Shard: give either split or sizes
Shard: blocks must be positive, not 0
Partial: reduce_op must be one of ('sum', 'avg', 'max', 'min', 'product'), not 'mean'
shard_dim: 1 is out of range for a 1-d tensor
shard_count must be positive, not 0
shard_rank: 2 is not one of 2 shards
global_shape: sizes must be integers >= 0, not (-4,)
placements must be a Layout, or a sequence of placements or axis names, not 'a'
placements must be a Layout, or a sequence of placements or axis names, not Shard(0)
placements has 1 entries, but the mesh has 2 axes ('a', 'b')
placements names axes for 1 dims, but the tensor has 2: ['a']
placements mixes placements with axis names: [Shard(0), 'b']
placements: the dim of Shard(2) is out of range for a 2-d tensor
placements mixes reductions that don't commute: ['max', 'sum']
placements: the sizes of Shard(0, sizes=[1, 2]) must add up to 4
placements: Shard(0, sizes=[1, 2, 1]) needs one size for each of 2 ranks
placements: Shard(0, blocks=3) doesn't divide a dim of size 4
placements: Layout((2, 4, 8), ('dp', 'sp', 'tp'))('dp', 'None') is not on Mesh(a=2, b=2)
placements: Layout((2, 2), ('a', 'b'))('a') is for 1 dims, not 2""",
    )
    with pytest.raises(TypeError, match="dim takes integers"):
        Shard("dp")
