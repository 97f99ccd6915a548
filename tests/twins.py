"""Run one program on one device and on a mesh, and compare all that it yields.

    @like_one_device(x=3)
    def test_write_through_a_row():
        a = put(numbers(4, 2), ("x", None))
        a[1].zero_()
        yield a

On one device `put` and its kin give plain tensors. A yielded tensor is compared at once: values,
shape, dtype, strides and autograd's view of it. The fuzzer prints its findings in this form.
"""

import contextlib
import contextvars
import functools
import math
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves

import hyper_dtensor as hd
from harness import whole

_mesh = contextvars.ContextVar("mesh", default=None)


def current_mesh():
    """None on one device."""
    return _mesh.get()


@contextlib.contextmanager
def within(mesh):
    token = _mesh.set(mesh)
    try:
        yield
    finally:
        _mesh.reset(token)


def numbers(*shape, dtype=torch.float32, seed=0, odd=False):
    """Small integers, whose sums are exact in any order. With `odd`, a few aren't finite."""
    source = torch.Generator().manual_seed(seed + 7 * math.prod(shape))
    found = torch.randint(-3, 4, shape, generator=source)
    if dtype.is_complex:
        return torch.complex(found.float(), found.flatten().roll(1).view(shape).float()).to(dtype)
    if odd and dtype.is_floating_point:
        specials = torch.tensor([torch.nan, torch.inf, -torch.inf])
        picks = torch.randint(0, 16, shape, generator=source)
        return torch.where(picks < 3, specials[picks % 3], found).to(dtype)
    return (
        found > 0 if dtype == torch.bool else (found if dtype.is_signed else found.abs()).to(dtype)
    )


def put(tensor, placements, on=None):
    """A sharded copy, on the sub-mesh `on` if given. Every rank holds a real term of a Partial."""
    mesh, copy = current_mesh(), tensor.detach().clone()
    if mesh is not None:
        mesh = mesh[on] if on else mesh
        copy = hd.distribute_tensor(copy, mesh, placements, src_data_rank=None)
        _scramble_terms(copy, mesh)
    return copy.requires_grad_(tensor.requires_grad)


def _scramble_terms(x, mesh):
    """Make the ranks' terms differ, and keep their total."""
    shard = x.to_local()
    for axis, placement in enumerate(x.placements):
        count, here = mesh.size(axis), mesh.get_local_rank(axis)
        if count == 1 or x.dtype == torch.bool or not placement.is_partial():
            continue
        if placement.reduce_op in ("sum", "avg"):
            shard += 1 if here else 1 - count
        elif placement.reduce_op == "product":
            shard *= -1 if here < 2 and x.dtype.is_signed else 1
        elif x.dtype.is_signed and here != count - 1:
            shard += 1 if placement.reduce_op == "min" else -1


def move(x, placements):
    """A differentiable copy in another layout."""
    if not isinstance(x, hd.ShardedTensor):
        return x.clone(memory_format=torch.contiguous_format)
    moved = x.contiguous().redistribute(current_mesh(), placements)
    return moved.clone() if moved is x else moved


def gather(x):
    """A differentiable plain copy."""
    return whole(x).clone(memory_format=torch.contiguous_format)


def shard(x):
    """The memory of `x` on this rank, for writes that mean the same on every part."""
    return x.detach().to_local() if isinstance(x, hd.ShardedTensor) else x.data


def refusal(misuse, kind=hd.ShardingError):
    """The message with which `misuse()` raises."""
    with pytest.raises(kind) as caught:
        misuse()
    return str(caught.value)


def facts(x):
    """All that is compared of a tensor but its values. Reading it never communicates."""
    steps = [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]
    return f"{x.dtype} {list(x.shape)} strides={steps} grad={x.requires_grad} leaf={x.is_leaf}"


def _observe(value):
    if not isinstance(value, torch.Tensor):
        return None, value
    return facts(value), whole(value.detach()).resolve_conj().resolve_neg().clone()


def _observations(program):
    torch.default_generator.manual_seed(0)
    running = program()
    for value in running:
        for leaf in tree_leaves(value):
            yield running.gi_frame.f_lineno, *_observe(leaf)
    yield "the end", None, torch.rand(1)  # the generator must be where one device leaves it


def record(program):
    """What `program` yields on one device."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return list(_observations(program))


def compare(program, expected, mesh, runs=2):
    """The second run finds its plans in the cache."""
    with within(mesh):
        for run in range(runs):
            for (line, *want), (_, *got) in zip(expected, _observations(program), strict=True):
                _assert_same(got, want, f"line {line}, run {run}")


def _assert_same(got, want, where):
    assert got[0] == want[0], f"{where}: {got[0]}, not {want[0]}"
    got, want = got[1], want[1]
    if not isinstance(want, torch.Tensor | float | complex):
        assert (type(got), got) == (type(want), want), f"{where}: {got!r}, not {want!r}"
    elif not (torch.is_tensor(want) and torch.equal(got, want)):
        is_exact = torch.is_tensor(want) and not (want.is_floating_point() or want.is_complex())
        coarse = 2e-2 if torch.is_tensor(want) and want.itemsize <= 2 else 1e-4
        slack = 0 if is_exact else coarse
        options = {"equal_nan": True, "msg": lambda _: f"{where}:\n{got}\nnot\n{want}"}
        torch.testing.assert_close(got, want, rtol=slack, atol=slack, **options)


def check(program, ranks=hd.simulate, **axes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        ranks(functools.partial(compare, program, record(program)), **axes)


def like_one_device(**axes):
    """Make a test of a program. Its parameters are the test's."""

    def decorate(program):
        @functools.wraps(program)
        def test(**parameters):
            check(functools.partial(program, **parameters), **axes)

        return test

    return decorate
