"""Weights as a layer sees them with local batches: whole along the batch axes, and off them.

A layer holds stand-ins, which are plain tensors if the model has no other axes. Their gradients
reach the parameters as pending averages, and from there on are reduced as any others.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import modules
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.parallel.batch_axes import BatchAxes
from hyper_dtensor.parallel.fsdp import stand_in
from hyper_dtensor.parallel.fsdp.gathered_params import GatheredParams
from hyper_dtensor.parallel.fsdp.offload import Offloader
from hyper_dtensor.parallel.fsdp.weight import Slot, Weight
from hyper_dtensor.runtime import dispatch, native
from hyper_dtensor.runtime.collectives import rank_check
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.containers import tensors_in
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import leaf_hooks, widening

_FREED = (
    "a fully sharded weight is used while its layer is not gathered, which with local_batches=True "
    "nothing can make up for. Have the layer's forward return what backward starts from, and "
    "clones of weights, not views. Or pass keep_gathered=True to the plan."
)


class _Local(Weight):
    """`seen` is what the stand-in is an alias of.

    Its methods run several times in a step for each parameter, where DDP runs no Python.
    """

    seen: Any

    def make_stand_in(self, seen: Tensor, gradient: _Gradient, log: GradientLog | None) -> None:
        source = self.source
        widening.mark_parameter(source)  # its memory may be newer than the plan
        self._shard, self._memory = source._local, wrapper.local_of(seen)
        self._tables = [(modules.own_parameters(each), name) for each, name in self.slot.holders]
        direct = (log, self.slot.name) if log else None
        self.seen, self.stand_in = seen, stand_in.make(source, seen, gradient, direct)

    def has_source(self) -> bool:
        x = self.source
        return (x._local is self._shard and x._spec is self.place[1]) or super().has_source()

    def show(self) -> None:
        stand_in.link(self.stand_in)
        if not self.is_shown:
            self._swap(self.source, self.stand_in, True)

    def hide(self) -> None:
        if not self.is_shown:
            return
        x = self.stand_in
        self._swap(x, self.source, False)
        stand_in.restore_ties(x)
        memory = x if self.seen is self._memory else x._local
        if not _compat.is_alias(memory, self._memory) or self.is_written():
            # Like the write itself, the one to the parameter is hidden from autograd, or is not.
            target: Any = self.source if self.is_seen_written() else self.source.data
            self._keep_writes(x, target)
            if isinstance(x, ShardedTensorBase):
                wrapper.rebind(x, self.seen)
            else:
                x.data = self.seen
            stand_in.link(x, anew=True)

    def meet_gradient(self) -> None:
        if self.is_shown:
            self.on_gradient(self)

    def is_seen_written(self) -> bool:
        """Whether the stand-in was written other than through its `.data`."""
        return False

    def _swap(self, old: Tensor, new: Tensor, is_shown: bool) -> None:
        self.is_shown = is_shown
        for table, name in self._tables:
            if table.get(name) is old:
                table[name] = new


class _Copy(_Local):
    def __init__(
        self,
        slot: Slot,
        source: ShardedTensorBase,
        batch: BatchAxes,
        dtype: torch.dtype | None,
        offloader: Offloader | None,
    ) -> None:
        offloader = offloader if source.is_cpu else None
        spec = batch.inside(source._spec).dense()
        if dtype and source.is_floating_point():
            spec = spec.with_dtype(dtype)
        super().__init__(slot, source, spec, offloader.device if offloader else source.device)
        # The counter is the copy's memory, so a plain layer's writes are counted too.
        seen = self.copy if batch.inner else self._counter
        self.make_stand_in(seen, _Gradient(self, batch, offloader), None)
        self.is_guarded = batch.inner is not None
        with torch.inference_mode(False):
            self._data = vars(self.stand_in)["_data"] = self._counter.data
        self.forget_writes()
        self.free()

    def is_seen_written(self) -> bool:
        return super().is_written()

    def is_written(self) -> bool:
        return super().is_written() or self._data_stamp != _compat.version(self._data)

    def forget_writes(self) -> None:
        super().forget_writes()
        self._data_stamp = _compat.version(self._data)

    def fill(self, value: ShardedTensorBase) -> None:
        _set_access_error(self.copy._local, None)
        super().fill(value)

    def free(self) -> None:
        _set_access_error(self.copy._local, None)
        super().free()
        if not self.is_guarded:
            _set_access_error(self.copy._local, _FREED)


def _set_access_error(x: Tensor, message: str | None) -> None:
    """With a message, kernels raise it where they would crash on freed memory."""
    if not modules.set_access_error(x, message) and native.extension:
        native.extension.set_access_error(x, message)


class _Alias(_Local):
    """The layer reads and writes the parameter's own memory."""

    def __init__(self, slot: Slot, source: ShardedTensorBase, log: GradientLog) -> None:
        self.watch(slot, source, source._spec)
        self.is_guarded, batch = False, log.batch
        with torch.inference_mode(False):
            gradient = _Gradient(self, batch, None)
            self.make_stand_in(batch.alias(source), gradient, None if batch.inner else log)

    def meet_gradient(self) -> None:
        self.on_gradient(self)  # shown or not, as its native node logs it

    def is_written(self) -> bool:
        return False

    def forget_writes(self) -> None:
        pass

    def _keep_writes(self, value: Tensor, target: ShardedTensorBase) -> None:
        """A plain stand-in's version counts even the writes to its parameter's `.data`."""
        if isinstance(value, ShardedTensorBase):
            super()._keep_writes(value, target)
        else:
            self.seen.data.copy_(value.detach())


class _Aliases(GatheredParams):
    """Weights with nothing to gather or to free."""

    takes_memory = False

    def start(self) -> None:
        self.source_stamps = []
        self.on_start(self)

    def unshard(self) -> None:
        self.source_stamps = []

    def reshard(self) -> None:
        self.close()
        self.source_stamps, self.is_kept = None, False

    def await_gradients(self) -> None:
        pass

    @staticmethod
    def _set_guard(weights: Sequence[Weight], guard: Callable[[], bool] | None) -> None:
        pass


class GradientLog:
    """Which parameters get gradients. That may depend on a rank's batch, and must not."""

    def __init__(self, batch: BatchAxes) -> None:
        self.batch = batch
        self.made: list[str] = []
        self.direct_pass = -1  # in which native nodes may wrap gradients: see csrc/stand_in.h
        self.keeps_terms = False  # as gradients, so that a first one must be copied
        self._unreduced: set[str] = set()
        if batch.count > 1 and widening.take_notes(batch.mesh):
            dispatch.forget_plans()

    def begin(self) -> None:
        """Call it before the pass has a reducer, so that the check precedes the last bucket."""
        self.made, self.direct_pass = [], _compat.backward_id()
        self.keeps_terms = self.batch.count == 1 or leaf_hooks.is_accumulating()
        _compat.after_backward(self._end)

    def note(self, weight: Weight) -> None:
        if weight.source._spec.is_here:  # ranks differ in which other stages' layers they skip
            self.made.append(weight.slot.name)

    def _end(self) -> None:
        if self.made and (line := widening.taken(self.batch.mesh, _compat.backward_id())):
            raise ShardingError(
                f"at {line}, a result of this rank's own batch meets a tensor on the whole mesh, "
                "such as a parameter outside its layer. That would mix the ranks' batches, or "
                "leave a gradient unaveraged. Use the parameter in its module's forward."
            )
        if leaf_hooks.is_accumulating():
            self._unreduced.update(self.made)
        elif self.made and self.batch.count > 1:
            earlier, self._unreduced = sorted(self._unreduced.difference(self.made)), set()
            updates = rank_check.take_updates(self.batch.mesh)
            rank_check.gradients(self.batch.across, self.made, earlier, updates)


def refuse_mixed(batch: BatchAxes, inputs: Any, results: Sequence[Tensor]) -> None:
    """What a rank's own batch has made of a tensor on the whole mesh is on that mesh too."""

    def is_wide(x: Tensor) -> bool:
        return isinstance(x, ShardedTensorBase) and x._spec.mesh is batch.mesh

    is_mixed = any(is_wide(x) and x.numel() > 1 and not widening.is_marked(x) for x in results)
    if is_mixed and batch.count > 1 and not any(map(is_wide, tensors_in(inputs))):
        raise ShardingError(
            "with local_batches=True, forward has used a tensor on the whole mesh, such as one "
            "that was computed from a parameter outside its layer. That mixes the ranks' batches. "
            "Compute it in forward, register it as a buffer, or keep its full_tensor()."
        )


def gathered(
    sources: Sequence[tuple[Slot, ShardedTensorBase, bool]],
    log: GradientLog,
    dtype: torch.dtype | None,
    offloader: Offloader | None,
    on_start: Callable[[GatheredParams], None],
) -> GatheredParams:
    """The weights of one layer. Each source says whether a transform follows it."""
    if any(is_transformed for _, _, is_transformed in sources):
        raise ShardingError(
            "with local_batches=True, torch.func and forward-mode AD can follow a model's inputs, "
            "but not its parameters. Shard the model without it."
        )
    batch = log.batch
    if offloader is None and all(_can_alias(x, batch, dtype) for _, x, _ in sources):
        return _Aliases([_Alias(slot, x, log) for slot, x, _ in sources], None, on_start)
    copies = [_Copy(slot, x, batch, dtype, offloader) for slot, x, _ in sources]
    return GatheredParams(copies, offloader, on_start)


def _can_alias(x: ShardedTensorBase, batch: BatchAxes, dtype: torch.dtype | None) -> bool:
    spec = x._spec
    kept = batch.inner.names if batch.inner else ()
    gathers = spec.mesh.count(a for a in spec.used_axes if spec.mesh.names[a] not in kept) > 1
    return not gathers and (dtype in (None, x.dtype) or not x.is_floating_point())


class _Gradient:
    """Turns a stand-in's gradient into its parameter's. A node holds it, so `weight` is weak."""

    def __init__(self, weight: _Local, batch: BatchAxes, offloader: Offloader | None) -> None:
        self.weight, self.parameter = weakref.ref(weight), weight.source
        self.batch, self.offloader, self.is_alone = batch, offloader, batch.count == 1

    def __call__(self, grad: Tensor) -> Tensor:
        parameter = self.parameter
        if weight := self.weight():
            weight.meet_gradient()
        if self.offloader:
            home = parameter._spec.reduced.dense()
            return self.offloader.download(self.batch.averaged(grad), parameter, home)
        dtype = (parameter.is_leaf and parameter.grad_dtype) or parameter.dtype
        # Autograd can't tell that others share a wrapper's memory, and would add to it in place.
        if (self.is_alone or leaf_hooks.is_accumulating()) and parameter.grad is None:
            grad = grad.to(dtype, copy=True)
        elif grad.dtype is not dtype:
            grad = grad.to(dtype)
        return self.batch.averaged(grad)
