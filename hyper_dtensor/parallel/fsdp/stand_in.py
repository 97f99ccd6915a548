"""What a layer finds in place of a parameter that it needs in another dtype, or somewhere else.

To autograd a stand-in is the result of one node on the parameter, so `torch.autograd.grad` works by
either. To Python it is the parameter: a leaf, with the same attributes, hooks and gradient.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import autograd_graph, compiler, modules
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.core import streams, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.protocols import compilation
from hyper_dtensor.runtime.tensor import ShardedTensor


def _parameter(x: StandIn) -> Any:
    """None for the compiler, which must reproduce what autograd sees, and for its own copies."""
    return None if compiler.is_compiling_here() else vars(x).get("_parameter")


def _shared(name: str) -> Any:
    def own(x: StandIn) -> Any:
        return getattr(ShardedTensor if isinstance(x, ShardedTensor) else Tensor, name)

    def get(self: StandIn) -> Any:
        if (parameter := _parameter(self)) is not None:
            return getattr(parameter, name)
        return None if name == "grad" and not self.is_leaf else own(self).__get__(self)

    def put(self: StandIn, value: Any) -> None:
        if (parameter := _parameter(self)) is None:
            own(self).__set__(self, value)
        else:
            setattr(parameter, name, value)
            modules.unobserved(link)(self)

    return property(get, put)


if TYPE_CHECKING:
    _Mixin = Tensor
else:  # dispatch knows a sharded stand-in by its `__base__`
    _Mixin = object


class StandIn(_Mixin):
    _parameter: Tensor
    _on_gradient: Callable[[Tensor], Tensor]  # gives what goes on to the parameter
    _direct: tuple[Any, str] | None  # the GradientLog and the name that a native node needs
    _linked_for: object
    _ties: list[tuple[nn.Module, str]]  # where `forward` has assigned it

    is_leaf = _shared("is_leaf")
    grad = _shared("grad")
    grad_fn = _shared("grad_fn")
    requires_grad = _shared("requires_grad")
    register_hook = _shared("register_hook")
    register_post_accumulate_grad_hook = _shared("register_post_accumulate_grad_hook")
    retain_grad = _shared("retain_grad")
    __reduce_ex__ = _shared("__reduce_ex__")
    grad_dtype = _shared("grad_dtype")

    def requires_grad_(self, requires_grad: bool = True) -> StandIn:
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in wrapper.FIELDS or hasattr(type(self), name) or _parameter(self) is None:
            super().__setattr__(name, value)
        else:
            setattr(self._parameter, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._parameter, memo)


class _Plain(StandIn, nn.Parameter):
    """It has memory of its own, and its ops never enter Python."""

    __torch_function__ = _compat.disabled_torch_function

    @property
    def data(self) -> Tensor:
        """All share one count of writes, by which a gathered copy knows to pass them on."""
        own: Tensor = _compat.tensor_base.data.__get__(self)
        counted: Tensor | None = None if _parameter(self) is None else vars(self).get("_data")
        return counted.detach() if counted is not None and own.is_set_to(counted) else own

    @data.setter
    def data(self, value: Tensor) -> None:
        _compat.tensor_base.data.__set__(self, value)

    def __getattr__(self, name: str) -> Any:
        parameter = vars(self).get("_parameter")
        if parameter is None or name in wrapper.FIELDS or name not in vars(parameter):
            raise AttributeError(name)
        return vars(parameter)[name]


class _Sharded(StandIn, ShardedTensor):  # type: ignore[misc]
    def __getattr__(self, name: str) -> Any:
        parameter = _parameter(self) if name == "_is_param" else vars(self).get("_parameter")
        if parameter is None:
            raise AttributeError(name)
        return getattr(parameter, name)

    # A graph takes only the class that it was traced with, so the compiler's copies keep it.

    @staticmethod
    def __tensor_unflatten__(*parts: Any) -> ShardedTensorBase:
        x = ShardedTensor.__tensor_unflatten__(*parts)
        x.__class__ = _Sharded
        return x

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = super().__torch_dispatch__(op, types, args, kwargs)
        if op is torch.ops.aten.detach.default and "_parameter" not in vars(args[0]):
            result.__class__ = _Sharded
        return result


compilation.keep_dynamo_out(StandIn)
compilation.keep_dynamo_out(_Sharded)


def make(
    parameter: Tensor,
    gathered: Tensor,
    on_gradient: Callable[[Tensor], Tensor],
    direct: tuple[Any, str] | None = None,
) -> Any:
    """An alias of `gathered`. Its node holds `on_gradient` where no garbage collector looks."""
    x: Any
    kind: type
    if isinstance(gathered, ShardedTensorBase):
        x, kind = wrapper.view(gathered, gathered._local, gathered._spec, 0), _Sharded
    else:
        with torch.inference_mode(False):
            x, kind = nn.Parameter(gathered, requires_grad=False), _Plain
    vars(x).update(_parameter=parameter, _on_gradient=on_gradient, _direct=direct, _linked_for=None)
    vars(x)["_ties"] = []
    x.__class__ = kind
    return x


def link(x: StandIn, *, anew: bool = False) -> None:
    """Tie `x` to its parameter. A node serves every pass, but only on the stream that made it."""
    parameter = x._parameter
    wanted = parameter.requires_grad, None if x.is_cpu else streams.current(x.device)
    if anew or wanted != x._linked_for:
        vars(x)["_linked_for"] = wanted
        with torch.inference_mode(False), torch.enable_grad():
            Tensor.detach_(x)
            if parameter.requires_grad and x._direct and native.extension:
                native.extension.link_stand_in(x, parameter, x._on_gradient, *x._direct)
            elif parameter.requires_grad:
                _Link.apply([x], parameter)
                autograd_graph.run_when_ready(_compat.tensor_base.grad_fn.__get__(x))


def on_registration(owner: nn.Module, name: str, x: Any) -> None:
    """Torch calls this before it assigns a parameter."""
    if isinstance(x, StandIn) and _parameter(x) is not None:
        x._ties.append((owner, name))


def restore_ties(x: StandIn) -> None:
    while x._ties:
        owner, name = x._ties.pop()
        if (table := modules.own_parameters(owner)).get(name) is x:
            table[name] = x._parameter


def parameter_of(x: Any) -> Any:
    return x._parameter if isinstance(x, StandIn) else x


class _Link(torch.autograd.Function):
    """Becomes the history of an existing tensor. Autograd casts the gradient to `grad_dtype`.

    It never meets a tangent or a tensor of `torch.func`: those are cast by ordinary ops.
    """

    @staticmethod
    def forward(ctx: Any, boxed: list[StandIn], parameter: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.on_gradient = boxed[0]._on_gradient
        return boxed.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        return None, grad if grad is None else ctx.on_gradient(grad)
