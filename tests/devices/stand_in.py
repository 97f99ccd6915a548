"""An `npu` device without hardware. Process-wide and for good, so only for ranks of a `Pool`.

Its tensors are plain tensors of torch's PrivateUse1 device whose memory is the CPU's. Any op
without a kernel in npu_kernels.py runs its CPU kernel on that memory. The device has no
allocator, so making a bare storage on it, as `deepcopy` does, crashes.
"""

import contextlib

import torch
from torch.utils._pytree import tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import limited_group

aten = torch.ops.aten
CPU = torch._C.DispatchKey.CPU
_VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
_libraries = []


class _Module:
    """`torch.npu`. The device draws from the CPU's generator."""

    default_generators = (torch.default_generator,)
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 8)
    set_device = manual_seed_all = synchronize = staticmethod(lambda *_: None)
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = staticmethod(lambda state, *_: torch.set_rng_state(state))
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    device = staticmethod(contextlib.nullcontext)


def _alias(tensor, blank):
    """`blank`, made to show the memory of `tensor`."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), blank.device, owner.nbytes()
    )
    storage.owner = owner
    place = (storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    aten.set_.source_Storage_storage_offset._op_dk(CPU, blank, *place)
    torch._C._set_conj(blank, tensor.is_conj())
    torch._C._set_neg(blank, tensor.is_neg())
    return blank


def on_cpu(value):
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.device.type != "npu":
        return value
    if not value.numel():  # on a storage that can grow, in case it is an out= argument
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    return _alias(value, torch.empty(0, dtype=value.dtype, device="cpu"))


def on_npu(value):
    if not isinstance(value, torch.Tensor):
        return value
    return _alias(value, torch._C._acc.create_empty_tensor((0,), value.dtype))


def _run_on_cpu(op, *args, **kwargs):
    pairs = []

    def enter(value):
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dim():
            assert "index" in op.name(), f"{op} got tensors on both npu and cpu"
        pairs.append((value, twin := on_cpu(value)))
        return twin

    def leave(value):
        if not isinstance(value, torch.Tensor):
            return value
        given = next((given for given, twin in pairs if twin is value), None)
        if given is None:
            return on_npu(value)
        return given if given.shape == value.shape else _alias(value, given)

    # Python gets a number that torch had wrapped as a number again, so look for the overload anew.
    kinds = [str(argument.type) for argument in op._schema.arguments]
    if any(k == "Tensor" and not torch.is_tensor(a) for k, a in zip(kinds, args, strict=False)):
        op = op.overloadpacket
    return tree_map(leave, op(*tree_map(enter, args), **tree_map(enter, kwargs)))


def _resize(tensor, size, memory_format=None):
    owner = tensor.untyped_storage()
    while hasattr(owner, "owner"):
        owner = owner.owner
    twin = torch.empty(0, dtype=tensor.dtype, device="cpu")
    twin.set_(owner, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _alias(twin.resize_(size, memory_format=memory_format), tensor)


def _copy_from(source, target, non_blocking=False):
    on_cpu(target).copy_(on_cpu(source))
    return target


def library(namespace, kind, key=""):
    _libraries.append(torch.library.Library(namespace, kind, key))
    return _libraries[-1]


def install():
    _setup_privateuseone_for_python_backend("npu", _Module())
    library("_", "IMPL").fallback(_run_on_cpu, "PrivateUse1")
    kernels = library("aten", "IMPL", "PrivateUse1")
    kernels.impl("_copy_from", _copy_from)
    kernels.impl("resize_", _resize)
    setters = (aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor)
    for op in (*(getattr(aten, name).default for name in _VIEWS), *setters):
        kernels.impl(op, lambda *args, op=op: op._op_dk(CPU, *args))
    import npu_kernels

    npu_kernels.install()


def start(rank, size, store):
    install()
    limited_group.start("hccl", "hccl", "npu", on_cpu, rank, size, store)
