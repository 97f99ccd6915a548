"""Fully sharded training: gather a layer's weights just before it runs, and free them after.

Freed copies come back when an op touches them, so the schedule decides only speed and memory, never
values.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import modules, transforms
from hyper_dtensor.parallel.batch_axes import BatchAxes
from hyper_dtensor.parallel.fsdp import local_weights, mixed_precision, offload, weight
from hyper_dtensor.parallel.fsdp.gathered_params import GatheredParams
from hyper_dtensor.parallel.fsdp.stand_in import StandIn
from hyper_dtensor.parallel.fsdp.weight import Slot, Weight
from hyper_dtensor.runtime.core.containers import tensors_in
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.grad import buckets

EARLY_BYTES = 2**20  # a weight with so large a gradient is freed before the rest of its layer


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None = None
    keep_gathered: bool = False
    offload: bool = False
    cast_inputs: bool = True
    batch: BatchAxes | None = None  # with local batches

    def are_aliases(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the layers compute on plain tensors in the parameters' own memory."""
        if not self.batch or self.batch.inner or self.dtype or self.offload:
            return False
        return all(x._spec.is_replicated for x in parameters if isinstance(x, ShardedTensorBase))


class _Source(NamedTuple):
    """What a slot holds. A transformed one has a tangent, or is inside a `torch.func` wrapper."""

    slot: Slot
    tensor: ShardedTensorBase
    is_transformed: bool


class Schedule:
    """What the layers of one model share. The first is the model itself."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.layers: list[Layer] = []
        self.is_whole = False  # the first layer has the others' weights too
        self._reset()

    def _reset(self) -> None:
        self.depth = 0  # how many layers are running
        self.holding: dict[Layer, None] = {}  # those with copies in memory
        self.started: Layer | None = None  # the last to start and to end, in this forward pass
        self.ended: Layer | None = None
        self.backward_id = -1  # of the outermost pass, whose end frees everything
        self.offloader: offload.Offloader | None = None
        self.log = self.options.batch and local_weights.GradientLog(self.options.batch)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("options", "layers", "is_whole")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def offload(self, x: ShardedTensorBase) -> None:
        mesh = x._spec.mesh
        if self.options.offload and mesh.device != "cpu" and not x.is_meta:
            self.offloader = self.offloader or offload.Offloader(comm.device_of(mesh))
            offload.move_to_host(x)

    def reshard_all_but(self, *kept: Layer | None) -> None:
        for layer in list(self.holding):
            if layer not in kept:
                layer.reshard()

    def tidy_after_backward(self) -> None:
        if self.backward_id < 0 <= _compat.backward_id():
            self.backward_id = _compat.backward_id()
            if self.log:
                self.log.begin()
            buckets.reducer()  # for inner passes to join
            _compat.after_backward(callback := self.tidy)
            # Autograd drops it uncalled if the pass fails.
            weakref.finalize(callback, self._abandon, self.backward_id)

    def on_aliased_gradient(self, done: Weight) -> None:
        assert self.log
        self.tidy_after_backward()
        self.log.note(done)
        if self.backward_id != _compat.backward_id():
            buckets.join(self.backward_id)

    @modules.unobserved
    def tidy(self) -> None:
        self.backward_id = -1
        self.reshard_all_but()
        if self.offloader:
            self.offloader.wait_for_uploads()
            self.offloader.wait_for_downloads()

    def _abandon(self, backward_id: int) -> None:
        """Give the modules their parameters back. It may come at any time, so it never waits."""
        if self.backward_id == backward_id:
            self.backward_id = -1
            for layer in list(self.holding):
                layer.close_all_but(layer.running)


class Layer:
    """Parameters that are gathered together."""

    def __init__(self, schedule: Schedule, parent: Layer | None) -> None:
        self.schedule = schedule
        self.slots: list[Slot] = []
        self.enclosing: list[Layer] = [*parent.enclosing, parent] if parent else []
        self._reset()
        if schedule.layers:
            schedule.layers[-1].following = self
        schedule.layers.append(self)

    def _reset(self) -> None:
        self.following: Layer | None = None  # what to prefetch: its neighbours in the last pass
        self.preceding: Layer | None = None
        # On another stage. With local batches, ranks differ in whether they skip such a layer, so
        # it has no say in when the others are gathered.
        self.is_elsewhere = False
        self.running: GatheredParams | None = None
        self.latest: GatheredParams | None = None  # a backward pass may need earlier ones too
        self.latest_key: list[tuple[int, int, bool]] = []
        self.in_memory: list[GatheredParams] = []  # but for one that is kept for the next pass

    @property
    def is_running(self) -> bool:
        return self.running is not None

    @property
    def is_covered(self) -> bool:
        """Whether the root is running with this layer's weights."""
        return self.schedule.is_whole and self.schedule.layers[0].is_running

    @property
    def may_take_memory(self) -> bool:
        return self.latest.takes_memory if self.latest else not self.schedule.is_whole

    def __getstate__(self) -> dict[str, Any]:
        """Links to neighbours would make copying recurse through every layer."""
        return {name: vars(self)[name] for name in ("schedule", "slots", "enclosing")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    # Memory

    def _sources(self) -> list[_Source]:
        found = []
        for slot in self.slots:
            x = slot.get()
            if isinstance(x, ShardedTensorBase) and not transforms.has_tangent(x):
                found.append(_Source(slot, x, False))
            elif x is not None:
                inner = transforms.levels(x)[-1]
                if isinstance(inner, ShardedTensorBase) and weight.is_dense(inner):
                    found.append(_Source(slot, inner, True))
        return found

    def look(self) -> GatheredParams:
        """The copies of what the modules hold now, which `functional_call`, for one, replaces."""
        sources = self._sources()
        key = [(id(slot), id(x), is_transformed) for slot, x, is_transformed in sources]
        if not (self.latest and key == self.latest_key and self.latest.have_sources()):
            old, self.latest, self.latest_key = self.latest, self._gathered(sources), key
            if old and old.is_kept:
                old.reshard()
        return self.latest

    def _gathered(self, sources: list[_Source]) -> GatheredParams:
        schedule, places = self.schedule, {x._spec.is_here for _, x, _ in sources}
        self.is_elsewhere = bool(self.enclosing) and places == {False}
        for _, x, is_transformed in sources:
            if not is_transformed:
                schedule.offload(x)
        dtype, offloader = schedule.options.dtype, schedule.offloader
        if schedule.log:
            gathered = local_weights.gathered(sources, schedule.log, dtype, offloader, self._hold)
        else:
            weights = [
                weight.weight_of(slot, x, None, None)  # see `cast_transformed`
                if is_transformed
                else weight.weight_of(slot, x, dtype, offloader)
                for slot, x, is_transformed in sources
            ]
            gathered = GatheredParams(weights, offloader, self._hold)
        for each in gathered.weights:
            if gathered.takes_memory:
                each.on_gradient = functools.partial(_on_gradient, weakref.ref(gathered), self)
            else:
                each.on_gradient = schedule.on_aliased_gradient
        return gathered

    def _hold(self, gathered: GatheredParams) -> None:
        if gathered not in self.in_memory:
            self.in_memory.append(gathered)
        self.schedule.holding[self] = None
        self.schedule.tidy_after_backward()

    def _open(self, gathered: GatheredParams) -> None:
        self.close_all_but(gathered)
        gathered.open()
        self._hold(gathered)

    def close_all_but(self, kept: GatheredParams | None) -> None:
        for gathered in self.in_memory:
            if gathered is not kept:
                gathered.close()

    def reshard(self) -> None:
        for gathered in [each for each in self.in_memory if each is not self.running]:
            self.in_memory.remove(gathered)
            if self.schedule.options.keep_gathered and gathered is self.latest:
                gathered.close()
                gathered.is_kept = True
            else:
                gathered.reshard()
        if not self.in_memory:
            self.schedule.holding.pop(self, None)

    # Forward

    @modules.unobserved
    def enter(self) -> GatheredParams:
        if _compat.backward_id() >= 0:  # a checkpoint is being recomputed
            self.prepare_backward(gathered := self.look())
        else:
            gathered = self._prepare_forward()
        self.running = gathered
        self.schedule.depth += 1
        return gathered

    @modules.uncompiled
    def cast_transformed(self) -> list[tuple[Slot, Tensor, Tensor]]:
        """Have the modules hold casts that the transforms can follow. Returns each replacement."""
        dtype, offloader, found = self.schedule.options.dtype, self.schedule.offloader, []
        if (dtype or offloader) and transforms.may_be_present():
            for slot in self.slots:
                module, name = slot.holders[0]
                x = modules.own_parameters(module).get(name)
                if x is not None and not isinstance(x, StandIn):
                    new = mixed_precision.cast(x.to(offloader.device) if offloader else x, dtype)
                    slot.put(new, instead_of=x)
                    found.append((slot, x, new))
        return found

    @modules.unobserved
    def leave(self, gathered: GatheredParams) -> None:
        """Also after an exception, which is how a checkpoint ends its recomputation early."""
        self.running = None
        self.schedule.depth -= 1
        if _compat.backward_id() < 0:
            gathered.close()
            if self.schedule.offloader and not self.schedule.depth:
                self.schedule.offloader.wait_for_uploads()
        else:  # its backward is next, so it stays open
            gathered.await_gradients()

    def _prepare_forward(self) -> GatheredParams:
        schedule = self.schedule
        is_inner = schedule.depth > 0
        if not is_inner:  # since the last pass, an optimizer may have stepped
            schedule.tidy()
            schedule.started = schedule.ended = None
        gathered = self.look()
        if not self.is_elsewhere:
            if schedule.started:
                schedule.started.following = self
            schedule.started = self
            schedule.reshard_all_but(self, self.following)
        self._open(gathered)
        try:
            gathered.await_gradients()  # the layer may call backward itself
            following = None if self.is_elsewhere else self.following
            is_due = following and not following.is_running and (is_inner or not self.enclosing)
            if following and is_due and following.may_take_memory:
                following.look().start()
        except BaseException:
            gathered.close()
            raise
        return gathered

    @modules.unobserved
    def finish(self, gathered: GatheredParams, inputs: Any, output: Any) -> None:
        if _compat.backward_id() >= 0:
            return
        schedule = self.schedule
        if not self.is_elsewhere:
            self.preceding, schedule.ended = schedule.ended, self
        returned = tensors_in(output)
        levels = (level for x in returned for level in transforms.levels(x))
        results = [x for x in levels if x.grad_fn is not None]
        if results:
            hook = _BeforeBackward(self, gathered)
            for x in results:
                x.register_hook(hook)
        if self.enclosing or not results:
            self.reshard()  # the root's are kept, since backward starts with them
        if not self.enclosing and schedule.started:
            schedule.started.following = None
            schedule.reshard_all_but(self)
        if schedule.options.batch and not schedule.depth:
            local_weights.refuse_mixed(schedule.options.batch, inputs, returned)

    # Backward

    def prepare_backward(self, gathered: GatheredParams) -> None:
        kept = [self, self.preceding, *self.enclosing]
        if self.preceding and self in self.preceding.enclosing:  # its hook may have come first
            kept.append(self.preceding.preceding)
        self.schedule.tidy_after_backward()
        if not self.is_elsewhere:
            self.schedule.reshard_all_but(*kept)
        if self.running in (None, gathered):
            self._open(gathered)
            gathered.backward_id = _compat.backward_id()
            gathered.await_gradients()
        else:
            gathered.unshard()
        guess = self.preceding and self.preceding.latest
        if guess and guess.takes_memory and guess.source_stamps is None and guess.have_sources():
            guess.start()


def _on_gradient(
    reference: Callable[[], GatheredParams | None], layer: Layer, done: Weight
) -> None:
    """A weight's gradient is about to be accumulated, which must find the parameter as it is."""
    done.hide()
    if (gathered := reference()) is None:
        return
    schedule = layer.schedule
    if schedule.log:
        schedule.log.note(done)
    gathered.acquire()  # autograd has ordered this stream after the ones that read it
    if gathered is layer.running:
        _compat.after_backward(gathered.open)
    elif (
        done.is_guarded
        and done.gradient_nbytes >= EARLY_BYTES
        and gathered.backward_id == _compat.backward_id()  # more inner passes may follow this one
        and not schedule.options.keep_gathered
    ):
        gathered.drop(done)
    buckets.join(schedule.backward_id)
    if not layer.is_elsewhere:
        (schedule.offloader or buckets.reducer()).window = gathered.gradient_nbytes


class _BeforeBackward:
    """A hook on the outputs of one call of a layer, which acts on the first gradient to arrive."""

    def __init__(self, layer: Layer, gathered: GatheredParams) -> None:
        self.layer, self.gathered, self.backward_id = layer, gathered, -1
        self.versions = self._versions()
        self.__torch_unserializable__ = True

    def _versions(self) -> list[int]:
        return [_compat.version(each.source) for each in self.gathered.weights]

    @modules.unobserved
    def __call__(self, grad: Tensor) -> None:
        if self.backward_id == _compat.backward_id():
            self.gathered.acquire()  # this gradient may be on another stream
            return
        self.backward_id = _compat.backward_id()
        if self._versions() != self.versions:
            raise RuntimeError(
                "a fully sharded parameter needed for gradient computation has been modified by an "
                "inplace operation since the forward pass"
            )
        self.layer.prepare_backward(self.gathered)
