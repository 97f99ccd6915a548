"""Ops that change a tensor's geometry in place keep its views' gradients right."""

import pytest
import torch

import hyper_dtensor as hd
from twins import like_one_device, numbers, put, refusal

CHANGES = {
    "t_": lambda x: x.t_(),
    "swapaxes_": lambda x: x.swapaxes_(1, 0),
    "unsqueeze_": lambda x: x.unsqueeze_(0),
    "as_strided_": lambda x: x.as_strided_((2, 3), (1, 3)),
}


def weighted(x):
    return (x * torch.arange(x.numel()).view(x.shape)).sum()


@pytest.mark.parametrize("writes", [None, "base", "view"])
@pytest.mark.parametrize("changed", ["base", "view"])
@pytest.mark.parametrize("change", CHANGES)
@like_one_device(x=2)
def test_gradients_pass_through_earlier_views(change, changed, writes):
    leaf = put(numbers(3, 3), ("x", None)).requires_grad_()
    base = leaf * 1
    both = {"base": base, "view": base[:, :2]}
    assert CHANGES[change](both[changed]) is both[changed]
    if writes:
        both[writes][0].mul_(2)
    (weighted(both["base"]) + weighted(both["view"])).backward()
    yield both, leaf.grad


@like_one_device(x=2)
def test_a_changed_tensor_keeps_its_hooks_and_attributes():
    leaf, seen = put(numbers(3, 4), ("x", None)).requires_grad_(), []
    x = leaf * 1
    column, x.note = x[:, 0], "kept"
    x.register_hook(seen.append)
    x.t_()
    (weighted(x) + column.sum()).backward()
    yield x.note, seen[0].contiguous(), leaf.grad


@like_one_device(x=2)
def test_autograd_refuses_what_it_refuses_on_one_device():
    leaf = put(numbers(3, 3), ("x", None)).requires_grad_()
    x = leaf.exp()
    for view in (leaf[:2], x.chunk(2)[0]):
        with pytest.raises(RuntimeError, match="view"):
            view.t_()
    with pytest.raises(IndexError):
        x[:2].unsqueeze_(5)
    yield torch.autograd.grad(x.sum(), leaf, retain_graph=True)
    x[:2].t_()
    with pytest.raises(RuntimeError, match="modified"):
        x.sum().backward()


@like_one_device(x=2)
def test_a_changed_view_of_a_constant_takes_a_gradient_later():
    leaf, base = put(numbers(3), ("x",)).requires_grad_(), put(numbers(3, 3), ("x", None))
    base[:2].t_()[:, 0].add_(leaf)
    weighted(base).backward()
    yield base, leaf.grad


@like_one_device(x=2)
def test_a_changed_view_follows_a_base_that_becomes_a_leaf():
    base = put(numbers(3, 3), ("x", None))
    view = base[:2].t_()
    base.requires_grad_()
    weighted(view).backward()
    yield view, base.grad


@like_one_device(x=2)
def test_a_changed_tensor_without_views_becomes_a_leaf():
    source = put(numbers(3, 3), ("x", None))
    x = source.detach().unsqueeze_(0).requires_grad_()
    weighted(x).backward()
    yield x.grad


@pytest.mark.parametrize("change", [*CHANGES.values(), lambda x: x.resize_(9)])
def test_a_constant_that_changed_under_its_views_is_kept_from_autograd(change):
    def body(mesh):
        x = hd.ones(3, 3, device_mesh=mesh, placements=("x", None))
        column, weight = x[:, 0], torch.ones((), requires_grad=True)
        change(x)
        for misuse in (x.requires_grad_, lambda: x.mul_(weight), lambda: column.mul_(weight)):
            assert "changed in place" in refusal(misuse)
        assert (x.requires_grad, column.add_(1).tolist()) == (False, [2, 2, 2])
        x.clone().mul_(weight).sum().backward()

    hd.simulate(body, x=2)


def test_a_base_that_cannot_become_a_view_is_not_changed_under_its_views():
    def body(mesh):
        leaf = hd.ones(3, 3, device_mesh=mesh, placements=("x", None), requires_grad=True)
        x = leaf * 1
        x.retain_grad()
        columns = leaf[:, 0], x[:, 1]
        assert "changed in place" in refusal(x.t_)
        with torch.no_grad():
            assert "changed in place" in refusal(leaf.t_)
        sum(columns).sum().backward()
        assert leaf.grad.tolist() == [[1, 1, 0]] * 3

    hd.simulate(body, x=2)
