"""Every private or version-dependent torch API that the Python code uses.

Those for operators, wrapper tensors and autograd are here, and the rest in submodules.
Tried on torch 2.11 to 2.14.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

Op: TypeAlias = torch._ops.OpOverload
OpPacket: TypeAlias = torch._ops.OpOverloadPacket
_C: Any = torch._C
_Key = _C.DispatchKey
_AUTOCAST = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "npu": "AutocastPrivateUse1"}

tree_map_only: Callable[..., Any] = _pytree.tree_map_only

# Operators


def schema(op: Op) -> Any:
    return op._schema


def raw_call(op: Op) -> Callable[..., Any]:
    """The op without its Python `__call__` wrapper."""
    return op._op


def written_arguments(op: Op) -> set[str]:
    """Also knows the writes that schemas omit, such as batch norm's running statistics."""
    info = _C._SchemaInfo(op._schema)
    return {arg.name for arg in op._schema.arguments if info.is_mutable(arg.name)}


def all_op_names() -> list[str]:
    return list(_C._dispatch_get_all_op_names())


def is_dispatched(op: Op) -> bool:
    """False for the overloads that exist only in TorchScript."""
    return bool(_C._dispatch_has_kernel(op.name()))


def has_autocast_kernel(op: Op, device: str) -> bool:
    key = _AUTOCAST.get(device)
    return bool(key and _C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def tracks_own_views(op: Op) -> bool:
    """Whether torch marks the op's results as views, as opposed to those of the ops it calls."""
    return bool(_C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView"))


def implicit_kernel(op: Op) -> Callable[..., Any] | None:
    """The kernel of an op that torch defines only in terms of other ops."""
    if not is_dispatched(op):
        return None
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not has("CompositeImplicitAutograd") or any(map(has, ("CPU", "CUDA"))):
        return None
    return functools.partial(op._op_dk, _Key.CompositeImplicitAutograd)


def explicit_kernel(op: Op) -> Callable[..., Any] | None:
    """The device-independent kernel of an op that has its own derivative."""
    for key in ("CompositeExplicitAutograd", "CompositeImplicitAutograd"):
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            return functools.partial(op._op_dk, getattr(_Key, key))
    return None


def decomposition(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def operator_of(op: Any) -> Any:
    """The op behind a `torch.library.custom_op`, or the name of a packet. Else `op` itself."""
    if isinstance(op, OpPacket):
        return op._qualified_op_name
    return getattr(op, "_opoverload", op)


@contextlib.contextmanager
def before_custom_op(check: Callable[[str], None]) -> Iterator[None]:
    """A context in which `torch.library.custom_op` first calls `check` with the op's name."""
    names = vars(torch._library.custom_ops)
    get_library = names["get_library_allowing_overwrite"]

    def checked(namespace: str, name: str) -> Any:
        check(f"{namespace}::{name}")
        return get_library(namespace, name)

    names["get_library_allowing_overwrite"] = checked
    try:
        yield
    finally:
        names["get_library_allowing_overwrite"] = get_library


def intercept(op: Op, kernel: Callable[..., Any], applies: Callable[..., bool]) -> Any:
    """Run `kernel` in place of a composite `op`, above autograd, for subclasses where it `applies`.

    It stays for as long as the result is kept.
    """
    composite = implicit_kernel(op)
    assert composite is not None
    library = torch.library.Library("aten", "IMPL")

    def run(*args: Any, **kwargs: Any) -> Any:
        return (kernel if applies(*args) else composite)(*args, **kwargs)

    library.impl(op, run, "PythonTLSSnapshot")
    return library


@contextlib.contextmanager
def fake_mode() -> Iterator[None]:
    """Tensors with a device and no data. Their failures are ours to report, so they log nothing."""
    from torch._subclasses import fake_tensor

    before, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with _fake_mode_class()(allow_fallback_kernels=False):
            yield
    finally:
        fake_tensor.log.disabled = before


def corrected_meta(op: Op, results: Any) -> Any:
    """What the real kernel returns, where a meta kernel is known to differ."""
    if op is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default:
        out, logsumexp = results  # always float32 in torch 2.11
        return out, logsumexp.to(torch.promote_types(out.dtype, torch.float32))
    if op is torch.ops.aten._weight_norm_interface.default and results[1].is_cuda:
        weight, norms = results
        return weight, norms.to(torch.promote_types(norms.dtype, torch.float32))
    return results


@functools.cache
def _fake_mode_class() -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Mode(FakeTensorMode):
        # Else a CUDA build without a GPU gets a fake CUDA device that dies with this thread.
        avoid_device_init = property(lambda _: False)

    return Mode


# Wrapper tensors

make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
forbid_data_pointer: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr
disabled_torch_function: Any = _C._disabled_torch_function_impl
tensor_base: Any = _C.TensorBase
below_autograd: Callable[[], Any] = _C._AutoDispatchBelowADInplaceOrView
no_python_dispatch: Callable[[], Any] = _C._DisableTorchDispatch
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack


def no_dispatch_modes() -> Any:
    return _disable_current_modes() if dispatch_mode_count() else contextlib.nullcontext()


def _allowing(key: Any) -> Any:
    return _C._SetExcludeDispatchKeyGuard(key, False)


@contextlib.contextmanager
def lazy_conjugates() -> Iterator[None]:
    """Honour the conjugate and negative bits, which `__torch_dispatch__` switches off."""
    with _allowing(_Key.Conjugate), _allowing(_Key.Negative), _allowing(_Key.ZeroTensor):
        yield


@contextlib.contextmanager
def python_dispatch() -> Iterator[None]:
    """Reach `__torch_dispatch__` also from `torch.tensor([...])`, which switches it off."""
    with _allowing(_Key.Python), _allowing(_Key.PythonTLSSnapshot):
        yield


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def with_version_counter(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """An alias of `tensor` whose writes are counted, together with those of `like` if given."""
    with torch.inference_mode(False):
        if tensor.is_inference():
            with below_autograd():
                geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
                blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                tensor = blank.set_(tensor.untyped_storage(), *geometry)
        if like is None or type(tensor) is not Tensor:
            return tensor.detach()
        with _allowing(_Key.ADInplaceOrView):  # so that views share versions, also in dispatch
            found = like.detach()
        found.data = tensor
        return found


is_view: Callable[[Tensor], bool] = tensor_base._is_view
is_alias: Callable[[Tensor, Tensor], bool] = _C._is_alias_of


def is_shared(tensor: Tensor) -> bool:
    """Whether any other tensor object has the same storage, or any other owner this one."""
    return _C._storage_Use_Count(_C._storage_address(tensor)) > 1 or has_other_owners(tensor)


def has_other_owners(tensor: Tensor) -> bool:
    """Whether C++ holds it too, as each of its views does."""
    return bool(tensor_base._use_count(tensor) > 1)


def repeated_view(view: Tensor) -> Tensor | None:
    """On meta, what autograd gets by repeating the ops of `view` on its base. None if they fail."""
    base: Any = view._base
    with no_dispatch_modes(), contextlib.suppress(RuntimeError, IndexError):
        memory = torch.empty(1 << 48, dtype=base.dtype, device="meta")
        blank = memory.as_strided(base.shape, base.stride(), base.storage_offset())
        return tensor_base._view_func_unsafe(view, blank)
    return None


def swap_contents(a: Tensor, b: Tensor, fields: Iterable[str]) -> None:
    """Exchange what two objects stand for. Their attributes stay, except for `fields`."""
    _C._swap_tensor_impl(a, b)
    ours, theirs = ({n: vars(x).pop(n) for n in fields if n in vars(x)} for x in (a, b))
    vars(a).update(theirs)
    vars(b).update(ours)


def is_tracing() -> bool:
    """Whether tensors are traced by `torch.compile`."""
    fake = _C._TorchDispatchModeKey.FAKE
    return torch.compiler.is_compiling() or _C._get_dispatch_mode(fake) is not None


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index or 0]


def as_bytes(tensor: Tensor) -> bytes:
    """The memory of a contiguous CPU tensor, without NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def allow_foreach(cls: type) -> None:
    """Let optimizers and gradient clipping pick their `_foreach_` paths for `cls`."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(cls)


# Autograd


backward_id: Callable[[], int] = _C._current_graph_task_id  # of the running pass, or -1
current_node: Callable[[], Any] = _C._current_autograd_node


def is_accumulating_into(tensor: Tensor) -> bool:
    """Whether autograd is now adding to a leaf's gradient, and `tensor` is that gradient."""
    leaf = getattr(current_node(), "variable", None)
    return isinstance(leaf, Tensor) and leaf.grad is tensor


def after_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    return tensor._post_accumulate_grad_hooks or {}


def put_last_first(hooks: dict[int, Any]) -> None:
    """Autograd reads a tensor's hooks as a plain dict, and so ignores `move_to_end`."""
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


# Building extensions


CXX11_ABI: bool = _C._GLIBCXX_USE_CXX11_ABI
