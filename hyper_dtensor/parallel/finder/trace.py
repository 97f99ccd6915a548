"""Record the ops of one run of a model, and undo all that the run did."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hyper_dtensor import _compat
from hyper_dtensor._compat import dry, modules
from hyper_dtensor._compat.observing import TorchDispatchMode
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.parallel.finder.relations import Relation, relation_of
from hyper_dtensor.rules.schema import Schema, flatten, schema_of
from hyper_dtensor.runtime.core.containers import is_strided
from hyper_dtensor.runtime.core.wrapper import FIELDS, ShardedTensorBase
from hyper_dtensor.runtime.observe import observers


@dataclass(eq=False, repr=False)
class Value:
    """What a tensor held between two writes. It keeps no tensor alive."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    producer: Node | None = None
    users: list[Node] = field(default_factory=list)
    name: str | None = None  # of the parameter that it is
    weights: frozenset[Value] = frozenset()  # the parameters that it is a mere form of
    has_gradient: bool = False
    base: Value | None = None  # the value that it is a view of


@dataclass(eq=False, repr=False)
class Node:
    """One op. Its relation numbers the `inputs` and then the `outputs`."""

    index: int
    op: str
    inputs: list[Value]
    outputs: list[Value]
    relation: Relation

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.outputs


@dataclass
class Trace:
    parameters: dict[str, Value]  # tied ones share their value
    nodes: list[Node]


def trace(model: nn.Module, example: Callable[[Any], Any]) -> Trace:
    """The forward ops of `example(model)`."""
    with contextlib.ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.enable_grad(), observers.unobserved()):
            stack.enter_context(context)
        stack.enter_context(_generators_restored(model))
        stack.enter_context(_attributes_restored(model))
        if any(x.is_meta for x in model.parameters()):
            stack.enter_context(dry.lenient_meta_products())
        _use_stand_ins(model)
        recorder = _Recorder(dict(model.named_parameters(remove_duplicate=False)))
        stack.callback(recorder.undo)
        with dry.AssumedValues(lambda _: None, _no_integer), recorder:
            example(model)
    return recorder.trace


def _no_integer() -> ShardingError:
    return ShardingError(
        "example: it reads an integer from a meta tensor, which has no values. Find the plan "
        "with a small model that has real weights."
    )


@contextlib.contextmanager
def _generators_restored(model: nn.Module) -> Iterator[None]:
    devices = {x.device for x in model.parameters() if not x.is_meta} | {torch.device("cpu")}
    states = [(each, each.get_state()) for each in map(_compat.default_generator, devices)]
    python_state = random.getstate()
    try:
        yield
    finally:
        random.setstate(python_state)
        for generator, state in states:
            generator.set_state(state)


@contextlib.contextmanager
def _attributes_restored(model: nn.Module) -> Iterator[None]:
    """In place, since hooks' handles and the program may hold the lists and dicts."""
    tables = [vars(module) for module in model.modules()]
    held = [x for table in tables for x in table.values() if isinstance(x, (list, dict, set))]
    saved: list[tuple[Any, Any]] = [(x, copy.copy(x)) for x in tables + held]
    try:
        yield
    finally:
        for container, items in saved:
            if isinstance(container, list):
                container[:] = items
            elif container or items:
                with contextlib.suppress(Exception):  # a frozen dict, which can't have changed
                    container.clear()
                    container.update(items)


def _use_stand_ins(model: nn.Module) -> None:
    """They share the parameters' memory, and take the run's graph, gradients and hook calls."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, x in (table := modules.own_parameters(module)).items():
            if type(x) is nn.Parameter or isinstance(x, ShardedTensorBase):
                if x not in made:
                    made[x] = nn.Parameter(x.data, x.requires_grad)
                    vars(made[x]).update({k: v for k, v in vars(x).items() if k not in FIELDS})
                table[name] = made[x]


class _Recorder(TorchDispatchMode):
    def __init__(self, parameters: dict[str, Any]) -> None:
        super().__init__()
        self.values = WeakIdKeyDictionary()
        self.trace = Trace({name: self._value(x) for name, x in parameters.items()}, [])
        for name, value in reversed(self.trace.parameters.items()):
            value.name, value.weights, value.has_gradient = name, frozenset([value]), True
        self.relations: dict[Any, Relation] = {}
        self.scratch: set[Value] = set()  # made by factories and in backward
        self.restorers: list[Callable[[], Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(op, _compat.Op):
            return op(*args, **kwargs or {})
        schema = schema_of(op)
        named = schema.bind(args, kwargs or {})
        self._back_up(schema, named)
        tensors = [x for _, _, x in schema.walk(named, Tensor)]
        inputs = list(map(self._value, tensors))
        if any(x.is_meta for x in tensors) and any(x.ndim and not x.is_meta for x in tensors):
            on_meta = [x.to("meta") if x.ndim else x for x in tensors]  # the example's own batch
            result = schema.run(schema.replace(named, Tensor, on_meta))
        else:
            result = op(*args, **kwargs or {})
        if inputs and _compat.backward_id() < 0:
            self._record(schema, named, inputs, flatten(result))
        else:
            self.scratch.update(
                self._value(x)
                for x in flatten(result)
                if isinstance(x, Tensor) and not schema.is_view and not schema.written
            )
        return result

    def _record(
        self, schema: Schema, named: dict[str, Any], inputs: list[Value], results: list[Any]
    ) -> None:
        made = [x for x in results if isinstance(x, Tensor)]
        relation = self._relation(schema, named, inputs, results)
        node = Node(len(self.trace.nodes), schema.packet, inputs, [], relation)
        is_form = not relation.sums and all(each.weights for each in inputs)
        weights = frozenset().union(*(each.weights for each in inputs)) if is_form else frozenset()
        has_gradient = torch.is_grad_enabled() and any(each.has_gradient for each in inputs)
        for x in made:
            value = self.values[x] = _described(x)
            value.producer, value.weights = node, weights
            value.has_gradient = has_gradient and x.is_floating_point()
            if schema.is_view or schema.written:
                value.base = inputs[0].base or inputs[0]
            node.outputs.append(value)
        for value in dict.fromkeys(inputs):
            value.users.append(node)
        self.trace.nodes.append(node)

    def _relation(
        self, schema: Schema, named: dict[str, Any], inputs: list[Value], results: list[Any]
    ) -> Relation:
        """A deep model repeats few calls."""
        shapes = [(x.shape, x.dtype) for x in inputs]
        given = schema.replace(named, Tensor, shapes)
        key = schema, repr(given), *(x.shape for x in results if is_strided(x))
        if key not in self.relations:
            tensors = [x for _, _, x in schema.walk(named, Tensor)] + results
            is_dense = all(is_strided(x) for x in tensors if isinstance(x, Tensor))
            found = relation_of(schema, named, shapes, results) if is_dense else Relation()
            self.relations[key] = found
        return self.relations[key]

    def _value(self, x: Tensor) -> Value:
        if x not in self.values:
            self.values[x] = _described(x)
        value: Value = self.values[x]
        return value

    def _back_up(self, schema: Schema, named: dict[str, Any]) -> None:
        if isinstance(generator := named.get("generator"), torch.Generator):
            state = generator.get_state()
            self.restorers.append(lambda: generator.set_state(state))
        for name, _, x in schema.walk(named, Tensor) if schema.written else ():
            value = self._value(x)
            memory = value.base or value
            is_older = memory.producer is None and memory not in self.scratch
            if name in schema.written and is_older and not x.is_meta and is_strided(x):
                self.restorers.append(functools.partial(x.detach().copy_, x.clone()))

    def undo(self) -> None:
        with torch.no_grad():
            while self.restorers:
                self.restorers.pop()()


def _described(x: Tensor) -> Value:
    return Value(tuple(x.shape) if is_strided(x) else (), x.dtype, x.numel())
