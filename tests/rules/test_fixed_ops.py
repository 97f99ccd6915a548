"""`expand`, `expand_as`, `chunk`, `outer` and `new_ones` have layouts that programs may rely on."""

import pytest
import torch

import hyper_dtensor as hd
from harness import assert_like_one_device

R, S = hd.Replicate(), hd.Shard


def placements(program, mesh, *inputs):
    """The layouts of the results, which match one device's and need no collective."""

    def strictly(*args):
        with hd.strict():
            return program(*args)

    found = assert_like_one_device(strictly, mesh, *inputs)
    return found.placements if torch.is_tensor(found) else [t.placements for t in found]


def test_expand(ranks):
    def body(mesh):
        x, other = (torch.randn(5, 1, 3), ("dp", None, "tp")), torch.randn(2, 5, 4, 3)
        assert placements(lambda x: x.expand(2, -1, 4, 3), mesh, x) == (S(1), S(3))
        assert placements(torch.Tensor.expand_as, mesh, x, other) == (S(1), S(3))
        split = (other, ("dp", None, "tp", None))
        assert placements(torch.Tensor.expand_as, mesh, x, split) == (S(1), S(3))
        one = (torch.randn(5, 1), ("dp", "tp"))
        assert placements(lambda x: x.expand(5, 1), mesh, one) == (S(0), S(1))
        with pytest.raises(hd.ShardingError, match="expand"):
            placements(lambda x: x.expand(5, 4), mesh, one)
        assert assert_like_one_device(lambda x: x.expand(5, 4), mesh, one).placements == (S(0), R)

    ranks(body)


@pytest.mark.parametrize(("size", "asked", "given"), [(7, 3, 3), (2, 4, 2), (6, 4, 3), (0, 3, 3)])
def test_chunk(size, asked, given):
    def write_last(x):
        x.chunk(asked, 1)[-1].fill_(7)
        return x

    def body(mesh):
        x = (torch.randn(5, size, 3), ("dp", None, "tp"))
        assert placements(lambda x: x.chunk(asked, 1), mesh, x) == [(S(0), S(2))] * given
        assert placements(write_last, mesh, x) == (S(0), S(2))
        assert_like_one_device(write_last, mesh, (x[0], ("dp", "tp", None)))
        assert_like_one_device(lambda x: x.sum(2).chunk(asked, 1), mesh, x)

    hd.simulate(body)


def test_outer(ranks):
    def body(mesh):
        a, b = torch.randn(50), torch.randn(3)
        assert placements(torch.outer, mesh, (a, ("tp",)), (b, ("dp",))) == (S(1), S(0))
        assert placements(torch.outer, mesh, (a, (("dp", "tp"),)), b) == (S(0), S(0))
        long, short = (a, ("dp",)), (b, ("dp",))
        assert assert_like_one_device(torch.outer, mesh, long, short).placements == (S(0), R)
        assert assert_like_one_device(torch.outer, mesh, short, long).placements == (S(1), R)
        with pytest.raises(hd.ShardingError, match="dp"):
            placements(torch.outer, mesh, long, short)

    ranks(body)


@pytest.mark.parametrize("size", [3, (2, 3), [4, 0], ()])
def test_new_tensors_are_replicated(size):
    def program(x):
        shape = [size] if isinstance(size, int) else size
        made = [x.new_ones(size), x.new_zeros(size, dtype=torch.int8), x.new_full(shape, 2.5)]
        return [*made, x.new_empty(size).zero_(), x.sum(0).new_ones(size)]

    def body(mesh):
        assert placements(program, mesh, (torch.randn(5, 1), ("dp", "tp"))) == [(R, R)] * 5

    hd.simulate(body)
