"""Ask torch what one device would return for a call whose tensors are only specs."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import symbolic
from hyper_dtensor.layout.spec import Spec, memory_order
from hyper_dtensor.rules.schema import Schema, flatten

_SMALL = 4096  # elements
_AFFORDABLE = 2**24  # elements, for one run of a real kernel on whole tensors
_UNPREDICTABLE = ("dynamic_output_shape", "nondeterministic_seeded")  # tags
_ABOUT_DTYPES = re.compile(r"not implemented for '|dtype|scalar type|\bbool|complex", re.IGNORECASE)
_MAX_ACCEPTED = 4096
_accepted: set[Hashable] = set()  # miniatures whose dtypes the real kernel has taken


class UnknownOutputs(Exception):
    """The outputs' shapes depend on values, or the op has no meta kernel."""


class Probe:
    """One call, on `device`. Its `arguments` have specs in place of tensors."""

    def __init__(self, schema: Schema, arguments: Mapping[str, Any], device: str) -> None:
        self.schema, self.arguments, self.device = schema, arguments, device
        self.specs = [spec for _, _, spec in schema.walk(arguments, Spec)]
        self.safe_value = int(schema.has_tag("pointwise"))  # a safe divisor, or else a safe index

    @functools.cached_property
    def symbolic_mode(self) -> Any:
        """The mode that the call's symbolic sizes need, or None if it has none."""
        sizes = [(spec.shape, spec.strides) for spec in self.specs]
        return symbolic.fake_mode_for([*sizes, *self.arguments.values()])

    def blank_results(self) -> Any:
        """The op's results, without their values. Raises what one device raises for a misuse."""
        if self.schema.has_tag("data_dependent_output"):
            raise UnknownOutputs
        with _compat.no_dispatch_modes():
            if self.symbolic_mode:
                with self.symbolic_mode:
                    return self._on_blanks(self.device)
            try:
                return self._meta_results()
            except Exception:
                if any(map(self.schema.has_tag, _UNPREDICTABLE)):
                    raise UnknownOutputs from None
        # Meta kernels can be missing, too strict, or raise another type than the real kernel.
        return self._filled_with(0)

    def real_results(self, blank: Any) -> Any:
        """The real kernel's results where `blank` may have other strides, or else None."""
        if self.schema.is_view or not self.schema.is_harmless or self.symbolic_mode:
            return None
        if any(map(_has_tied_strides, self.specs)) and max(self._sizes(blank)) <= _AFFORDABLE:
            with contextlib.suppress(Exception):  # of our values
                return self._filled_with(self.safe_value)
        return None

    def meta_and_real(self) -> list[tuple[Any, Any]]:
        """Each result of the meta kernel beside the real one's. Raises if the call is too large."""
        with _compat.no_dispatch_modes():
            blank = flatten(self._meta_results())
        if sum(self._sizes(blank)) > _AFFORDABLE:
            raise UnknownOutputs
        return list(zip(blank, flatten(self._filled_with(self.safe_value)), strict=True))

    def check_dtypes(self) -> None:
        """Raise if the real kernel refuses these dtypes, which meta kernels often accept.

        The call itself would raise only on the ranks that reach the kernel, or on none.
        """
        if (key := self._miniature_key()) in _accepted:
            return
        free = [range(spec.ndim) for spec in self.specs]
        try:
            results = self._in_miniature(free, "meta", 0)
        except Exception:  # other arguments don't fit the miniature, so it can tell us nothing
            return
        try:
            if all(t.numel() <= _SMALL for t in results if isinstance(t, Tensor)):
                self._in_miniature(free, self.device, 0)
        except Exception as error:
            # With TORCH_SHOW_CPP_STACKTRACES, C++ frames follow the message.
            if _ABOUT_DTYPES.search(str(error).partition("\nException raised from")[0]):
                raise
        if len(_accepted) >= _MAX_ACCEPTED:
            _accepted.clear()
        _accepted.add(key)

    def _miniature_key(self) -> Hashable:
        def kind(value: Any) -> Hashable:
            if not isinstance(value, Spec):
                return repr(value)
            return value.dtype, *(min(n, 2) for n in symbolic.example(value.shape))

        values = flatten([*self.arguments.values()])
        return self.schema, self.device, torch.get_default_dtype(), *map(kind, values)

    def check_empty(self, blank: Any) -> None:
        """Raise if the real kernel refuses its one operand, which is empty, as `max` does.

        The meta kernel gave `blank`, and no rank would get as far as the real one.
        """
        if not self.symbolic_mode and sum(self._sizes(blank)) <= _AFFORDABLE:
            self._filled_with(0)

    def real_orders(self, free: Sequence[Collection[int]]) -> list[tuple[int, ...] | None]:
        """The memory order of each output of the real kernel, with the `free` dims cut to two."""
        try:
            found = self._in_miniature(free, self.device, self.safe_value)
        except Exception:  # a misuse, which the call itself will report
            return []
        return [memory_order(t.shape, t.stride()) if isinstance(t, Tensor) else None for t in found]

    def _sizes(self, results: Any) -> list[int]:
        made = [t.numel() for t in flatten(results) if isinstance(t, Tensor)]
        return [spec.numel for spec in self.specs] + made

    def _meta_results(self) -> Any:
        # Meta tensors have no device, on which the dtypes and shapes of extra results often depend.
        is_fake = len(self.schema.returned) > 1
        with _compat.fake_mode() if is_fake else contextlib.nullcontext():
            results = self._on_blanks(self.device if is_fake else "meta")
            return _compat.corrected_meta(self.schema.op, results)

    def _on_blanks(self, device: str) -> Any:
        return _run(self.schema, self.arguments, [_blank(spec, device) for spec in self.specs])

    def _filled_with(self, value: int) -> Any:
        with _compat.no_dispatch_modes():
            tensors = [_blank(spec, self.device).fill_(value) for spec in self.specs]
            return _run(self.schema, self.arguments, tensors)

    def _in_miniature(self, free: Sequence[Collection[int]], device: str, fill: int) -> list[Any]:
        with _compat.no_dispatch_modes():
            small = [_miniature(s, d, device, fill) for s, d in zip(self.specs, free, strict=True)]
            return flatten(_run(self.schema, symbolic.example(self.arguments), small))


def _blank(spec: Spec, device: str) -> Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)


def _has_tied_strides(spec: Spec) -> bool:
    """As overlapping windows have. Meta kernels break such a tie unlike the real ones."""
    telling = [step for n, step in zip(spec.shape, spec.strides, strict=True) if n > 1 and step]
    return len(set(telling)) < len(telling)


def _miniature(spec: Spec, free: Collection[int], device: str, fill: int) -> Tensor:
    shape = [min(n, 2) if d in free else n for d, n in enumerate(symbolic.example(spec.shape))]
    strides, step = [0] * spec.ndim, 1
    for d in sorted(range(spec.ndim), key=lambda d: (spec.strides[d], spec.shape[d])):
        if spec.strides[d]:
            strides[d], step = step, step * max(shape[d], 1)
    return torch.full([step], fill, dtype=spec.dtype, device=device).as_strided(shape, strides)


def _run(schema: Schema, arguments: Mapping[str, Any], tensors: Sequence[Tensor]) -> Any:
    named = schema.replace(arguments, Spec, tensors)
    device = tensors[0].device if tensors else "meta"
    for name, value in (("device", device), ("generator", None), ("pin_memory", None)):
        if named.get(name) is not None:
            named[name] = value
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the call itself gives them again
        return schema.run(named)
