"""Reduce a tensor-parallel block's input gradient while a weight's gradient is being computed.

Autograd makes both gradients of a linear layer in one node, so the reduction would come after both.
Here the block's first column layer, whose backward is the last, leaves its weight's gradient to the
node that reduces. The layer's forward runs as it is, and only its place in the graph is replaced.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import autograd_graph, transforms
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable, moves

# These nodes cost the host about 0.1 ms more, and a smaller reduction between GPUs takes less.
LEAST_BYTES = 4 * 2**20


def applies(layer: nn.Module, x: ShardedTensorBase) -> bool:
    if _compat.is_tracing() or transforms.may_be_present() or x._spec.largest_nbytes < LEAST_BYTES:
        return False
    if type(layer).forward is not nn.Linear.forward or "forward" in vars(layer):
        return False
    weight = layer.weight
    is_trained = isinstance(weight, ShardedTensorBase) and weight.requires_grad and x.requires_grad
    return is_trained and x.is_floating_point() and torch.is_grad_enabled()


class Overlap:
    """One call of the layer. `whole` is its input in the layout `goal`."""

    def __init__(
        self, layer: Any, x: Tensor, goal: Spec, home: Callable[[Tensor], Spec], cause: Cause
    ) -> None:
        """`home` gives the layout that the input's gradient must have."""
        self.layer, self.weight, self.bias = layer, layer.weight, layer.bias
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}  # by backward pass
        self.whole = _Enter.apply(x, self.weight, self.bias, goal, home, cause, self._factors)

    def adopt(self, layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """The layer's output, unless another hook has changed what the layer computed."""
        is_same = layer is self.layer and layer.weight is self.weight and layer.bias is self.bias
        product = _product_behind(y) if is_same and x is self.whole else None
        return y if product is None else _Product.apply(x, [y], product, self._factors)


def _product_behind(y: Tensor) -> Any:
    return y.grad_fn if native.is_linear(y.grad_fn) else autograd_graph.product_behind(y)


def _factors_of(product: Any) -> Any:
    return (native.extension if native.is_linear(product) else autograd_graph).factors_of(product)


class _Product(torch.autograd.Function):
    """It reads what the layer's own node saved, so a recomputation finds nothing changed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Any, product: Any, factors: Any) -> Any:
        ctx.shape, ctx.product, ctx.factors = x.shape, product, factors
        ctx.save_for_backward(None)  # so that autograd refuses a second pass through a freed graph
        ctx.set_materialize_grads(False)
        return result.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        if grad is None or not ctx.saved_tensors:
            return None, None, None, None
        x, transposed = _factors_of(ctx.product)
        if not autograd_graph.is_retained():
            del ctx.product
        grad = grad.reshape(len(x), -1)
        ctx.factors[_compat.backward_id()] = grad, x
        return (grad @ transposed.t()).view(ctx.shape), None, None, None


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Tensor, bias: Any, goal: Spec, *others: Any) -> Any:
        ctx.home, ctx.cause, ctx.factors = others
        ctx.set_materialize_grads(False)
        whole = differentiable.redistribute(x, goal, ctx.cause)
        return x.view_as(x) if whole is x else whole

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        wait = _start(grad, ctx.home(grad), ctx.cause) if grad is not None else lambda: None
        of_weight = of_bias = None
        if factors := ctx.factors.pop(_compat.backward_id(), None):
            outer, x = factors
            of_weight = outer.t() @ x
            of_bias = outer.sum(0) if ctx.needs_input_grad[2] else None
        return wait(), of_weight, of_bias, None, None, None, None


def _start(grad: Tensor, goal: Spec, cause: Cause) -> Callable[[], Any]:
    own = wrapper.spec_on(goal.mesh, grad)
    if differentiable.is_tracked(grad) or not own.partial:
        return lambda: differentiable.redistribute(grad, goal, cause)
    goal = goal.with_strides(own.dense().strides).with_dtype(own.dtype)
    wait = moves.start_copies(cause, [grad], [goal])
    return lambda: wait()[0]
