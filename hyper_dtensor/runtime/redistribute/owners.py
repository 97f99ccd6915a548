"""Bring tensors to the ranks that are to own them, and remember what has been sent where."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from hyper_dtensor import _compat
from hyper_dtensor._compat import compiler, symbolic
from hyper_dtensor.layout.dim import restricted
from hyper_dtensor.layout.spec import Owners, Spec
from hyper_dtensor.planner.route import Step, route
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.collectives import sends
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import COUNT, ShardedTensorBase
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.observe.observers import Cause
from hyper_dtensor.runtime.redistribute import moves


def is_at(spec: Spec, site: Owners) -> bool:
    """Whether the ranks of `site` have all of the tensor: they own it, or it is replicated."""
    if spec.owners == site:
        return True
    others = set(site) - set(spec.owners)
    return set(spec.owners) <= set(site) and spec.used_axes.isdisjoint(a for a, _ in others)


@functools.lru_cache(4096)
def spec_at(spec: Spec, site: Owners) -> Spec:
    """A copy's spec. Terms are reduced first, so that it doesn't matter who has remembered that."""
    others = set(spec.mesh.axes) - dict(site).keys()
    return spec.owned_by(site).placed(restricted(dim, others) for dim in spec.dims).dense()


def meeting_place(operands: Sequence[ShardedTensorBase]) -> Owners:
    """The first owner that has each operand, or a copy of it, or can be sent it without waiting.

    Operands with one owner stay there, whatever copies they have. A cached plan would run them
    there too, and ranks differ in which plans they have.
    """
    mesh, owned = operands[0]._spec.mesh, [x for x in operands if x._spec.owners]
    if len({x._spec.owners for x in owned}) == 1:
        return owned[0]._spec.owners

    def position(owner: tuple[int, int]) -> int:
        return sends.position(mesh, *owner)

    def can_reach(x: ShardedTensorBase, site: Owners) -> bool:
        goal = dict(site)
        is_behind = all(position(o) <= position((o[0], goal[o[0]])) for o in x._spec.owners)
        return is_behind or known_copy(x, site) is not None

    everyone = sorted({owner for x in owned for owner in x._spec.owners}, key=position)
    last = tuple(sorted(dict(everyone).items()))
    copies = {key[2] for x in owned for key in _copies(x)}
    sites = [
        s for s in {x._spec.owners for x in owned} | copies if dict(s).keys() == dict(last).keys()
    ]
    sites.sort(key=lambda site: list(map(position, site)))
    return next((site for site in sites if all(can_reach(x, site) for x in owned)), last)


def _copies(x: ShardedTensorBase) -> list[tuple[Any, ...]]:
    """The keys under which `x` has been sent, perhaps with its dims in another order."""
    extras = x._alias_state and x._alias_state.extras
    return [
        key
        for key in (extras.sent if extras else ())
        if key[1:] == _key(x, key[2])[1:] and _permutation(key[0], x._spec) is not None
    ]


@functools.lru_cache(4096)
def _permutation(source: Spec, target: Spec) -> tuple[int, ...] | None:
    if any(
        getattr(source, k) != getattr(target, k) for k in ("mesh", "owners", "partial", "dtype")
    ):
        return None
    left, found = dict(enumerate(zip(source.dims, source.strides, strict=True))), []
    for wanted in zip(target.dims, target.strides, strict=True):
        if (index := next((i for i in left if left[i] == wanted), None)) is None:
            return None
        found.append(index)
        del left[index]
    return None if left else tuple(found)


def sent(
    tensors: Sequence[ShardedTensorBase], site: Owners, cause: Cause, remembers: bool
) -> list[ShardedTensorBase]:
    """Copies at `site`, in as few messages as can be.

    One that is remembered lasts as long as its original's memory, and until either is written. So
    later layers, backward and recomputation need no second message.
    """
    found: dict[int, Any] = {id(x): known_copy(x, site) for x in tensors}
    missing = list({id(x): x for x in tensors if found[id(x)] is None}.values())
    copies = _copied(missing, [spec_at(x._spec, site) for x in missing], cause)
    for x, copy in zip(missing, copies, strict=True):
        found[id(x)] = copy
        if remembers and not compiler.is_traced(x._local):
            extras = alias_state.extras_of(wrapper.alias_state_of(x))
            if not (extras.is_regathered or extras.has_unseen_writes):
                extras.sent[_key(x, site)] = copy, _stamp(x, copy)
    return [found[id(x)] for x in tensors]


def _copied(
    tensors: Sequence[ShardedTensorBase], specs: Sequence[Spec], cause: Cause
) -> list[ShardedTensorBase]:
    """One send and nothing else, as between a pipeline's stages, takes a shorter way."""
    if len(tensors) == 1 and (step := _only_send(tensors[0], specs[0])):
        with _compat.below_autograd():
            (shard,) = sends.run([step], [tensors[0]._local], cause.op)
            return [wrapper.new(buffers.packed(shard, specs[0]), specs[0])]
    return moves.start_copies(cause, tensors, specs)()


def _only_send(x: ShardedTensorBase, goal: Spec) -> Step | None:
    steps, state = route(x._spec, goal), x._alias_state
    if len(steps) != 1 or steps[0].kind != "send" or (state and state.flags & ~COUNT):
        return None
    return None if observers.active() or _compat.is_tracing() else steps[0]


def passes_by(x: ShardedTensorBase, site: Owners) -> bool:
    """In place of `sent`, for a caller that needs no copy. False if this rank has more to do."""
    step = None if x._alias_state else _only_send(x, spec_at(x._spec, site))
    if step is None or step.involves_this_rank:
        return False
    sends.lane_of(step)
    return True


def known_copy(x: ShardedTensorBase, site: Owners) -> ShardedTensorBase | None:
    extras = x._alias_state and x._alias_state.extras
    if not extras or not extras.sent or extras.has_unseen_writes:
        return None
    for key in _copies(x):
        copy, stamp = extras.sent[key]
        if key[2] == site and stamp == _stamp(x, copy):
            # Backward transposes what forward has sent.
            found: ShardedTensorBase = (
                copy if key[0] is x._spec else copy.permute(_permutation(key[0], x._spec))
            )
            return found
    return None


def _key(x: ShardedTensorBase, site: Owners) -> tuple[Any, ...]:
    return x._spec, symbolic.offset_of(x), site, torch.is_inference_mode_enabled()


def _stamp(x: ShardedTensorBase, copy: ShardedTensorBase) -> tuple[int, int]:
    return alias_state.writes_to(x), alias_state.writes_to(copy)
