"""Native replay: Python plans an op once, and a C++ cache runs the plan from then on."""

from __future__ import annotations

import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor._compat import groups
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.rules.registry import rules_for
from hyper_dtensor.rules.schema import flatten
from hyper_dtensor.runtime.aliasing import reduction_cache
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.execution.composite import CompositeRunner
from hyper_dtensor.runtime.execution.frame import Frame
from hyper_dtensor.runtime.execution.runner import Runner
from hyper_dtensor.runtime.native import build, families, recipes
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import moves

MAX_RECIPES = 16384
_PLAIN = (Tensor, nn.Parameter)

extension: Any = None
_lock = threading.Lock()


def prepare() -> None:
    """Choose the replay path. Called before the first sharded tensor is made."""
    with _lock:
        _choose()


@functools.cache
def _choose() -> None:
    global extension
    setting = os.environ.get("HYPER_DTENSOR_NATIVE", "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"HYPER_DTENSOR_NATIVE must be 0, 1 or unset, not {setting!r}")
    if setting == "0":
        return
    try:
        extension = build.load()
    except build.BuildError as error:
        if setting == "1":
            raise RuntimeError(f"HYPER_DTENSOR_NATIVE=1, but {error}") from None
        if os.environ.get("LOCAL_RANK", "0") == "0":
            warnings.warn(
                f"hyper_dtensor runs on its slower Python path, because {error}. "
                "HYPER_DTENSOR_NATIVE=0 chooses that path without this notice.",
                stacklevel=1,
            )
        return
    extension.install(ShardedTensorBase.concrete, _is_observed)
    _replace_wrapper(extension)
    _replay_moves(extension)
    globals().update(takes_gradient=extension.BucketFiller.take)


def _is_observed() -> bool:
    """Whether a collective must be announced with its cause, which only Python knows."""
    return bool(observers.active() or groups.profiling())


def _replace_wrapper(native: Any) -> None:
    """A shard that is a tensor subclass itself, as under `torch.compile`, stays with Python."""
    python_new, python_view, python_state = wrapper.new, wrapper.view, wrapper.AliasState

    def new(local: Tensor, spec: Spec, offset: int = 0) -> Any:
        return (native.new if type(local) in _PLAIN else python_new)(local, spec, offset)

    def view(base: ShardedTensorBase, local: Tensor, spec: Spec, offset: int) -> Any:
        is_native = type(local) in _PLAIN and "_local" not in vars(base)
        return (native.view if is_native else python_view)(base, local, spec, offset)

    def state(root: Tensor, spec: Spec) -> Any:
        return (native.AliasState if type(root) in _PLAIN else python_state)(root, spec)

    vars(wrapper).update(new=new, view=view, AliasState=state)


def _replay_moves(native: Any) -> None:
    """Changes of layout that are no op's. Each is learned from a run in Python, as plans are."""
    python_copy, python_read = moves.copy_densely, moves.read_in

    def copy(x: Any, spec: Spec, cause: observers.Cause) -> Any:
        if (result := native.move(x, spec, cause.op, True)) is None:
            result = python_copy(x, spec, cause)
            if _is_replayable(x, spec):
                learn(x, reduction_cache.reduced(x)._spec, spec, cause.op, True)
        return result

    def read(x: Any, spec: Spec, cause: observers.Cause) -> Any:
        if (result := native.move(x, spec, cause.op, False)) is None:
            source = reduction_cache.reduced(x)  # before this move leaves its total behind
            result = python_read(x, spec, cause)
            if _is_replayable(x, spec):
                learn(x, source._spec, spec, cause.op, False)
        return result

    def learn(x: Tensor, source: Spec, goal: Spec, label: str, copies: bool) -> None:
        if recipe := _recipe_of_move(source, goal, label, copies):
            native.add_move(x, goal, label, copies, recipe, MAX_RECIPES)

    vars(moves).update(copy_densely=copy, read_in=read, replay_untracked=native.copy_untracked)


def _is_replayable(x: Any, goal: Spec) -> bool:
    is_ours = isinstance(x, ShardedTensorBase) and type(x._local) in _PLAIN
    return is_ours and x._spec.mesh is goal.mesh and not (x.is_meta or _compat.is_tracing())


@functools.lru_cache(1024)
def _recipe_of_move(source: Spec, goal: Spec, label: str, copies: bool) -> recipes.Recipe | None:
    recipe = recipes.recipe_of_move(source, goal, label, copies)
    return recipe and recipe._replace(generalize=families.of_move(source, goal, copies))


def recorder(runner: Runner | CompositeRunner, frame: Frame) -> Callable[[Any], None] | None:
    """A function to call with each result of `runner`, so that native code can give the next.

    The runner has just run `frame`. So its groups exist, which all their ranks must make together.
    """
    if extension is None:
        return None
    name = runner.schema.op.name()
    if isinstance(runner, Runner) or runner.rule.totals:
        shards = flatten([frame.shards, *frame.keywords.values()])
        communicates = not isinstance(runner, Runner) or runner.plan.communicates
        if communicates and any(getattr(x, "is_meta", False) for x in shards):
            return None
        if isinstance(runner, Runner):
            recipe = recipes.recipe_of(runner)
        else:
            recipe = recipes.recipe_of_mean(runner.call, runner.rule.totals or {})
        recipe = recipe and recipe._replace(generalize=families.of_call(runner.call))
    elif not runner.is_implicit:
        return None
    elif rules_for(runner.schema):
        recipe = recipes.recipe(runner.call, [recipes.NativeStep(recipes.Kind.DECOMPOSE)])
    else:  # for any operands, so new shapes need no plan
        return lambda _: extension.decompose(name)
    return recipe and (lambda result: extension.add_recipe(name, recipe, result, MAX_RECIPES))


def rewrites_masks(rewrite: Callable[[Sequence[Any]], Sequence[Any]]) -> bool:
    """Pass attention's arguments through `rewrite`, if their mask is boolean."""
    if extension:
        extension.rewrite_masks(rewrite)
    return bool(extension)


def fuse_gradients(may_add: Callable[[bool], bool], hook: Callable[[Tensor], None]) -> None:
    """For leaves that have only that accumulation hook: see csrc/gradient_sink.h."""
    if extension:
        extension.fuse_gradients(may_add, hook)


def is_linear(node: Any) -> bool:
    """Whether an autograd node is that of a whole `linear`: see csrc/linear.h."""
    return node is not None and node.name() == "ShardedLinearBackward"


def filler(terms: Any) -> Any:
    """Let native code put gradients into a bucket, until `close` is called on the result."""
    return extension and extension.BucketFiller(terms)


def takes_gradient(leaf: Tensor) -> bool:
    """Whether the leaf's gradient is in place, or a filler took it. The extension replaces this."""
    return False


def hits() -> int:
    return int(extension.hits()) if extension else 0


def forget() -> None:
    if extension:
        extension.forget()
