"""`torch.compile`'s symbolic sizes, in a form that planning can use as it uses ints.

Every comparison of a `Size` becomes a guard of the graph, and so does every conversion to an int.
So a graph is reused only for sizes that give the same plans, and code that was written for ints
can at worst cause a recompilation. Tried on torch 2.13.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._guards import CompileContext

from hyper_dtensor._compat import compiler, tensor_base, tree_map_only

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# torch 2.11 mixes up the symbolic sizes of a graph's outputs if the graph has an ordered op.
SIZES_CAN_VARY = torch.__version__ >= "2.12"
_started_over: weakref.WeakSet[Any] = weakref.WeakSet()


class Size(torch.SymInt):
    """A `SymInt` that can be hashed, and whose comparisons give bools."""

    def __init__(self, node: Any) -> None:
        self.node = node
        # What is cached while guards are off must not be found once they are on again.
        self._hash = hash((id(node.shape_env), node.expr, node.shape_env._suppress_guards_tls()))

    def __hash__(self) -> int:
        return self._hash

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other


def _wrapping(name: str, convert: Callable[[Any], Any]) -> Callable[..., Any]:
    method = getattr(torch.SymInt, name)

    def wrapped(*operands: Any) -> Any:
        from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

        with disable_proxy_modes_tracing():  # the graph gets only the sizes that it uses
            result = method(*(int(x) if type(x) is bool else x for x in operands))  # for 2.12
            return result if result is NotImplemented else convert(result)

    return wrapped


def hashable(value: Any) -> Any:
    """`value` with a `Size` for each `SymInt`, also inside tuples and lists."""
    if type(value) is torch.SymInt:
        is_fixed = value.node.expr.is_number or CompileContext.try_get() in _started_over
        return Size(value.node) if SIZES_CAN_VARY and not is_fixed else int(value)
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(list(map(hashable, value)))
    return value


def _size(value: Any) -> Any:
    """torch returns an operand itself for `x * 1` and the like."""
    return hashable(torch.SymInt(value.node)) if isinstance(value, torch.SymInt) else value


for _name in ("add", "sub", "mul", "floordiv", "mod"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Size, _method, _wrapping(_method, _size))
Size.__neg__ = _wrapping("__neg__", _size)  # type: ignore[method-assign]
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _wrapping(f"__{_name}__", bool))


def offset_of(tensor: torch.Tensor) -> int:
    """`storage_offset`, without the `int()` that would fix a symbolic one."""
    offset = tensor_base.storage_offset(tensor)
    return offset if type(offset) is int else hashable(offset)


def for_planning(value: Any, by_type: bool) -> Any:
    """An op's argument as a rule may see it. An arithmetic scalar becomes a number of its kind."""
    if isinstance(value, (tuple, list)):
        return type(value)(for_planning(item, by_type) for item in value)
    if isinstance(value, torch.SymInt):
        return int(bool(value != 0)) if by_type else hashable(value)
    if isinstance(value, torch.SymFloat):
        return float(value)
    return bool(value) if isinstance(value, torch.SymBool) else value


def sizes_in(value: Any) -> Iterator[torch.SymInt]:
    if isinstance(value, torch.SymInt):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from sizes_in(item)


def fake_mode_for(value: Any) -> Any:
    """A mode in which ops accept the symbolic sizes inside `value`, or None if there are none."""
    size = next(sizes_in(value), None)
    if size is None:
        return None
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_fallback_kernels=False, shape_env=size.node.shape_env)


def take_sizes_from_inputs() -> None:
    """Teach the graph that is being traced to compute, from its inputs, the sizes in a plan."""
    if (tracer := compiler.tracer()) and not isinstance(tracer.sympy_expr_tracker, _Sources):
        tracer.sympy_expr_tracker = _Sources(tracer)


class _Sources(dict[Any, Any]):
    """Where a graph finds the value of an expression, if no op of the graph has computed it.

    torch's own table takes a symbol from the latest tensor that had it, which may be a gradient,
    and can't multiply more than two factors, nor in torch 2.12 take a maximum.
    """

    def __init__(self, tracer: Any) -> None:
        from torch.fx.experimental import proxy_tensor, sym_node

        self.tracer = tracer
        self.torch: Any = proxy_tensor
        for node, proxy in tracer.symnode_tracker.sym_node_dict.items():
            if node.expr.is_Symbol:
                self[node.expr] = self.torch._SympyExprTrackerValue(proxy, sym_node.wrap_node(node))
        # A plan's size can be the very object that a gradient has, which forward can't read.
        for x, tracked in tracer.tensor_tracker.items():
            if tracked.proxy.node.name.startswith("tangents") and x.layout == torch.strided:
                for size in sizes_in((x.shape, x.stride())):
                    if all(symbol in self for symbol in size.node.expr.free_symbols):
                        tracer.symnode_tracker.sym_node_dict.pop(size.node, None)

    def __setitem__(self, expr: Any, source: Any) -> None:
        self.setdefault(expr, source)

    def get(self, expr: Any, default: Any = None) -> Any:
        is_max = type(expr).__name__ == "Max"
        if expr in self or not (is_max or expr.is_Mul or expr.is_Pow):
            return super().get(expr, default)
        if is_max:
            combine, parts = torch.sym_max, expr.args
        else:
            factors = (factor.as_base_exp() for factor in expr.as_ordered_factors())
            combine, parts = operator.mul, [base for base, power in factors for _ in range(power)]
        found, *rest = (self.torch._build_proxy_for_sym_expr(self.tracer, x) for x in parts)
        for part in rest:
            operands, found = (found, part), combine(found, part)
            self.torch._sym_register(self.tracer, combine, operands, found)
        return self.torch._SympyExprTrackerValue(self.tracer.symnode_tracker[found], found)


def start_over_if_fixed(sizes: Any) -> None:
    """Compile again without symbols, if tracing backward has fixed one in a graph's output.

    torch has counted the output's symbolic sizes by then, and would misread the graph's results.
    """
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    if compiler.tracer() and any(size.node.expr.is_number for size in sizes_in(sizes)):
        _started_over.add(CompileContext.get())
        raise TensorifyScalarRestartAnalysis


def example(value: Any) -> Any:
    """`value` with the sizes of the call that is being traced. This adds no guard."""
    if type(value) is tuple and all(type(n) is int for n in value):
        return value
    return tree_map_only(torch.SymInt, lambda size: int(size.node.hint), value)
