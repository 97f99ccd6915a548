"""Private APIs of modules, parameters and storages. Tried on torch 2.13."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

F = TypeVar("F", bound=Callable[..., Any])

CALL_WITH_HOOKS = "_call_impl"  # the method that runs a module's hooks around its `forward`


class _ScriptedTable(dict[str, Any]):
    """A dict in place of a TorchScript module's table, which lacks most of its methods."""

    def __init__(self, table: Any) -> None:
        super().__init__(table.items())
        self._table = table

    def __setitem__(self, name: str, value: Any) -> None:
        self._table[name] = value
        super().__setitem__(name, value)


def _as_dict(table: Any) -> dict[str, Any]:
    return table if isinstance(table, dict) else _ScriptedTable(table)


def own_children(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._modules)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table, which also takes tensors that aren't `nn.Parameter`s."""
    return _as_dict(module._parameters)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return _as_dict(module._buffers)


def contents_of(module: nn.Module) -> tuple[list[nn.Module], list[Any]]:
    """All its modules and parameters, with repeats, in a fraction of the time that torch takes."""
    found, parameters = [module], list[Any]()
    for each in found:  # which grows
        if children := each._modules:
            found += [x for x in children.values() if x is not None]
        parameters += each._parameters.values()
    return found, [x for x in parameters if x is not None]


def members_of(modules: list[nn.Module]) -> list[Any]:
    """A list that changes when one of them gains or loses a parameter or a child."""
    found: list[Any] = []
    for each in modules:
        found += each._modules.values()
        for name, x in each._parameters.items():
            if x is not None:
                found.append(name)
        found.append(None)
    return found


def with_parameters(module: nn.Module, parameters: dict[str, Tensor]) -> Any:
    """A shallow copy of `module` that holds other tensors."""
    other = object.__new__(type(module))
    vars(other).update(vars(module), _parameters=module._parameters | parameters)
    return other


def become(old: Tensor, new: Tensor) -> bool:
    """Swap the two objects' contents and drop their hooks, unless other tensors depend on one."""
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        return False
    old._backward_hooks = old._post_accumulate_grad_hooks = None  # type: ignore[assignment]
    return True


def pre_hooks(module: torch.nn.Module) -> Iterable[Any]:
    return module._forward_pre_hooks.values()


def set_hooks(x: Any, gradient: dict[int, Any], accumulation: dict[int, Any]) -> None:
    x._backward_hooks, x._post_accumulate_grad_hooks = gradient or None, accumulation or None


def move_memory(target: Tensor, source: Tensor) -> None:
    """Give the storage of `target` the bytes of `source`, a dense tensor that is to be dropped."""
    empty, full = target.untyped_storage(), source.untyped_storage()
    if hasattr(empty, "_swap_data_ptr_") and full.nbytes() == source.nbytes and full.resizable():
        empty._swap_data_ptr_(full)
    else:
        empty.resize_(source.nbytes)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            target.copy_(source)


_clear_access_error = getattr(torch._C, "_clear_storage_data_ptr_access_error_msg", None)


def set_access_error(x: Tensor, message: str | None) -> bool:
    """Have each use of the storage raise `message`. False if this torch can't, or can't undo it."""
    if _clear_access_error and message:
        torch._C._set_storage_data_ptr_access_error_msg(x.untyped_storage()._cdata, message)
    elif _clear_access_error:
        _clear_access_error(x.untyped_storage()._cdata)
    return _clear_access_error is not None


def reset_parameters(module: nn.Module, ancestors: Iterable[nn.Module] = ()) -> None:
    """torch's attention has the method under a private name, and Hugging Face's on the model."""
    own = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    model: Any = next((each for each in ancestors if hasattr(each, "_init_weights")), None)
    if own:
        own()
    elif model is not None:
        model._init_weights(module)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_compiled(module: nn.Module) -> bool:
    """By `module.compile()`, as the result of `torch.compile(module)`, or just its `forward`."""
    own = vars(module).get("forward")  # a fully sharded layer's keeps what it has compiled
    forms = own, getattr(own, "__wrapped__", None), getattr(own, "compiled", None)
    if any(hasattr(each, "_torchdynamo_orig_callable") for each in forms):
        return True
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def uncompiled(fn: F) -> F:
    """`torch.compiler.disable`, but the compiler is imported only by the first call."""
    return torch._disable_dynamo(fn)  # type: ignore[return-value]


def not_traced(fn: F) -> F:
    """The same for `fn` alone: what it calls is compiled."""
    return torch._disable_dynamo(fn, recursive=False)  # type: ignore[return-value]


def unobserved(fn: F) -> F:
    """Hide `fn` from the compiler, from torch function modes and from `torch.func`."""

    @functools.wraps(fn)
    def run(*args: Any) -> Any:
        with torch._C.DisableTorchFunction():
            if not torch._C._are_functorch_transforms_active():
                return fn(*args)
            with temporarily_clear_interpreter_stack():
                return fn(*args)

    return uncompiled(run)  # type: ignore[return-value]


def function_mode() -> Any:
    """The innermost torch function mode, or None."""
    return torch.overrides._get_current_function_mode()
