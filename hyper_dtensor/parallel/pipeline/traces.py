"""Watch one call of a layer for anything that it leaves behind besides its results."""

from __future__ import annotations

import functools
import gc
import operator
import types
import weakref
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat.side_effects import GRAPH_PARTS, python_references
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.handlers.rng import agreement, hashing

T = TypeVar("T")


class Watch:
    """The garbage collector's youngest generation lists the new tensors, at no cost to any op."""

    def __init__(self, modules: list[nn.Module], inputs: Sequence[Tensor], mesh: Mesh) -> None:
        self.modules, self.inputs, self.mesh = modules, inputs, mesh
        self._attributes = [dict(vars(module)) for module in modules]
        self._versions = list(map(_compat.version, inputs))
        self._hooks = list(map(user_hooks, inputs))
        self._device = comm.device_of(mesh)
        self._source = None
        if agreement.has_readable_state(self._device):
            self._source = _compat.default_generator(self._device)
            self._state = self._source.get_state()
        self._new: list[weakref.ref[Any]] = []
        self._graph_parts: list[Any] = []
        gc.collect(0)
        gc.callbacks.append(self._note_new)

    def _note_new(self, phase: str = "start", _: Any = None) -> None:
        if phase == "start":
            kind, young = ShardedTensorBase.concrete, gc.get_objects(0)
            self._new += [weakref.ref(x) for x in young if type(x) is kind]
            self._graph_parts += [x for x in young if issubclass(type(x), GRAPH_PARTS)]

    def held_for_backward(self) -> set[int]:
        """The ids of what checkpoints and custom functions have, which backward lets go of."""
        found, left = set[int](), [vars(each) for each in self._graph_parts]
        while left:
            if id(x := left.pop()) not in found:
                found.add(id(x))
                if type(x) is types.FunctionType:
                    left += x.__closure__ or ()
                elif type(x) in (tuple, list, dict, types.CellType, functools.partial):
                    left += gc.get_referents(x)
        return found

    def close(self) -> None:
        gc.callbacks.remove(self._note_new)
        self._note_new()

    def left_behind(self, allowed: Collection[int], draws: int) -> str | None:
        """Words for the first trace. `allowed` has the ids of tensors that may live on."""
        if self._versions != list(map(_compat.version, self.inputs)):
            return "wrote to an argument"
        if self._hooks != list(map(user_hooks, self.inputs)):
            return "put a hook on an argument"
        for module, before in zip(self.modules, self._attributes, strict=True):
            now = vars(module)
            if len(now) == len(before) and all(map(operator.is_, now.values(), before.values())):
                continue
            for name, value in now.items():
                if before.get(name, before) is not value:
                    return f"set the attribute {type(module).__name__}.{name}"
        generations = [2, 1]  # it may be garbage, and a full collection takes long
        while self._keeps(allowed):
            if not generations:
                return "kept a tensor that it made"
            gc.collect(generations.pop())
        return None if self._drew_only_keys(draws) else "drew random numbers"

    def _keeps(self, allowed: Collection[int]) -> bool:
        held: list[Any] = [torch.empty(0)]
        unkept = python_references(held[0])
        for reference in self._new:
            held = [reference()]
            if held[0] is None or python_references(held[0]) <= unkept or id(held[0]) in allowed:
                continue
            extras = held[0]._alias_state and held[0]._alias_state.extras
            if held[0]._spec.mesh is self.mesh and not (extras and extras.is_regathered):
                return True
        return False

    def _drew_only_keys(self, count: int) -> bool:
        """Under `shard_random()` each draw takes one key, which other ranks can take too."""
        if self._source is None:
            return True
        after = self._source.get_state()
        if not count:
            return torch.equal(after, self._state)
        self._source.set_state(self._state)
        draw_keys(self._device, count)
        are_equal = torch.equal(after, self._source.get_state())
        self._source.set_state(after)
        return are_equal


def draw_keys(device: torch.device, count: int) -> None:
    for _ in range(count):
        hashing.draw_key(device, None)


def closed_graph(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], parameters: Sequence[Tensor]
) -> dict[Any, bool] | None:
    """The autograd nodes between them, each with whether it is an output's.

    None unless the gradients of `outputs` go to all of `inputs`, and else only to `parameters`.
    """
    ends = {get_gradient_edge(x)[:2] for x in inputs}
    own, reached = set(map(id, parameters)), set()
    edges: list[Any] = [get_gradient_edge(x)[:2] for x in outputs if x.requires_grad]
    last, seen = {node for node, _ in edges}, dict[Any, bool]()
    while edges:
        node, _ = edge = edges.pop()
        if edge in ends:
            reached.add(edge)
        elif node is not None and node not in seen:
            seen[node] = node in last
            if hasattr(node, "variable") and id(node.variable) not in own:
                return None
            edges += node.next_functions
    return seen if reached == ends else None


def entered_sideways(loss: Tensor, graphs: Sequence[tuple[T, dict[Any, bool]]]) -> set[T]:
    """The layers whose graphs get a gradient that doesn't come through their outputs.

    That is so if other code uses their parameters.
    """
    inside = {node: (key, is_last) for key, nodes in graphs for node, is_last in nodes.items()}
    found, seen, left = set[T](), set(), [loss.grad_fn]
    while left:
        if (node := left.pop()) is None or node in seen:
            continue
        seen.add(node)
        left += (following := [each for each, _ in node.next_functions])
        if node not in inside:
            reached = (inside[each] for each in following if each in inside)
            found |= {key for key, is_last in reached if not is_last}
    return found


def user_hooks(x: Tensor) -> list[int]:
    """The keys of the gradient hooks on `x` that aren't ours."""
    return [key for key, hook in _compat.gradient_hooks(x).items() if not _is_ours(hook)]


def is_hooked(parameter: Tensor) -> bool:
    later = _compat.accumulation_hooks(parameter).values()
    return bool(user_hooks(parameter)) or not all(map(_is_ours, later))


def _is_ours(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("hyper_dtensor.")


def shares_memory(x: ShardedTensorBase, inputs: Sequence[Tensor]) -> bool:
    return any(_compat.is_alias(x._local, wrapper.local_of(each)) for each in inputs)
