"""Skip the layers of other stages, once calls have shown what their results look like.

All ranks run a layer for a lesson, and its owner watches for anything that the others would miss.
After a clean lesson the others only make empty results. The owner goes on watching, and raises if
the layer acts otherwise than they assume.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_dtensor._compat import thread_state
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.dim import axes_of
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.parallel.pipeline.moving import GRADIENT, Site, gradient_at, pass_gradient
from hyper_dtensor.runtime import native
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.handlers.rng import counter
from hyper_dtensor.runtime.redistribute import moves

OPT_OUT = "pipeline(..., skip_others=False) has every rank follow every layer."
_TRIES = 2  # a first call may set things up
_MAX_SHAPES = 256


class Result(NamedTuple):
    """An argument itself, a new tensor like an argument, or a new tensor with `spec`."""

    argument: int | None
    spec: Spec | None = None
    is_new: bool = True
    requires_grad: bool = False

    def spec_among(self, inputs: Sequence[Any]) -> Spec:
        return self.spec or inputs[self.argument or 0]._spec.dense()


@dataclass(frozen=True)
class Outline:
    """What a call returns, and how many keys it takes from the generator."""

    container: type | None
    results: tuple[Result | None, ...]
    draws: int

    @property
    def fits_any_size(self) -> bool:
        return not any(result and result.spec for result in self.results)

    @functools.cached_property
    def new_results(self) -> list[Result]:
        return [each for each in self.results if each and each.is_new]

    def filled(self, inputs: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
        if self.container is None and new:
            return new[0]
        supply = iter(new)
        parts = [
            r and (next(supply) if r.is_new else inputs[r.argument or 0]) for r in self.results
        ]
        return self.container(parts) if self.container else parts[0]


def parts_of(output: Any) -> tuple[type | None, Sequence[Any]]:
    return (type(output), output) if type(output) in (tuple, list) else (None, [output])


def outline_of(output: Any, inputs: Sequence[Tensor], site: Site, draws: int) -> Outline | None:
    """None if other ranks couldn't make such an output. It is the same on every rank."""
    container, parts = parts_of(output)
    specs, results = list(map(wrapper.spec_of, inputs)), list[Result | None]()
    tensors = [id(x) for x in parts if x is not None]
    if len(set(tensors)) < len(tensors) or any(spec and spec.partial for spec in specs):
        return None
    for x in parts:
        same = next((i for i, each in enumerate(inputs) if each is x), None)
        if x is None or same is not None:
            results.append(None if x is None else Result(same, is_new=False))
            continue
        spec = x._spec if isinstance(x, ShardedTensorBase) else None
        if not spec or (spec.mesh, spec.owners, spec.partial) != (site.mesh, site.owners, ()):
            return None
        layouts = [s and (s.mesh, s.dims, s.owners, s.dtype, s.order) for s in specs]
        layout = spec.mesh, spec.dims, spec.owners, spec.dtype, spec.order
        like = layouts.index(layout) if layout in layouts else None
        results.append(Result(like, spec.dense() if like is None else None, True, x.requires_grad))
    return Outline(container, tuple(results), draws)


@dataclass
class Knowledge:
    """About a layer's calls of one kind. The outline under None is for all sizes."""

    outlines: dict[Hashable, Outline] = field(default_factory=dict)
    failures: int = 0
    trace: str = ""  # what the latest lesson has left behind

    @property
    def is_hopeless(self) -> bool:
        return self.failures >= _TRIES

    def find(self, inputs: Sequence[Tensor]) -> Outline | None:
        return self.outlines.get(None) or self.outlines.get(sizes_of(inputs))

    def learn(
        self, lessons: Sequence[tuple[Hashable, Outline | None]], veto: str | None, by_size: bool
    ) -> None:
        """With `by_size`, a lesson says nothing about other sizes."""
        self.trace = veto or ""
        found = {sizes: outline for sizes, outline in lessons if outline}
        if veto is not None or any(
            outline is None or found[s] != outline for s, outline in lessons
        ):
            self.failures += 1
            if by_size:
                self.outlines.clear()
            return
        if len(self.outlines) > _MAX_SHAPES:
            self.outlines.clear()
        self.outlines |= found
        first, *others = self.outlines.values()
        if not by_size and first.fits_any_size and all(each == first for each in others):
            self.outlines = {None: first}


def sizes_of(inputs: Sequence[Tensor]) -> Hashable:
    return tuple(wrapper.spec_of(x) or x.shape for x in inputs)


def kind_of(inputs: Sequence[Tensor], device: str) -> tuple[Hashable, ...]:
    """What may change a call's effects, besides sizes and the arguments that are no tensors."""
    casts = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    saves = thread_state.saved_tensors_hooks() is not None
    kind: list[Hashable] = [torch.is_grad_enabled(), casts, saves, counter.is_enabled()]
    for x in inputs:
        form = _pattern(x._spec) if isinstance(x, ShardedTensorBase) else (x.dtype, x.ndim)
        kind += form, x.requires_grad
    return tuple(kind)


@functools.lru_cache(1024)
def _pattern(spec: Spec) -> Hashable:
    if not (spec.sharded_axes or spec.partial):
        return spec.dtype, len(spec.dims), spec.owners
    return spec.dtype, tuple(map(axes_of, spec.dims)), spec.partial, spec.owners


# Autograd. The owner has `Enter` and `Leave` around the layer, where the others have one `_Skip`.
# Gradients that pass them get one layout, so that all ranks go on planning alike.


class Passage:
    """One call. `results` are those that are new, and `specs` are theirs."""

    has_gradient = False

    def __init__(
        self,
        site: Site,
        outline: Outline,
        inputs: Sequence[Tensor],
        on_gradient: Callable[[bool], None],
    ) -> None:
        self.site, self.on_gradient, self.results = site, on_gradient, outline.new_results
        self.specs = [result.spec_among(inputs) for result in self.results]

    def begin(self, ctx: Any, outputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        ctx.passage = self
        ctx.set_materialize_grads(False)
        if constant := [
            outputs[i] for i, each in enumerate(self.results) if not each.requires_grad
        ]:
            ctx.mark_non_differentiable(*constant)
        if thread_state.saved_tensors_hooks():  # so that all ranks recompute, and at one point
            ctx.save_for_backward(torch.empty(0))
        return tuple(outputs)

    def fetched(self, ctx: Any, grads: Sequence[Any]) -> list[Any]:
        self.on_gradient(True)
        _ = ctx.saved_tensors
        self.has_gradient = any(grad is not None for grad in grads)
        return [gradient_at(self.site, grad) for grad in grads]

    def pass_on(self, grads: Sequence[Any]) -> None:
        """On a rank that has skipped the layer, and so has no use for them."""
        self.on_gradient(True)
        for grad in grads:
            pass_gradient(self.site, grad)


def skip(passage: Passage, anchor: Tensor, inputs: list[Tensor]) -> Sequence[Tensor]:
    """The new results of a layer, on a rank that doesn't run it. `inputs` need gradients."""
    is_usual = all(each.requires_grad for each in passage.results)
    if native.extension and is_usual and not thread_state.saved_tensors_hooks():
        found: list[Tensor] | None = native.extension.skip(
            passage.pass_on, passage.specs, anchor, inputs
        )
        if found:
            return found
    results: Sequence[Tensor] = _Skip.apply(passage, anchor, *inputs)
    return results


class _Skip(torch.autograd.Function):
    """`anchor` stands for the layer's parameters."""

    @staticmethod
    def forward(ctx: Any, passage: Passage, anchor: Tensor, *inputs: Any) -> Any:
        device = anchor.device
        ctx.specs, ctx.device = [x._spec.dense() for x in inputs], device
        return passage.begin(ctx, [absent(spec, device) for spec in passage.specs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _ = ctx.saved_tensors
        ctx.passage.pass_on(grads)
        has_gradient = any(grad is not None for grad in grads)
        return None, None, *[absent(s, ctx.device) if has_gradient else None for s in ctx.specs]


def absent(spec: Spec, device: torch.device) -> ShardedTensorBase:
    return wrapper.new(buffers.blank(spec, device), spec)


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passage: Passage, *inputs: Any) -> Any:
        ctx.passage, ctx.specs = passage, [x._spec.dense() for x in inputs]
        ctx.device = inputs[0].device
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        def settled(grad: Any, spec: Spec) -> Any:
            if grad is None:
                return wrapper.new(buffers.neutral(spec, ctx.device), spec)
            return _as(grad, spec)

        if not ctx.passage.has_gradient:
            return (None,) * (1 + len(grads))
        return None, *map(settled, grads, ctx.specs)


class Leave(torch.autograd.Function):
    """It takes what `Enter` gave too, so that backward always gets there."""

    @staticmethod
    def forward(ctx: Any, passage: Passage, *tensors: Any) -> Any:
        ctx.count = len(tensors) - len(passage.specs)
        pairs = zip(tensors, passage.specs, strict=False)
        return passage.begin(ctx, [_as(x.detach(), spec) for x, spec in pairs])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, *ctx.passage.fetched(ctx, grads), *[None] * ctx.count


def _as(x: Tensor, spec: Spec) -> Tensor:
    return x if wrapper.spec_of(x) is spec else moves.copy_as(x, spec, GRADIENT)


def fits(output: Any, outline: Outline, inputs: Sequence[Tensor], passage: Passage) -> bool:
    """Whether the owner's `output` is the one that the other ranks have made."""
    (container, parts), specs = parts_of(output), iter(passage.specs)
    if (container, len(parts)) != (outline.container, len(outline.results)):
        return False
    for x, result in zip(parts, outline.results, strict=True):
        if result is None or not result.is_new:
            if x is not (result and inputs[result.argument or 0]):
                return False
            continue
        spec = next(specs)
        wanted = spec.shape, spec.dtype, result.requires_grad
        if not isinstance(x, Tensor) or (x.shape, x.dtype, x.requires_grad) != wanted:
            return False
    return True


# Hugging Face's models fill a cache of keys and values even in training, where nothing reads it.


def unused_cache(value: Any, index: int | None) -> bool:
    """Whether `value` is such a cache, and has nothing yet for the layer with that index."""
    if type(value).__name__ != "DynamicCache" or index is None:
        return False
    entries = getattr(value, "layers", ())
    return index < len(entries) and getattr(entries[index], "is_initialized", True) is False


def cached_values(arguments: Sequence[Any]) -> list[Any]:
    """What any of their caches holds. A cache belongs to one call of the model."""
    caches = [each for each in arguments if type(each).__name__.endswith("Cache")]
    parts = (part for cache in caches for part in (cache, *vars(cache).values()))
    entries = (entry for part in parts for entry in getattr(part, "layers", ()))
    return [x for entry in entries if type(entry) is not UnreadEntry for x in vars(entry).values()]


class UnreadEntry:
    """Takes the place of a layer's part of a cache. Any use asks `fetch` for the real one."""

    def __init__(self, fetch: Callable[[], Any]) -> None:
        self._fetch = fetch

    def __getattribute__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_fetch")(), name)

    def __repr__(self) -> str:
        return "UnreadEntry"


def refuse_read() -> None:
    raise ShardingError(
        "forward_backward left this cache of keys and values unfilled, because ranks skip the "
        f"layers of other stages, and nothing had read it before. {OPT_OUT}"
    )
