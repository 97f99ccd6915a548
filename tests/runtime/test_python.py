"""Python's side of a tensor: values, conversions, copies and pickles."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn

import hyper_dtensor as hd
from twins import like_one_device, numbers, put


@like_one_device()
def test_python_values():
    x = put(numbers(5, 3), ("dp", "tp"))
    total, count = x.sum(), (x > 1).sum()
    yield total.item(), float(total), int(total), complex(total), bool(total), x[4:, 2:].item()
    yield f"{total:.2f}", f"{total}", list(range(count)), len(x), 2 in x, 9 in x
    yield x.tolist(), x.numpy().tolist(), np.asarray(x).tolist(), list(x), list(reversed(x))
    yield torch.equal(x, x + 0), torch.allclose(x, x + 1), x.equal(numbers(5, 3))
    yield torch.tensor([total, count]), torch.tensor(x), torch.as_tensor(x), x.new_tensor([1, 2])
    yield torch.full((2,), total), torch.arange(count), torch.zeros(count), x.view(-1)[:count]
    yield torch.tensor([count, count]), x * np.float32(2)
    with pytest.raises(RuntimeError):
        bool(x)


@like_one_device()
def test_arguments_that_torch_reads_directly():
    x, counts = put(numbers(5, 3), ("dp", "tp")), put(torch.tensor([3, 2, 2, 1, 1]), ("dp",))
    yield x.tensor_split(counts[2:4]), x.repeat_interleave(counts, 0), x.narrow(0, counts[1], 2)
    yield x.split(counts[:2].tolist()), x.roll(counts[0].item(), 0), F.one_hot(counts)
    packed = nn.utils.rnn.pack_padded_sequence(x, counts, batch_first=True)
    yield nn.GRU(1, 2)(packed._replace(data=packed.data[:, None]))[1]
    yield packed.data, nn.utils.rnn.pad_packed_sequence(packed)
    with pytest.raises(RuntimeError):
        F.one_hot(put(torch.tensor([0, 1, 7]), (None,)), 5)


def test_repr_shows_this_ranks_part_without_communication():
    def body(mesh):
        x = hd.distribute_tensor(torch.arange(6.0).view(3, 2), mesh, ("dp", "tp"))
        shown = [x, x.sum(0), x.new_ones(2).requires_grad_(), x.view(-1), x[1:]]
        return "\n".join(map(repr, shown)) if mesh.get_rank() == 3 else None

    assert_expected_inline(
        hd.simulate(body)[3],
        """\
ShardedTensor(f32[3@dp, 2@tp], shard=tensor([[5.]]))
ShardedTensor(f32[2@tp] +dp, term=tensor([5.]))
ShardedTensor(f32[2], value=tensor([1., 1.]), requires_grad=True)
ShardedTensor(f32[(3@dp 2@tp)], shard=tensor([5.]))
ShardedTensor(f32[2@dp, 2@tp], shard=tensor([[5.]]))""",
    )


@pytest.mark.parametrize("swap", [False, True])
def test_module_conversions_keep_parameters_sharded(swap):
    def body(mesh):
        layer = hd.shard_module(nn.Linear(6, 5), mesh, {"weight": ("tp", None)})
        weight, want = layer.weight, layer.weight.detach().full_tensor()
        layer(hd.ones(3, 6, device_mesh=mesh, placements=("dp", None))).sum().backward()
        layer.double().cpu().to(memory_format=torch.preserve_format)
        assert layer.weight is weight and isinstance(weight, nn.Parameter)
        assert weight.to_local().dtype == weight.grad.to_local().dtype == torch.float64
        assert torch.equal(weight.full_tensor(), want.double())
        layer.zero_grad()
        layer(hd.ones(3, 6, device_mesh=mesh, placements=("dp", None)).double()).sum().backward()
        assert weight.grad.placements == weight.placements
        layer.to("meta").to_empty(device="cpu").reset_parameters()
        assert layer.weight.sharding.alias_tensor_map == ("tp", "None")

    torch.__future__.set_swap_module_params_on_conversion(swap)
    try:
        hd.simulate(body)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@like_one_device()
def test_module_conversions_keep_hooks_attributes_and_graphs():
    layer, calls = nn.Linear(6, 5, bias=False), []
    layer.weight = nn.Parameter(put(layer.weight, ("tp", None)))
    layer.weight.register_hook(lambda grad: grad * 3)
    layer.weight.no_decay = True
    loss = layer(put(numbers(3, 6), ("dp", None))).sum()
    layer.cpu().float()
    layer.weight.register_post_accumulate_grad_hook(lambda _: calls.append(1))
    loss.backward()
    yield layer.double().weight.grad, layer.weight.no_decay, calls


@like_one_device()
def test_conversions():
    x = put(numbers(2, 3, 4, 5), ("dp", "tp", None, None))
    yield (
        x.to(torch.int16),
        x.type(torch.DoubleTensor),
        x.to(x.double()),
        x.to("cpu") is x,
        x.type(),
    )
    last = x.contiguous(memory_format=torch.channels_last)
    yield (
        last,
        last * 2,
        last.to(torch.float64),
        last.contiguous(),
        last.sum(0),
        last.is_contiguous(),
    )
    yield x.nbytes, x.numel(), x.element_size(), x[1:].storage_offset(), x[1]._base is x


@like_one_device()
def test_deep_copies():
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(3, 5))
    model[0].weight = model[1].weight = nn.Parameter(put(numbers(5, 3), ("dp", "tp")))
    model[0].weight.note = ["kept"]
    twin = copy.deepcopy(model)
    twin[0].weight.data.add_(1)
    twin[0](numbers(2, 3)).sum().backward()
    yield model[0].weight, model[0].weight.grad, twin[1].weight, twin[1].weight.grad
    yield isinstance(twin[0].weight, nn.Parameter)
    x = put(numbers(5).requires_grad_(), ("dp",))
    x.square().sum().backward()
    x.note = ["kept"]
    yield copy.deepcopy(x).grad, copy.deepcopy(x).note, copy.copy(x)
    with pytest.raises(RuntimeError):
        copy.deepcopy(x * 2)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def test_a_pickle_loads_only_as_its_own_shard():
    files = {}

    def body(mesh):
        x = nn.Parameter(hd.distribute_tensor(numbers(5, 3), mesh, ("x", None)))
        with pytest.warns(UserWarning, match="only this rank's shard"):
            files[mesh.get_rank()] = saved(x)
        loaded = torch.load(io.BytesIO(files[mesh.get_rank()]))
        assert isinstance(loaded, nn.Parameter) and loaded.placements == x.placements
        assert torch.equal(loaded.full_tensor(), numbers(5, 3))
        with pytest.raises(hd.ShardingError, match="loads only on that rank"):
            torch.load(io.BytesIO(files[1 - mesh.get_rank()]))

    hd.simulate(body, x=2)
    with pytest.raises(hd.ShardingError, match="holds one shard"):
        torch.load(io.BytesIO(files[0]))


@pytest.mark.filterwarnings("error")
def test_a_replicated_pickle_loads_anywhere():
    files = hd.simulate(lambda mesh: pickle.dumps(hd.distribute_tensor(numbers(5, 3), mesh)))
    assert torch.equal(pickle.loads(files[1]), numbers(5, 3))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.from_dlpack(x),
        lambda x: x.apply_(abs),
        lambda x: x.map_(x, max),
        lambda x: torch.zeros(4, 4).map_(x, max),
        lambda x: torch.sparse_coo_tensor(x[:1].abs().long(), x[0]),
        lambda x: x.share_memory_(),
        lambda x: x.untyped_storage().tolist(),
        lambda x: x.numpy().fill(0),
        lambda x: torch.zeros(4, 4).set_(x),
        lambda x: setattr(torch.zeros(4, 4), "data", x),
        lambda x: x.cfloat().conj().as_strided((2,), (1,)),
    ],
)
def test_uses_of_the_whole_memory_raise_on_every_rank(use):
    def body(mesh):
        x = hd.distribute_tensor(numbers(4, 4), mesh, ("dp", "tp"))
        with pytest.raises((RuntimeError, ValueError, TypeError, BufferError)):
            use(x)
        assert torch.equal(x.full_tensor(), numbers(4, 4))

    hd.simulate(body)
