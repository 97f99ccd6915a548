"""Fully sharded training: gather a layer's weights just before it runs, and free them after.

While a layer runs, its modules hold gathered copies in place of their parameters. Freeing empties
the copies' storage, so saved views don't keep it alive. A freed copy is marked pending, and any op
that touches it gathers it again. So the schedule decides only speed and memory, never values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import modules
from hyper_dtensor.layout.dim import restricted
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.runtime import alias, boundary, buffers, holder, moves
from hyper_dtensor.runtime.holder import Held
from hyper_dtensor.runtime.nests import tensors_in
from hyper_dtensor.runtime.watch import Cause

_CAUSE = Cause("fully_sharded", "its layer is about to run", is_explicit=True)


class Weight(NamedTuple):
    """Where a parameter is held, and the names of the mesh axes to gather it over."""

    slots: list[tuple[nn.Module, str]]
    axes: frozenset[str]

    def get(self) -> Any:
        module, name = self.slots[0]
        return modules.own_parameters(module).get(name)

    def put(self, x: Tensor, instead_of: Tensor) -> None:
        for module, name in self.slots:
            if (table := modules.own_parameters(module)).get(name) is instead_of:
                table[name] = x


class _Call(NamedTuple):
    stand_ins: Sequence[Held]
    versions: list[int]  # of the copies, before it


class Schedule:
    """What the layers of one model share. The first is the model itself."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self.layers: list[Layer] = []
        self.started: Layer | None = None  # the last to start and to end, in this forward pass
        self.ended: Layer | None = None
        self.tidies = False  # whether the end of this backward pass frees everything

    def free_all_but(self, *kept: Layer | None) -> None:
        for layer in self.layers:
            if layer not in kept:
                layer.free()

    def tidy_after_backward(self) -> None:
        if not self.tidies and _compat.backward_id() >= 0:
            self.tidies = True
            _compat.after_backward(self.tidy)

    def tidy(self) -> None:
        self.tidies = False
        self.free_all_but()

    def cast(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if self.dtype and x.is_floating_point() else x


class Layer:
    """Parameters that are gathered together."""

    def __init__(self, schedule: Schedule, parent: Layer | None) -> None:
        self.schedule = schedule
        self.weights: list[Weight] = []
        self.enclosing: list[Layer] = [*parent.enclosing, parent] if parent else []
        self.following: Layer | None = None  # what to prefetch: its neighbours in the last pass
        self.preceding: Layer | None = None
        if schedule.layers:
            schedule.layers[-1].following = self
        schedule.layers.append(self)
        self._reset()

    def _reset(self) -> None:
        self.is_running = False
        self.key: list[Any] = []
        self.live: list[tuple[Weight, Held]] = []
        self.copies: list[Held] = []
        self.versions: list[Any] | None = (
            None  # the parameters' stamps, while the copies are in use
        )
        self.wait: Callable[[], list[Held]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Links to neighbours would make copying recurse through every layer."""
        return {name: vars(self)[name] for name in ("schedule", "weights", "enclosing")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, following=None, preceding=None)
        self._reset()

    # Memory

    def _look(self) -> None:
        """Find the parameters, which may have been replaced or converted since the last time."""
        self.live = [(w, x) for w in self.weights if isinstance(x := w.get(), Held)]
        key = [(w.axes, x._spec, x.device) for w, x in self.live]
        if key != self.key:
            self.key, self.copies = key, [self._blank(w, x) for w, x in self.live]

    def _goal(self, weight: Weight, x: Held) -> Spec:
        spec, names = x._spec, x._spec.mesh.names
        kept = [axis for axis, name in enumerate(names) if name not in weight.axes]
        dtype = x.is_floating_point() and self.schedule.dtype
        return (
            spec.placed(restricted(d, kept) for d in spec.dims).dense().with_dtype(dtype or x.dtype)
        )

    def _blank(self, weight: Weight, x: Held) -> Held:
        spec = self._goal(weight, x)
        with torch.inference_mode(False):
            copy = holder.new(buffers.blank(spec, x.device), spec)
        self._empty(copy)
        return copy

    def _empty(self, copy: Held) -> None:
        copy._local.untyped_storage().resize_(0)
        alias.set_pending(copy, self.fill)

    def start(self) -> None:
        if self.versions is None:
            self._look()
            for _, x in self.live:
                alias.borrow(x)  # so that a write through `.data` moves its stamp
            self.versions = self.stamp()
            with torch.no_grad():
                shards = [self.schedule.cast(x) for _, x in self.live]
                self.wait = moves.start_copies(_CAUSE, shards, [x._spec for x in self.copies])
            self.schedule.tidy_after_backward()

    def fill(self) -> None:
        self.start()
        if self.wait:
            wait, self.wait = self.wait, None
            for copy, value in zip(self.copies, wait(), strict=True):
                modules.move_memory(copy._local, value._local)
                alias.set_pending(copy, None)

    def free(self) -> None:
        if self.versions is not None and not self.is_running:
            self.fill()
            self.versions = None
            for copy in self.copies:
                self._empty(copy)

    def stamp(self) -> list[Any]:
        cells = [holder.cell_of(x) for _, x in self.live]
        return [(cell, _compat.version(cell.root)) for cell in cells]

    def autograd_versions(self) -> list[int]:
        return [_compat.version(x) for _, x in self.live]

    # Forward

    @modules.uncompiled
    def enter(self) -> _Call:
        if _compat.backward_id() >= 0:  # a checkpoint is being recomputed
            self.prepare_backward()
        else:
            self._prepare_forward()
        stand_ins = _StandIns.apply(self, *(x for _, x in self.live)) if self.live else ()
        for (weight, x), stand_in in zip(self.live, stand_ins, strict=True):
            weight.put(stand_in, instead_of=x)
        for copy in self.copies:
            alias.borrow(copy)  # so that a write to it moves its shard's version
        self.is_running = True
        return _Call(stand_ins, [_compat.version(x._local) for x in self.copies])

    @modules.uncompiled
    def restore(self, call: _Call) -> None:
        self.is_running = False
        for (weight, x), stand_in in zip(self.live, call.stand_ins, strict=True):
            weight.put(x, instead_of=stand_in)

    @modules.uncompiled
    def finish(self, call: _Call, output: Any) -> None:
        self._keep_writes(*call)
        if _compat.backward_id() < 0:
            self._finish_forward(output)

    def _prepare_forward(self) -> None:
        schedule = self.schedule
        is_inner = any(layer.is_running for layer in schedule.layers)
        if not is_inner:  # since the last pass, an optimizer may have stepped
            schedule.tidy()
            schedule.started = schedule.ended = None
        elif self.versions != self.stamp():
            self.free()
        if schedule.started:
            schedule.started.following = self
        schedule.started = self
        schedule.free_all_but(self, self.following)
        self.fill()
        if self.following and (is_inner or not self.enclosing):
            self.following.start()

    def _keep_writes(self, stand_ins: Sequence[Held], before: list[int]) -> None:
        """A forward pass may change its own weights, as an embedding with `max_norm` does."""
        for (_, x), copy, new, version in zip(
            self.live, self.copies, stand_ins, before, strict=True
        ):
            if _compat.version(copy._local) != version or new._cell is not copy._cell:
                with torch.no_grad():
                    value = boundary.redistribute(new.detach(), x._spec, _CAUSE)
                    x.copy_(torch.where(value != self.schedule.cast(x), value, x))
                self.versions = []

    def _finish_forward(self, output: Any) -> None:
        schedule = self.schedule
        self.preceding, schedule.ended = schedule.ended, self
        results = [x for x in tensors_in(output) if x.grad_fn is not None]
        hook = _BeforeBackward(self)
        for x in results:
            x.register_hook(hook)
        if self.enclosing or not results or not self.versions:  # backward starts with the root
            self.free()
        if not self.enclosing and schedule.started:
            schedule.started.following = None
            schedule.free_all_but(self)

    # Backward

    def prepare_backward(self) -> None:
        kept = [self, self.preceding, *self.enclosing]
        if self.preceding and self in self.preceding.enclosing:  # its hook may have come first
            kept.append(self.preceding.preceding)
        self.schedule.tidy_after_backward()
        self.schedule.free_all_but(*kept)
        self.fill()
        if self.preceding:
            self.preceding.start()


class _BeforeBackward:
    """A hook on the outputs of one call of a layer, which acts on the first gradient to arrive."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.versions, self.backward_id = layer, layer.autograd_versions(), -1
        self.__torch_unserializable__ = True

    def __call__(self, grad: Tensor) -> None:
        if self.backward_id == _compat.backward_id():
            return
        self.backward_id = _compat.backward_id()
        if self.layer.autograd_versions() != self.versions:
            raise RuntimeError(
                "a fully sharded parameter needed for gradient computation has been modified by an "
                "inplace operation since the forward pass"
            )
        self.layer.prepare_backward()


class _StandIns(torch.autograd.Function):
    """The gathered copies, tied to the parameters. Gradients go on unreduced: see gradients.py."""

    @staticmethod
    def forward(ctx: Any, layer: Layer, *parameters: Held) -> tuple[Held, ...]:
        ctx.layer, ctx.dtypes = layer, [x.dtype for x in parameters]
        ctx.set_materialize_grads(False)
        views = tuple(holder.view(x, x._local, x._spec, 0) for x in layer.copies)
        pairs = zip(views, parameters, strict=True)
        ctx.mark_non_differentiable(*(view for view, x in pairs if not x.requires_grad))
        return views

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.layer.free()
        pairs = zip(grads, ctx.dtypes, strict=True)
        return None, *(grad if grad is None else grad.to(dtype) for grad, dtype in pairs)
