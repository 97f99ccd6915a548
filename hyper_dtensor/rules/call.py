"""`Call`: one op with specs in place of its tensors, and the outputs that one device would give."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.schema import Schema, flatten, is_ordinary, unflatten


class UnknownOutputs(Exception):
    """The outputs' shapes depend on values, or the op has no meta kernel."""


class Operand(NamedTuple):
    name: str
    item: int | None  # the position in a list argument
    spec: Spec

    @property
    def title(self) -> str:
        return self.name if self.item is None else f"{self.name}[{self.item}]"


class Output(NamedTuple):
    spec: Spec  # replicated
    offset: int  # of a view, from its input


class Call:
    """`call["dim"]` reads an argument, and `call["self"]` a tensor's `Spec`."""

    def __init__(self, schema: Schema, mesh: Mesh, arguments: Mapping[str, Any]) -> None:
        self.schema, self.mesh, self.arguments = schema, mesh, arguments
        self.operands = [Operand(*found) for found in schema.walk(arguments, Spec)]
        # Meta tensors have no device, and a few kernels' dtypes, shapes or strides depend on it.
        self.needs_device = len(schema.returned) > 1

    def __getitem__(self, name: str) -> Any:
        value = self.arguments[name]
        if name in self.schema.by_type and isinstance(value, (int, float, complex)):
            raise KeyError(f"a plan is reused for every value of {name}, so its rule can't read it")
        return value

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.arguments else default

    def is_tensor(self, name: str) -> bool:
        return isinstance(self.arguments.get(name), Spec)

    @property
    def first(self) -> Spec:
        return self.operands[0].spec

    @property
    def written(self) -> list[int]:
        """The operands that the op writes. Running statistics are only read outside training."""
        names = self.schema.written
        if self.arguments.get("training") is False:
            names -= {"running_mean", "running_var"}
        return [i for i, operand in enumerate(self.operands) if operand.name in names]

    def dims(self, name: str, ndim: int) -> list[int]:
        """The dims that an argument names, from 0. None, `[]` and no such argument mean all."""
        value = self.get(name)
        listed = [value] if isinstance(value, int) else value or range(ndim)
        if not all(-max(ndim, 1) <= d < max(ndim, 1) for d in listed):
            _ = self.outputs  # raises what one device raises
            raise UnknownOutputs
        return sorted({d % ndim for d in listed}) if ndim else []

    @property
    def is_replicated(self) -> bool:
        return all(operand.spec.is_replicated for operand in self.operands)

    @property
    def has_ordinary_scalars(self) -> bool:
        values = flatten([self.arguments[name] for name in self.schema.by_type])
        return all(is_ordinary(v) for v in values if isinstance(v, (int, float, complex)))

    @cached_property
    def results(self) -> list[Any]:
        """For each of the op's results an `Output`, a list of them, or None if it is no tensor."""
        if not self.schema.returned:
            return []
        with _compat.no_dispatch_modes(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the real kernel gives them again
            result = self._probe()
        found = [self._describe(leaf) for leaf in flatten(result)]
        nested = unflatten(result, iter(found))
        return list(nested) if len(self.schema.returned) > 1 else [nested]

    @cached_property
    def outputs(self) -> list[Output | None]:
        return [leaf for r in self.results for leaf in (r if isinstance(r, list) else [r])]

    @property
    def output(self) -> Spec:
        """The first output on one device."""
        assert self.outputs[0] is not None
        return self.outputs[0].spec

    def _describe(self, leaf: Any) -> Output | None:
        if not isinstance(leaf, Tensor):
            return None
        if leaf.layout != torch.strided:
            raise UnknownOutputs
        spec = Spec.replicated(self.mesh, leaf.shape, leaf.stride(), leaf.dtype)
        return Output(spec, int(leaf.storage_offset()))

    def _probe(self) -> Any:
        if self.schema.has_tag("data_dependent_output"):
            raise UnknownOutputs
        device = self.mesh.device if self.needs_device else "meta"
        try:
            with _compat.fake_mode() if self.needs_device else contextlib.nullcontext():
                return self._run(device, lambda t: t)
        except Exception:
            if self.schema.has_tag("dynamic_output_shape") or self.schema.has_tag(
                "nondeterministic_seeded"
            ):
                raise UnknownOutputs from None
        # Meta kernels can be missing, too strict, or raise another type than the real kernel.
        try:
            return self._run(self.mesh.device, Tensor.zero_)
        except torch.OutOfMemoryError:
            raise UnknownOutputs from None

    def _run(self, device: str, fill: Callable[[Tensor], Tensor]) -> Any:
        specs = [operand.spec for operand in self.operands]
        blanks = [
            fill(torch.empty_strided(s.shape, s.strides, dtype=s.dtype, device=device))
            for s in specs
        ]
        named = self.schema.replace(self.arguments, Spec, blanks)
        for name, value in (("device", device), ("generator", None), ("pin_memory", None)):
            if named.get(name) is not None:
                named[name] = value
        args, kwargs = self.schema.unbind(named)
        return self.schema.op(*args, **kwargs)
