"""Take shards along their routes. Steps that can share a collective do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hyper_dtensor import _compat
from hyper_dtensor._compat import compiler, groups
from hyper_dtensor.plan.route import Step, communicate
from hyper_dtensor.runtime import buffers
from hyper_dtensor.runtime.moving import exchange
from hyper_dtensor.runtime.moving.pieces import Piece
from hyper_dtensor.runtime.watching import reasons, watch

_IN_FLIGHT: Any = None


class Move(NamedTuple):
    name: str
    shard: Tensor
    steps: Sequence[Step]


def run(cause: watch.Cause, moves: Sequence[Move]) -> list[Tensor]:
    """The shards after their steps. They may be views of the old ones, which are never written."""
    return start(cause, moves)()


def start(
    cause: watch.Cause, moves: Sequence[Move], are_spare: bool = False
) -> Callable[[], list[Tensor]]:
    """Like `run`, but return once the last collectives have started. Call the result to wait.

    Shards that `are_spare` may be overwritten.
    """
    if not any(move.steps for move in moves):
        return lambda: [move.shard for move in moves]
    if communicate(*(move.steps for move in moves)):
        watch.permit(cause, [(move.name, move.steps) for move in moves])
    if any(compiler.is_stand_in(move.shard) for move in moves):
        # It calls this function when its graph runs.
        from hyper_dtensor.runtime.moving import graph_ops

        return graph_ops.start(cause, moves)
    journey = _Journey(cause, moves, are_spare)
    journey.advance()
    while communicate(*journey.left):
        journey.advance()
    return journey.finish


class _Journey:
    def __init__(self, cause: watch.Cause, moves: Sequence[Move], are_spare: bool) -> None:
        self.are_spare = are_spare
        self.cause, self.names = cause, [move.name for move in moves]
        self.shards = [move.shard for move in moves]
        self.left = [list(move.steps) for move in moves]
        self.flying: list[tuple[list[int], Callable[[], list[Tensor]]]] = []

    def advance(self) -> None:
        """Land what is in flight, and take each shard up to the start of its next collective."""
        with _compat.below_autograd():
            while self.flying:
                members, wait = self.flying.pop(0)
                for i, shard in zip(members, wait(), strict=True):
                    self.shards[i] = shard
            fused: dict[Hashable, list[int]] = {}
            for i, steps in enumerate(self.left):
                while steps and not steps[0].communicates:
                    self.shards[i] = local_step(steps.pop(0), self.shards[i])
                if steps:
                    key = exchange.fusion_key(steps[0]), self.shards[i].device
                    fused.setdefault(key, []).append(i)
            for members in fused.values():
                self._launch(members)

    def _launch(self, members: list[int]) -> None:
        steps = [self.left[i].pop(0) for i in members]
        named = [(self.names[i], step) for i, step in zip(members, steps, strict=True)]
        shards, label = [self.shards[i] for i in members], announce(self.cause, named)
        self.flying.append((members, exchange.start(steps, shards, label, self.are_spare)))
        for i in members:  # what has been copied into the buffer can be freed
            self.shards[i] = _IN_FLIGHT

    def finish(self) -> list[Tensor]:
        if self.flying:
            self.advance()
        return self.shards


def announce(cause: watch.Cause, named: Sequence[tuple[str, Step]]) -> str:
    """Tell the observers that one collective starts for these steps, and give it a label."""
    for observer in watch.observers():
        observer.collective(cause, named)
    return reasons.label(cause, named) if groups.profiling() else cause.op


def local_step(step: Step, shard: Tensor) -> Tensor:
    match step.kind:
        case "slice":
            return _slice(step, shard)
        case "spread":
            return _spread(step, shard)
        case "compact":
            return shard[tuple(map(slice, step.dst.local_shape))]
        case "expand":
            return shard.expand(step.dst.local_shape)
    return buffers.blank(step.dst, shard.device)


@functools.lru_cache(2048)
def overlap(step: Step) -> tuple[Piece, Piece]:
    """What this rank holds both before and after a local step, as a part of either shard."""
    here = step.src.mesh.coordinate
    return Piece(step.src, here, step.dst, here), Piece(step.dst, here, step.src, here)


def _slice(step: Step, shard: Tensor) -> Tensor:
    dst = step.dst
    if dst.local_numel == 0:
        return buffers.blank(dst, shard.device)
    kept = overlap(step)[0].read(shard).reshape([dst.local_shape[d] for d in dst.order])
    return kept.permute([dst.order.index(d) for d in range(dst.ndim)])


def contributes(step: Step) -> bool:
    """Whether this rank's shard becomes a term. Of equal shards, a sum takes the first."""
    src = step.src
    return not any(
        src.mesh.coordinate[axis]
        for axis, op in step.dst.partial
        if op in ("sum", "product")
        and axis not in src.sharded_axes
        and (axis, op) not in src.partial
    )


def _spread(step: Step, shard: Tensor) -> Tensor:
    src, dst = step.src, step.dst
    if not contributes(step):
        return buffers.neutral(dst, shard.device)
    if src.dims == dst.dims:
        return shard
    term = buffers.neutral(dst, shard.device)
    old, new = overlap(step)
    if old.numel:
        new.write(term, old.read(shard))
    averaged = [axis for axis, op in dst.partial if op == "avg" and axis in src.sharded_axes]
    return term.mul_(src.mesh.count(averaged)) if averaged else term
