"""Hooks that pass one input or output of a submodule through a function."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hyper_dtensor import _compat
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.core.containers import Substitution, parts_of, updated
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase

Move = Callable[[Tensor], Tensor]


def check(module: nn.Module, where: str, subject: str) -> None:
    """`where` is "input" or "output", for the first tensor, or one with ".position" or ".name"."""
    if not (found := re.fullmatch(r"(input|output)(?:\.(\w+))?", where)):
        raise ShardingError(
            f'plan: "{subject}": after the colon comes "input" or "output", '
            'or one of them with a position or name, such as "input.mask" or "output.1"'
        )
    if found[1] == "input" and found[2] and not found[2].isdigit():
        parameters = inspect.signature(module.forward).parameters
        if found[2] not in parameters and not any(
            p.kind == p.VAR_KEYWORD for p in parameters.values()
        ):
            raise ShardingError(
                f'plan: "{subject}": {type(module).__name__}.forward has no argument '
                f'"{found[2]}", only {", ".join(parameters)}'
            )


def attach(module: nn.Module, where: str, move: Move) -> None:
    side, _, key = where.partition(".")
    place: str | int = int(key) if key.isdigit() else key
    if side == "output":
        module.register_forward_hook(_OutputHook(place, move))
    else:
        _InputHook(_Argument.of(module, place), move).attach(module)


def attach_to_tensor_input(module: nn.Module, move: Callable[[nn.Module, Tensor], Tensor]) -> None:
    """For a layer that only reads its first tensor argument, which leaves nothing to restore."""
    hook = _TensorInputHook(_Argument.of(module, ""), move)
    module.register_forward_pre_hook(hook, with_kwargs=True)


class SubstitutingHook:
    """A forward pre-hook whose substitutes last for one call: see `Substitution`."""

    def attach(self, module: nn.Module) -> None:
        self._open: list[Substitution | None] = []
        module.register_forward_pre_hook(self, with_kwargs=True)  # type: ignore[arg-type]
        module.register_forward_hook(self._restore, prepend=True, always_call=True)

    def substitute(self, move: Move, values: tuple[Any, ...]) -> tuple[Any, ...]:
        substitution = Substitution(move, _writes_to)
        try:
            found: tuple[Any, ...] = substitution.apply(values)
        finally:
            # An empty one pairs a recursive call with its end, but a graph can do without.
            if substitution.needs_restoring or not torch.compiler.is_compiling():
                self._open.append(substitution)
        return found

    def substitute_nothing(self) -> None:
        self._open.append(None)

    def _restore(self, module: nn.Module, args: Any, output: Any) -> None:
        # The list is empty if an earlier pre-hook has raised.
        if self._open and (substitution := self._open.pop()) is not None:
            substitution.restore()
            if not torch.compiler.is_compiling() and (output is not None or not sys.exc_info()[0]):
                substitution.keep_writes()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": []}


def _writes_to(x: Tensor) -> int:
    """Under `inference_mode`, torch counts none."""
    is_uncounted = isinstance(x, ShardedTensorBase) and x.is_inference()
    return alias_state.writes_to(x) if is_uncounted else _compat.version(x)  # type: ignore[arg-type]


@dataclasses.dataclass
class _Argument:
    place: str | int  # "" for the first tensor
    names: list[str]  # of the arguments that can come by position

    @staticmethod
    def of(module: nn.Module, place: str | int) -> _Argument:
        found = inspect.signature(module.forward).parameters.values()
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        return _Argument(place, [p.name for p in found if p.kind in kinds])

    def replaced(self, args: Any, kwargs: Any, change: Callable[[Any], Any]) -> Any:
        place = self.place
        if place == "":
            in_order = [*range(len(args)), *(n for n in self.names if n in kwargs), *kwargs]
            given = {**dict(enumerate(args)), **kwargs}
            place = next((key for key in in_order if isinstance(given[key], Tensor)), 0)
        if place in self.names[: len(args)]:
            place = self.names.index(place)
        elif isinstance(place, int) and len(args) <= place < len(self.names):
            place = self.names[place]
        if isinstance(place, int) and place < len(args):
            return (*args[:place], change(args[place]), *args[place + 1 :]), kwargs
        if place in kwargs:
            return args, {**kwargs, place: change(kwargs[place])}
        change(None)  # an optional argument
        return None


@dataclasses.dataclass(eq=False)
class _InputHook(SubstitutingHook):
    argument: _Argument
    move: Move

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return self.argument.replaced(args, kwargs, lambda x: self.substitute(self.move, (x,))[0])


@dataclasses.dataclass(eq=False)
class _TensorInputHook:
    argument: _Argument
    move: Callable[[nn.Module, Tensor], Tensor]

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], Tensor):
            return (self.move(module, args[0]), *args[1:]), kwargs
        return self.argument.replaced(
            args, kwargs, lambda x: self.move(module, x) if isinstance(x, Tensor) else x
        )


@dataclasses.dataclass(eq=False)
class _OutputHook:
    place: str | int
    move: Move

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor) and self.place in ("", 0):
            return self.move(output)
        parts, place = parts_of(output), self.place
        if place == "":
            place = next((key for key, x in parts.items() if isinstance(x, Tensor)), 0)
        if isinstance(place, int) and place not in parts and place < len(parts):
            place = list(parts)[place]
        if place not in parts:
            raise ShardingError(
                f"plan: the output of {type(module).__name__} has no part {place!r}: "
                f"it is a {type(output).__name__} with {list(parts)}"
            )
        return updated(output, {place: Substitution(self.move).apply(parts[place])})
