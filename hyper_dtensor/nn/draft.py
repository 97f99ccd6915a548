"""What plans decide about a module, collected and checked before anything changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout import convert
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.placement import Placement, Replicate
from hyper_dtensor.runtime.holder import Held

ByAxis = Mapping[int, Placement]  # for some of the mesh's axes


@dataclass(frozen=True, repr=False)
class ReadyPlan:
    """An edit of the draft. Those that build on others' decisions have a later `stage`."""

    text: str
    edit: Callable[[Draft], None]
    stage: int = 0

    def __repr__(self) -> str:
        return self.text


class Draft:
    def __init__(self, root: nn.Module, mesh: Mesh) -> None:
        self.root, self.mesh = root, mesh
        self.modules = dict(root.named_modules(remove_duplicate=False))
        self.parameters: dict[str, Tensor] = dict(root.named_parameters(remove_duplicate=False))
        self.buffers = dict(root.named_buffers(remove_duplicate=False))
        self.tensors = self.parameters | self.buffers
        for name, x in self.tensors.items():
            if nn.parameter.is_lazy(x):
                raise ShardingError(f'module: "{name}" is lazy. Run the module once first.')
        # By tensor and not by name, so tied weights have one entry.
        self.placements = {x: self._present(x) for x in self.tensors.values()}
        self.pins: dict[tuple[nn.Module, str], Any] = {}  # see activations.py
        self.batch: dict[int, Placement] = {}  # how the root's arguments are split
        self.finishers: list[Callable[[], None]] = []  # run once the tensors are sharded

    def _present(self, x: Tensor) -> list[Placement]:
        if isinstance(x, Held) and (axes := x._spec.mesh.axes_within(self.mesh)) is not None:
            return list(convert.placements_of(x._spec.lifted(self.mesh, axes)))
        return [Replicate()] * len(self.mesh.shape)

    def axes(self, names: str | Sequence[str]) -> list[int]:
        listed = list(names) if isinstance(names, (tuple, list)) else [names]
        for name in listed:
            if name not in self.mesh.names:
                raise ShardingError(f"plan: {name!r} is not an axis of {self.mesh}")
        if not listed or len(set(listed)) < len(listed):
            raise ShardingError(f"plan: expected one or more different mesh axes, not {names!r}")
        return sorted(self.mesh.names.index(name) for name in listed)

    def place(self, chosen: Mapping[str, ByAxis]) -> None:
        """Take one plan's placements, by tensor name, in place of earlier ones for those axes."""
        first: dict[Tensor, str] = {}
        for name, placements in chosen.items():
            x = self.tensors[name]
            twin = first.setdefault(x, name)
            if chosen[twin] != placements:
                raise ShardingError(
                    f'plan: "{twin}" and "{name}" are one tensor, but get different placements: '
                    f"{list(chosen[twin].values())} and {list(placements.values())}"
                )
            for axis, placement in placements.items():
                self.placements[x][axis] = placement


@contextlib.contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Say which part of a plan an error is about."""
    try:
        yield
    except ShardingError as error:
        raise ShardingError(f"plan: {subject}: {error}") from None
