"""A call with a lazy operand, and what is known of all calls with its key."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor.layout.dim import Dim
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Owners
from hyper_dtensor.planner import op_plan, owned
from hyper_dtensor.planner.solver import Problem
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.coded.indexing import with_own_positions
from hyper_dtensor.rules.decision import Composite, Signature
from hyper_dtensor.rules.schema import Schema, map_leaves
from hyper_dtensor.runtime.aliasing import inplace_geometry
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.execution.composite import CompositeRunner
from hyper_dtensor.runtime.execution.frame import Frame
from hyper_dtensor.runtime.execution.runner import Runner
from hyper_dtensor.runtime.handlers import mixed_operands
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.lazy.formulas import Formula
from hyper_dtensor.runtime.redistribute import moves

_MAX_STUDIES = 2048

Counting = tuple[tuple[int, int], ...]  # positions among the indices, each with its counting dim


class _Study:
    """What all calls with one key have in common."""

    def __init__(self, call: Call, counting: Counting) -> None:
        self.call = call
        with _compat.no_dispatch_modes():
            self._own = with_own_positions(call, dict(counting)) if counting else None
            self.plan = op_plan.from_rule(call, self._own) if self._own else owned.plan(call)

    @property
    def has_own_plan(self) -> bool:
        return self._own is not None

    @cached_property
    def runner(self) -> Runner | CompositeRunner:
        plan = self.plan
        return CompositeRunner(self.call, plan) if isinstance(plan, Composite) else Runner(plan)

    @cached_property
    def formula(self) -> Formula | None:
        with _compat.no_dispatch_modes():
            return Formula.of(self.call)

    @cached_property
    def target_dims(self) -> Sequence[Dim]:
        """The layout in which the written operand would suit the others best."""
        call = self.call
        with _compat.no_dispatch_modes():
            facts = self._own or op_plan.decide(call)
        if not isinstance(facts, Signature):
            return call.first.dims
        inputs, outputs = [o.spec for o in call.operands], [o and o.spec for o in call.outputs]
        return Problem(facts, inputs, outputs).solve().inputs[0].dims


_studies: dict[tuple[Any, ...], _Study] = {}
forget = _studies.clear


class LazyCall:
    """One call, whose sharded operands are on `mesh`."""

    def __init__(self, schema: Schema, named: dict[str, Any], mesh: Mesh) -> None:
        self.schema, self.named, self.mesh = schema, named, mesh
        self.tensors: list[Any] = [x for _, _, x in schema.walk(named, Tensor)]
        self.counting: Counting = ()

    @cached_property
    def study(self) -> _Study:
        schema = self.schema
        key = Frame(schema, *schema.unbind(self.named)).key, self.mesh, self.counting
        if (found := _studies.get(key)) is None:
            if len(_studies) >= _MAX_STUDIES:
                _studies.clear()
            specs = [wrapper.spec_on(self.mesh, x) for x in self.tensors]
            call = Call(schema, self.mesh, schema.replace(self.named, Tensor, specs))
            found = _studies[key] = _Study(call, self.counting)
        return found

    @property
    def is_plain(self) -> bool:
        return all(lazy.is_plain(x) or not isinstance(x, ShardedTensorBase) for x in self.tensors)

    @cached_property
    def sites(self) -> set[Owners]:
        """Where its owned operands are. Such an op may only read a lazy tensor."""
        return {x._spec.owners for x in self.tensors if isinstance(x, ShardedTensorBase)} - {()}

    def on(self, tensors: Sequence[Tensor]) -> LazyCall:
        found = LazyCall(self.schema, self.schema.replace(self.named, Tensor, tensors), self.mesh)
        found.counting = self.counting
        return found

    def run_on(self, tensors: Sequence[Tensor]) -> Any:
        """Run the op on stand-ins. Where it returns one, the result is the original."""
        other = self.on(tensors)
        if self.counting and other.study.has_own_plan and not self.is_plain:
            other = LazyCall(
                self.schema, mixed_operands.prepared(self.schema, other.named), self.mesh
            )
            other.counting = self.counting
            result = other.study.runner(*self.schema.unbind(other.named))
        else:
            result = self.schema.run(other.named)
        if not self.schema.written:
            return result
        originals = dict(zip(map(id, tensors), self.tensors, strict=True))
        return map_leaves(lambda leaf: originals.get(id(leaf), leaf), result)


def current(x: Tensor, schema: Schema) -> Tensor:
    if torch.is_grad_enabled():
        inplace_geometry.check_use(x)
    return moves.current(x, schema.packet)


def is_ordinary(x: Tensor, mesh: Mesh) -> bool:
    if isinstance(x, ShardedTensorBase):
        return x._spec.mesh is mesh
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_quantized
