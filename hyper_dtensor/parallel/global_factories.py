"""Make a planned module's plain constants, ranges and broadcasts lazy, if they have a global size.

A torch function mode sees them, but costs every op a Python call. So it watches a whole forward
only once for each size of input. Later ones are watched until they have passed the lines that made
such tensors, and not at all if those saved nothing, as in most models.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from hyper_dtensor import _compat
from hyper_dtensor._compat import compiler, modules, transforms, unallocated
from hyper_dtensor.comm.user_frames import is_our_call, torch_caller
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec, dense_strides
from hyper_dtensor.planner import laziness
from hyper_dtensor.runtime.core.containers import map_tensors, tensors_in
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.lazy.values import Range, Stored
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable

MIN_SIZE = 128  # from this global size on, small tensors count too: large ones are made of them
MIN_RANKS = 8  # and on so many ranks any range does, since it may index the samples

Line = tuple[Any, int]  # a code object, and an instruction in it
Kind = tuple[int, bool]  # the inputs' order of magnitude, and whether the module trains

_CONSTANTS = (torch.zeros, torch.ones, torch.full)
_BROADCASTS = (Tensor.expand, Tensor.expand_as, Tensor.repeat, Tensor.broadcast_to)
_WATCHED = frozenset((*_CONSTANTS, *_BROADCASTS, torch.arange))
_OUTPUT = Cause("forward", "it returns a plain tensor")


def watch(root: nn.Module) -> None:
    hooks = _Hooks()
    root.register_forward_pre_hook(hooks.enter, with_kwargs=True)
    root.register_forward_hook(hooks.leave, always_call=True)


class _Hooks:
    def __init__(self) -> None:
        self.lines: dict[Kind, Counter[Line]] = {}

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if (outer := lazy.thread.forward) and outer.is_running():
            return
        if outer:  # an interrupt skips the hook that ends a call
            outer.close()
        tensors = tensors_in((*args, *kwargs.values()))
        split = [x for x in tensors if isinstance(x, ShardedTensorBase) and x._spec.sharded_axes]
        if split and lazy.is_allowed(split[0]._spec.mesh) and not transforms.are_active():
            kind = sum(x._spec.numel for x in split).bit_length(), module.training
            if kind not in self.lines and any(map(modules.is_compiled, module.modules())):
                self.lines[kind] = Counter()  # it would compile again once the mode is gone
            if self.lines.get(kind, True) and _may_take_fast_path(module):
                return
            lazy.thread.forward = _Forward(split, self.lines, kind, sys._getframe(1))

    def leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        forward = lazy.thread.forward
        if forward is None or not forward.is_ended_by(sys._getframe(1)):
            return None
        forward.close()
        if forward.is_learning and not sys.exc_info()[0]:
            self.lines[forward.kind] = forward.lines if forward.is_worthwhile else Counter()
        return map_tensors(_settled, output) if forward.has_lazy_tensors else None

    def __getstate__(self) -> dict[str, Any]:
        return {"lines": {}}


def _may_take_fast_path(root: nn.Module) -> bool:
    """A function mode would turn that path off, and only it gives zeros at padded positions."""
    found = modules.contents_of(root)[0]
    return any([isinstance(each, nn.TransformerEncoder) and not each.training for each in found])


def _settled(x: Any) -> Any:
    """A result is what it would be with no laziness, so that one rank alone may read it."""
    own = lazy.of(x)
    if own is None:
        return x
    own.is_temporary = False
    if own.is_plain or own.shards is not None:
        memory = lazy.memory_of(x)
    if not own.is_plain:
        return x
    return differentiable.full_tensor(x, _OUTPUT) if x.requires_grad else memory


class _Forward(TorchFunctionMode):
    """One call of a planned module."""

    def __init__(
        self, inputs: Sequence[Any], known: dict[Kind, Counter[Line]], kind: Kind, frame: Any
    ) -> None:
        self.kind, self.frame = kind, frame
        self.has_lazy_tensors = self.is_worthwhile = False
        self.is_learning = kind not in known
        self.is_watching = self.is_learning or bool(known[kind])
        if self.is_watching:
            self.inputs, self.device = [x._spec for x in inputs], inputs[0].device
            self.mesh: Mesh = max((spec.mesh for spec in self.inputs), key=lambda m: len(m.ranks))
            self._ranks = max(spec.mesh.count(spec.sharded_axes) for spec in self.inputs)
            self.lines = Counter(known.get(kind))  # those that were passed, or else are to come
            self._handle: Any = None
            self._thread = threading.get_ident()
            self.__enter__()

    def is_running(self) -> bool:
        frame = sys._getframe(1)
        while frame is not None and frame is not self.frame:
            frame = frame.f_back  # type: ignore[assignment]
        return frame is not None

    def is_ended_by(self, frame: Any) -> bool:
        """After an exception, torch calls the hook from the caller of the frame that began."""
        return frame is self.frame or not self.is_running()

    def close(self) -> None:
        self._stop()
        lazy.thread.forward = self.frame = None

    def _stop(self, *_: Any) -> None:
        if self.is_watching and threading.get_ident() == self._thread:
            self.is_watching = False
            unallocated.remove_function_mode(self)
            if self._handle:
                self._handle.remove()

    @compiler.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or func not in _WATCHED:
            return func(*args, **kwargs or {})
        is_free = lazy.thread.forward is self and lazy.is_allowed(self.mesh)
        is_free = is_free and not transforms.are_active() and _compat.backward_id() < 0
        if not is_free or is_our_call():
            return func(*args, **kwargs or {})
        found = self._lazily(func, args, kwargs or {})
        if found is None:
            return func(*args, **kwargs or {})
        self.has_lazy_tensors, caller = True, torch_caller()
        self.lines[caller.f_code, caller.f_lasti] += 1 if self.is_learning else -1
        if not (self.is_learning or +self.lines or self._handle):
            # A mode can't leave the stack from inside a call.
            self._handle = register_module_forward_pre_hook(self._stop)
        return found

    def _lazily(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        numbers = (n for each in (*args, *kwargs.values()) for n in _sizes_in(each))
        if self._global_sizes.isdisjoint([_length(args)] if func is torch.arange else numbers):
            return None
        if func in _BROADCASTS:
            x = args[0]
            if type(x) is not Tensor or x.requires_grad or x.layout != torch.strided or x.is_nested:
                return None
            if x.is_complex() or x.is_neg() or x.is_quantized or transforms.has_tangent(x):
                return None
            with _compat.no_dispatch_modes():
                model = func(torch.empty_like(x, device="meta"), *args[1:], **kwargs)
            if (
                x.device != self.device
                or model.numel() == x.numel()
                or not self._is_global(model, func)
            ):
                return None
            with torch.inference_mode(x.is_inference()):
                alias = lazy.standing_for(x, self.mesh)
            return func(alias, *args[1:], **kwargs)
        if kwargs.keys() - {"dtype", "device", "size", "fill_value"} or tensors_in((args, kwargs)):
            return None
        with _compat.no_dispatch_modes():
            if func is torch.arange:  # whose own meta kernel is slow
                dtype = kwargs.get("dtype") or torch.int64
                model = torch.empty(_length(args), dtype=dtype, device="meta")
            else:
                model = func(*args, **{**kwargs, "device": "meta"})
        device = torch.empty(0, device=kwargs.get("device")).device
        if device != self.device or model.is_complex() or not self._is_global(model, func):
            return None
        spec = Spec.replicated(self.mesh, model.shape, dense_strides(model.shape), model.dtype)
        if func is torch.arange:
            if model.dtype not in (torch.int32, torch.int64):
                return None
            return lazy.make(Range(range(*args), model.dtype, device), spec, device, is_plain=True)
        fill = {torch.zeros: 0, torch.ones: 1}.get(
            func, kwargs.get("fill_value", args[-1:] and args[-1])
        )
        scalar = torch.full((), fill, dtype=model.dtype, device=device)
        return lazy.make(Stored(scalar.expand(model.shape)), spec, device, is_plain=True)

    @cached_property
    def _global_sizes(self) -> set[int]:
        """The sizes of the inputs' split dims, also flattened with the first two."""
        found = set()
        for spec in self.inputs:
            found |= {n for d, n in enumerate(spec.shape) if spec.is_split(d)}
            found |= (
                {math.prod(spec.shape[:2])} if spec.is_split(*range(min(spec.ndim, 2))) else set()
            )
        return found - {0, 1}

    def _is_global(self, model: Tensor, func: Callable[..., Any]) -> bool:
        largest = max(self._global_sizes.intersection(model.shape), default=0)
        is_large = model.nbytes >= laziness.MIN_NBYTES
        is_large |= func is torch.arange and self._ranks >= MIN_RANKS
        return largest > 0 and model.numel() > 0 and (largest >= MIN_SIZE or is_large)


def _length(bounds: Sequence[Any]) -> int:
    """Of the range, or 0 if they don't make one of integers."""
    is_range = 0 < len(bounds) < 4 and all(type(n) is int for n in bounds) and all(bounds[2:])
    return len(range(*bounds)) if is_range else 0


def _sizes_in(value: Any) -> Sequence[int]:
    if isinstance(value, Tensor):
        return () if value.is_nested else value.shape
    listed = value if isinstance(value, (tuple, list)) else (value,)
    return [n for n in listed if type(n) is int]
