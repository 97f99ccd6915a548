"""Autograd keeps the total of a Partial that an op has reduced, and lets go of its term."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hyper_dtensor as hd


def operands(mesh):
    plain = [torch.randn(size).double().requires_grad_() for size in ((128, 4), (4, 128))]
    pairs = zip(plain, ((None, "x"), ("x", None)), strict=True)
    return plain, [hd.distribute_tensor(x.detach(), mesh, at).requires_grad_() for x, at in pairs]


def gradients(x, weight):
    y, seen = x @ weight, []
    y.register_hook(seen.append)
    loss = (y.sin() * y * y).mean() + (y[1:] ** 2).mean()
    firsts = torch.autograd.grad(loss, (x, weight), create_graph=True)
    return *firsts, seen[0], *torch.autograd.grad(firsts[0].square().sum(), (x, weight))


def test_gradients_are_one_devices():
    def body(mesh):
        for _ in range(3):
            plain, sharded = operands(mesh)
            for got, wanted in zip(gradients(*sharded), gradients(*plain), strict=True):
                torch.testing.assert_close(got.full_tensor(), wanted)

    hd.simulate(body, x=2)


@pytest.mark.native
def test_the_term_is_freed_with_its_tensor_and_a_write_is_still_noticed():
    def body(mesh):
        _, (x, weight) = operands(mesh)
        for is_warm in (False, True):
            y = x @ weight
            term, loss = StorageWeakRef(y._local.untyped_storage()), (y.sin() + y.cos()).sum()
            assert y.placements == (hd.Partial(),)
            del y
            assert term.expired() or not is_warm
            loss.backward()
        y = x @ weight
        loss = y.sin().sum()
        y.mul_(2)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()

    hd.simulate(body, x=2)
