"""One parameter with its gathered copy, and the ways in which a layer is shown that copy.

Where the copy differs only in layout, the parameter itself views it for a while. Otherwise the
modules hold a stand-in, as they always do with local batches: see local_weights.py.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import modules
from hyper_dtensor.layout.dim import restricted
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.parallel.fsdp import stand_in
from hyper_dtensor.parallel.fsdp.offload import Offloader
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import grad_routes
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import differentiable

CAUSE = Cause("fully_sharded", "its layer is about to run", is_explicit=True)


class Slot(NamedTuple):
    """Where a parameter is held, and the names of the mesh axes to gather it over."""

    holders: list[tuple[nn.Module, str]]
    axes: frozenset[str]
    name: str

    def get(self) -> Any:
        module, name = self.holders[0]
        return stand_in.parameter_of(modules.own_parameters(module).get(name))

    def put(self, x: Tensor, instead_of: Tensor) -> None:
        for module, name in self.holders:
            if (table := modules.own_parameters(module)).get(name) is instead_of:
                table[name] = x


class Weight:
    """`source` is what `slot` held, and `copy` has memory only while it is in use."""

    is_guarded = True  # an op that touches the freed copy has it gathered again

    def __init__(self, slot: Slot, source: ShardedTensorBase, spec: Spec, device: torch.device):
        self.watch(slot, source, spec)
        with torch.inference_mode(False):
            self.copy = wrapper.new(buffers.blank(spec, device), spec)
        self.copy._local.untyped_storage().resize_(0)
        self.state = wrapper.alias_state_of(self.copy)
        alias_state.extras_of(self.state).is_regathered = True
        self._counter = alias_state.count_writes(self.copy)
        self.stamp = _compat.version(self._counter)

    def watch(self, slot: Slot, source: ShardedTensorBase, spec: Spec) -> None:
        self.slot, self.source, self.place = slot, source, _place(source)
        # Before it is reduced, on the fullest rank.
        self.gradient_nbytes = grad_routes.aligned(spec.with_dtype(source.dtype).largest_nbytes)
        self.is_shown = False
        self.on_gradient: Callable[[Weight], None] = lambda _: None

    def fill(self, value: ShardedTensorBase) -> None:
        modules.move_memory(self.copy._local, value._local)

    def free(self) -> None:
        self.copy._local.untyped_storage().resize_(0)

    def show(self) -> None:
        """Have the layer's ops read the copy, which must be filled."""
        raise NotImplementedError

    def hide(self) -> None:
        """Undo `show`, and pass on what the layer wrote."""
        raise NotImplementedError

    def await_gradient(self) -> None:
        """Have `on_gradient` called before a gradient is accumulated, if the copy is shown."""

    def has_source(self) -> bool:
        """`p.data = ...` takes it away."""
        return self.place == _place(self.source)

    def is_written(self) -> bool:
        return self.stamp != _compat.version(self._counter)

    def forget_writes(self) -> None:
        self.stamp = _compat.version(self._counter)

    def _keep_writes(self, value: Tensor, target: ShardedTensorBase) -> None:
        """A forward pass may change its own weights, as an embedding with `max_norm` does."""
        self.forget_writes()
        with torch.no_grad():
            new = differentiable.redistribute(value.detach(), target._spec, CAUSE).to(target.device)
            target.copy_(torch.where(new != target.to(new.dtype), new, target))


class _InPlace(Weight):
    """The parameter views the copy. Hiding it is always right, since ops then read the shard."""

    shard: ShardedTensorBase  # the parameter's own memory, while the copy is shown
    _is_hooked = False

    def show(self) -> None:
        if not self.is_shown:
            x = self.source
            if other := _shown.get(id(x)):
                other.hide()
            self.shard = wrapper.view(x, x._local, x._spec, 0)
            x._local, x._spec, x._alias_state = self.copy._local, self.copy._spec, self.state
            self.is_shown, _shown[id(x)] = True, self

    def hide(self) -> None:
        if not self.is_shown:
            return
        x, shard = self.source, self.shard
        del self.shard, _shown[id(x)]
        self.is_shown = False
        if x._alias_state is self.state:
            x._local, x._spec, x._alias_state = shard._local, shard._spec, shard._alias_state
            if self.is_written():
                self._keep_writes(self.copy, shard)
        elif (x.shape, x.dtype, x.device) == (shard.shape, shard.dtype, shard.device):
            self._keep_writes(x, shard)  # it was given other data, as by `p.data = ...`
            wrapper.rebind(x, shard)
        else:
            self.forget_writes()

    def await_gradient(self) -> None:
        if not self._is_hooked and self.source.requires_grad:
            self._is_hooked, hook = True, _OnGradient(id(self.source))
            if hook not in _compat.gradient_hooks(self.source).values():
                self.source.register_hook(hook)


_shown: dict[int, _InPlace] = {}  # by the parameter's id


@dataclass(frozen=True)
class _OnGradient:
    """It stays on the parameter, so it holds nothing."""

    key: int
    __torch_unserializable__ = True

    def __call__(self, grad: Tensor | None) -> None:
        if weight := _shown.get(self.key):
            weight.on_gradient(weight)


class _Replaced(Weight):
    """The modules hold a stand-in, which is the same object in every pass."""

    def __init__(
        self,
        slot: Slot,
        source: ShardedTensorBase,
        spec: Spec,
        device: torch.device,
        offloader: Offloader | None,
    ) -> None:
        super().__init__(slot, source, spec, device)
        home = shard_of(source)._spec.reduced.dense()
        download = None
        if offloader:
            download = functools.partial(offloader.download, parameter=source, spec=home)
        on_gradient = functools.partial(_pass_gradient, weakref.ref(self), download)
        self.stand_in = stand_in.make(source, self.copy, on_gradient)

    def show(self) -> None:
        stand_in.link(self.stand_in)  # also if another micro-batch has left it shown
        if not self.is_shown:
            self.slot.put(self.stand_in, instead_of=self.source)
            self.is_shown, self.version = True, _compat.version(self.stand_in)

    def hide(self) -> None:
        if not self.is_shown:
            return
        self.slot.put(self.source, instead_of=self.stand_in)
        stand_in.restore_ties(self.stand_in)
        self.is_shown = False
        if self.stand_in._alias_state is not self.state or self.is_written():
            # Like the write itself, the one to the parameter is hidden from autograd, or is not.
            target: Any = shard_of(self.source)
            is_seen = _compat.version(self.stand_in) != self.version
            self._keep_writes(self.stand_in, target if is_seen else target.data)
            wrapper.rebind(self.stand_in, self.copy)
            stand_in.link(self.stand_in, anew=True)


def _pass_gradient(
    reference: Callable[[], Weight | None],
    download: Callable[[Tensor], Tensor] | None,
    grad: Tensor,
) -> Tensor:
    if (weight := reference()) and weight.is_shown:
        weight.on_gradient(weight)
    return download(grad) if download else grad


def weight_of(
    slot: Slot, source: ShardedTensorBase, dtype: torch.dtype | None, offloader: Offloader | None
) -> Weight:
    shard = shard_of(source)
    own = shard._spec
    kept = [axis for axis, name in enumerate(own.mesh.names) if name not in slot.axes]
    spec = own.placed(restricted(d, kept) for d in own.dims).dense()
    if dtype and source.is_floating_point():
        spec = spec.with_dtype(dtype)
    if offloader and source.is_cpu:
        return _Replaced(slot, source, spec, offloader.device, offloader)
    if spec.dtype == own.dtype and is_dense(source):
        return _InPlace(slot, source, spec, source.device)
    return _Replaced(slot, source, spec, source.device, None)


def is_dense(x: ShardedTensorBase) -> bool:
    return x._spec.strides == x._spec.dense().strides and not _compat.tensor_base.storage_offset(x)


def shard_of(x: ShardedTensorBase) -> ShardedTensorBase:
    """`x` in its own layout, also while it views a gathered copy."""
    return weight.shard if (weight := _shown.get(id(x))) else x


def _place(x: ShardedTensorBase) -> tuple[Any, ...]:
    """Which memory `x` views. Unlike the alias state, its extras don't keep that memory alive."""
    x = shard_of(x)
    extras = alias_state.extras_of(wrapper.alias_state_of(x))
    return extras, x._spec, _compat.tensor_base.storage_offset(x)
