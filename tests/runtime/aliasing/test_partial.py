"""A pending reduction is invisible, and is paid for once."""

import pytest
import torch

import hyper_dtensor as hd
from hyper_dtensor import Partial, Replicate, Shard
from hyper_dtensor.layout.placement import REDUCE_OPS
from twins import like_one_device, numbers, put

each_kind = pytest.mark.parametrize("kind", REDUCE_OPS)


@each_kind
@like_one_device(x=3)
def test_reading(kind):
    x, y = put(numbers(4, 3), [Partial(kind)]), put(numbers(4, 3, seed=1), [Partial()])
    yield x + 7, 7 - x, x + y, x * y, x * -2, x / 4, 1 / (x + 0.5), -x, x + numbers(3)
    yield (x / 2).long(), x.bool(), x.half(), x > 0, x == y, x.norm(), x.sum(), x.amax(0), x.t() @ y
    yield (
        torch.cat([x, y, numbers(1, 3)]),
        torch.ones_like(x),
        torch.nn.functional.pad(x, (1, 1), value=2),
    )
    yield x.tolist(), f"{x[1, 1]:.2f}"


@each_kind
@like_one_device(x=3)
def test_writing(kind):
    x = put(numbers(4, 3), [Partial(kind)])
    yield x.add_(2)
    yield x.clamp_(0, 3)
    yield x.mul_(-2)
    yield x.masked_fill_(x == 0, 5)
    yield x[1:3].fill_(4), x
    yield x.add_(put(numbers(4, 3), [Shard(0)]))
    yield x.copy_(put(numbers(4, 3), [Partial()]))
    yield x.zero_()


@pytest.mark.parametrize("layout", [[Partial(), Replicate()], [Partial(), Partial()]])
@like_one_device(a=2, b=2)
def test_a_total_that_an_op_reads_ends_with_its_own_write(layout):
    y = put(numbers(2, 2, seed=1), [Replicate(), Replicate()])
    for write in [
        lambda x: x.mul_(x),
        lambda x: x.div_(x),
        lambda x: x.mul_(x).mul_(x),
        lambda x: x.addcmul_(x, y),
        lambda x: x.addcmul_(y, x),
        lambda x: x.lerp_(y, x),
        lambda x: torch.mul(x, x, out=x),
        lambda x: torch.exp(x, out=x),
        lambda x: torch._foreach_mul_([x], [x]),
    ]:
        x = put(numbers(2, 2) + 9, layout).clone()  # which has no alias yet
        write(x)
        yield x


@each_kind
@like_one_device(x=3)
def test_nan_and_infinity(kind):
    x = put(torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 2]), [Partial(kind)])
    yield x, x * 0, x * torch.inf, x + torch.inf, x.isnan(), x.max(), x.clone().mul_(torch.inf)
    y = put(torch.tensor([-1.0, 2.0]), [Partial(kind)])
    yield y / 0, y * torch.tensor([torch.inf, 0]), y / torch.zeros(2)


@like_one_device(x=2)
def test_terms_are_not_cast_on_their_own():
    total = put(torch.tensor([[7e4, 0.6], [-7e4, 0.6]]), ("x", None)).sum(0)
    yield total.half(), total.int(), torch.zeros(2).int().copy_(total)
    wrapped = put(torch.tensor([200, 100], dtype=torch.uint8), ("x",)).sum(dtype=torch.uint8)
    yield wrapped.long(), wrapped / 2, wrapped + torch.ones(1)


def test_a_reduction_is_remembered_until_a_write():
    def body(mesh):
        x = hd.distribute_tensor(numbers(4, 6), mesh, [Partial(), Replicate()])
        view = x.t()[1:]
        x.abs()
        with hd.strict():
            x.exp(), view.exp(), x.detach().tolist()
        view.mul_(2)
        with hd.strict(), pytest.raises(hd.ShardingError):
            x.exp()

    hd.simulate(body)


def test_one_rank_may_read_the_loss_after_backward(ranks):
    def body(mesh):
        x = hd.distribute_tensor(numbers(5, 3).requires_grad_(), mesh, ("dp", "tp"))
        loss = x.square().sum()
        loss.backward()
        return (
            (loss.item(), f"{loss:.1f}", "value=" in repr(loss)) if mesh.get_rank() == 0 else None
        )

    total = numbers(5, 3).square().sum().item()
    assert ranks(body)[0] == (total, f"{total:.1f}", True)
