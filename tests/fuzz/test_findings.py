"""Programs on which the fuzzer once found a difference from one device."""

import pytest
import torch

import hyper_dtensor as hd
from hyper_dtensor import Partial, Replicate, Shard
from twins import like_one_device, numbers, put


@like_one_device(a=3)
def test_resized_out_still_writes_to_its_base():
    x = put(numbers(6, 5), [Shard(1)])
    torch.mul(put(numbers(seed=1), [Partial()]), 2, out=x[2].resize_(0))
    torch.mul(put(numbers(4), [Shard(0)]).double(), 2, out=x[4:, 1].resize_(0))
    yield x


@pytest.mark.parametrize("layout", [("a", None), (None, None)])
@like_one_device(a=2)
def test_resized_out_takes_the_results_strides(layout):
    x = put(numbers(4, 6), layout).t()
    yield torch.mul(x, 2, out=x.new_empty(0)), torch.mul(x, 2, out=x.double().new_empty(0))


@like_one_device(a=2, b=2)
def test_write_with_an_operand_on_a_sub_mesh():
    x = put(numbers(7, 4), ("a", "b"))
    x[put(torch.tensor([5, 6, 3]), ("b",), on="b")] = 9
    yield x


@like_one_device(a=2, b=2)
def test_foreach_write_is_seen_by_a_views_history():
    x = put(numbers(3, 7), ("a", "b"))
    view = x.unsqueeze(1)
    torch._foreach_add_([view], 1)
    x.requires_grad_()
    yield view


@pytest.mark.parametrize(
    ("dtype", "misuse"),
    [
        (torch.bool, lambda x: x @ x.t()),
        (torch.bool, lambda x: x.topk(1)),
        (torch.complex64, lambda x: x.min()),
        (torch.int32, lambda x: x.softmax(0)),
    ],
)
@like_one_device(a=3)
def test_ranks_with_empty_shards_refuse_a_dtype_too(dtype, misuse):
    x = put(numbers(2, 3, dtype=dtype), [Shard(0)])
    with pytest.raises(RuntimeError) as caught:
        misuse(x)
    yield caught.type


@like_one_device(a=3)
def test_stepped_slice_of_blocks_of_one():
    yield put(numbers(2, 3), [Shard(1, blocks=3)])[:, 2::3]


@like_one_device(a=3)
def test_overlapping_windows_order_a_result_as_the_real_kernel_does():
    windows = put(numbers(3, 4), (None, "a")).as_strided([3, 2, 3], [1, 4, 1], 2)
    yield windows - put(numbers(3, 2, 3), ("a", None, None))


@like_one_device(a=2, b=2)
def test_out_is_resized_though_it_is_on_another_part_of_the_mesh():
    out = put(numbers(2, 6, 6), [Shard(1)], "a")
    torch.mul(put(numbers(4), [Shard(0)], "b"), 2, out=out.resize_(0))
    yield out


@like_one_device(a=1, b=2)
def test_views_follow_a_growing_out():
    x = put(numbers(6, 4).t(), [Shard(1, blocks=3), Shard(0, blocks=2)])
    windows = x.unfold(0, 2, 1)
    x.mul_(put(numbers(4, 6), [Shard(0)], "a"))
    torch.mul(windows.clone(), 2, out=x.resize_(0))
    yield x, windows


@pytest.mark.parametrize("widen", [lambda x: x.view(torch.complex64), torch.view_as_complex])
@pytest.mark.parametrize("placement", [Shard(0), Replicate()])
@pytest.mark.parametrize("start", [2, 3])
@like_one_device(a=3)
def test_a_wider_dtype_needs_an_aligned_start(start, placement, widen):
    pair = put(numbers(5), [placement])[start : start + 2].view(1, 2)
    try:
        yield widen(pair)
    except RuntimeError:
        yield "refused"


def test_a_list_of_conjugate_views_can_be_written_though_torch_lacks_that():
    def body(mesh):
        x = hd.full((4,), 1 + 2j, device_mesh=mesh, placements=("a",))
        torch._foreach_add_([x.conj()], 1j)
        assert x.tolist() == [1 + 1j] * 4

    hd.simulate(body, a=3)


@pytest.mark.parametrize("compare", [torch.gt, torch.eq])
@like_one_device(a=3, b=2)
def test_a_comparison_takes_the_memory_order_of_its_plain_first_operand(compare):
    yield compare(numbers(3, 6), put(numbers(6, 3).t(), [Shard(1), Shard(0)]))


def test_an_out_that_is_the_input_but_for_an_idle_stride_is_written():
    def body(mesh):
        x = hd.ones(1, 4, device_mesh=mesh, placements=(None, "a"))
        torch.neg(x, out=x[::3])
        assert x.tolist() == [[-1] * 4]

    hd.simulate(body, a=3)


@like_one_device(a=3)
def test_the_stride_of_a_dim_of_one_orders_a_result():
    yield put(numbers(2, 4, 5), [Shard(2)]).as_strided([3, 4, 1], [2, 0, 3], 1).tanh()


@like_one_device(a=3, b=2)
def test_roll_keeps_channels_last():
    yield put(numbers(3, 2, 3, 5), [Shard(0), Shard(1)]).permute(0, 3, 1, 2).roll(2, 3)


@like_one_device(a=2)
def test_a_loss_per_pixel_is_contiguous_whatever_its_targets():
    targets = put(numbers(2, 2, 2, dtype=torch.int64).abs().permute(2, 1, 0), [Shard(0)])
    yield torch.nn.functional.nll_loss(numbers(2, 4, 2, 2), targets, reduction="none")


@pytest.mark.parametrize(
    "op", [torch.linalg.pinv, lambda x: torch.cholesky_inverse(x + 9 * torch.eye(3))]
)
@like_one_device(a=2)
def test_kernels_conjugate_the_matrices_of_a_split_batch(op):
    yield op(put(numbers(2, 3, 3, dtype=torch.complex128), [Shard(0)]))


@like_one_device(a=2, b=2)
def test_a_negative_dilation_is_refused_also_over_a_split_image():
    image = put(numbers(1, 1, 4, 2), [Shard(1), Shard(0)])
    with pytest.raises(RuntimeError, match="dilation"):
        torch.nn.functional.conv2d(image, numbers(1, 1, 2, 5), dilation=-1)
    yield image


@pytest.mark.parametrize(
    "name", ["max", "min", "amax", "argmax", "median", "mode", "cummax", "sum"]
)
@like_one_device(a=3, b=2)
def test_a_reduction_of_nothing_is_refused_where_one_device_refuses_it(name):
    x = put(numbers(2, 0, 1), [Shard(0, split="ceil"), Shard(1)])
    try:
        yield getattr(x, name)(1)
    except IndexError:
        yield "refused"


@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Partial(), Replicate()])
@like_one_device(a=2)
def test_results_from_overlapping_windows_have_one_devices_strides(placement):
    x = put(numbers(8, 4), [placement])
    for windows in (x.unfold(1, 3, 1), x.unfold(0, 2, 1).unfold(1, 3, 1)):
        yield windows.tanh(), windows.clone(), windows.sort(1)[0], windows.roll(1, 1)
        yield windows.index_fill(1, torch.tensor([0]), 1.0)


@pytest.mark.parametrize("layout", [("a", None), (None, "a"), (None, None)])
@like_one_device(a=2)
def test_overlapping_windows_as_indices_give_one_devices_strides(layout):
    x = put(numbers(10, 6), layout)
    for positions in (torch.arange(6), put(torch.arange(6), ("a",))):
        for windows in (positions.unfold(0, 3, 1), positions.unfold(0, 2, 1).t()):
            yield x[windows], x[:, windows], x[windows, windows]
