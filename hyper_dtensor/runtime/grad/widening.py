"""Notes the activations that meet a tensor on a wider mesh, whose ranks must then hold equal ones.

With local batches they don't. So a backward pass that has such a note, and gradients of such a
model too, is refused. Single numbers, such as a loss and a penalty on the weights, meet on the
narrower mesh instead, so that the result is the rank's own. So do a batch and a parameter that gets
no gradient, as in evaluation, where no backward pass would object.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.spec import Spec, partial_over
from hyper_dtensor.rules.schema import Schema
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.collectives import sends
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.observe.observers import Cause, outer_op
from hyper_dtensor.runtime.redistribute import moves

_KEY = "activations on wider meshes"
_JOINS = ("stack", "cat")
_LAYER_OPS = (
    *("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "convolution", "native_layer_norm"),
    *("embedding", "_embedding_bag", "_embedding_bag_forward_only"),
    # In inference mode these arrive whole.
    *("linear", "matmul", "einsum", "conv1d", "conv2d", "conv3d", "layer_norm", "embedding_bag"),
)
_CAUSE = Cause("backward", "gradients are averaged over the ranks' batches")


def take_notes(mesh: Mesh) -> bool:
    """Returns whether these are the first for `mesh`, which outdates the plans of its ops."""
    notes = comm.this_rank().setdefault(_KEY, {})
    is_new, notes[mesh] = mesh not in notes, None
    return is_new


def taken(mesh: Mesh, since: int) -> str | None:
    """The line of an op on `mesh` that a pass has gone through, from that pass's id on."""
    backward_id, line = comm.this_rank().get(_KEY, {}).get(mesh) or (-1, None)
    return line if backward_id >= since else None


def watch(x: Tensor, operands: object) -> None:
    """`x` is plain or on a part of the mesh, and needs a gradient."""
    if x.is_leaf or not (notes := comm.this_rank().get(_KEY)) or _compat.is_tracing():
        return
    own = x._spec.mesh if isinstance(x, ShardedTensorBase) else None
    if own not in notes and torch.is_grad_enabled() and _has_noted_mesh(operands, notes):
        x.register_hook(functools.partial(_note, comm.user_line()))


def _has_noted_mesh(value: object, notes: dict[Mesh, object]) -> bool:
    if isinstance(value, (list, tuple)):
        return any(_has_noted_mesh(each, notes) for each in value)
    return isinstance(value, ShardedTensorBase) and value._spec.mesh in notes


def _note(line: str, grad: Tensor | None) -> None:
    notes = comm.this_rank()[_KEY]
    if isinstance(grad, ShardedTensorBase) and grad._spec.mesh in notes:
        notes[grad._spec.mesh] = _compat.backward_id(), line


def mark_parameter(x: ShardedTensorBase) -> None:
    """Note that `x`, and so every alias of it, belongs to a model with local batches."""
    alias_state.extras_of(wrapper.alias_state_of(x)).meets_own_batches = True


def is_marked(x: Any) -> bool:
    extras = x._alias_state and alias_state.lineage(x._alias_state)[-1].extras
    return bool(extras and extras.meets_own_batches)


def run_on_own(schema: Schema, named: dict[str, Any], tensors: list[Tensor]) -> Any:
    """Run an op on the whole values of its operands that are on a noted mesh.

    NotImplemented unless the others may be this rank's own: all are single numbers, or the op
    applies a parameter as a layer would.
    """
    if not (notes := comm.this_rank().get(_KEY)) or _compat.is_tracing():
        return NotImplemented
    wide: dict[int, Any] = {id(x): x for x in tensors if _has_noted_mesh(x, notes)}
    others = [x for x in tensors if id(x) not in wide]
    targets = (x for name, _, x in schema.walk(named, Tensor) if name in schema.written)
    if not wide or not others or any(id(x) in wide for x in targets):
        return NotImplemented
    op, is_pointwise = outer_op(schema.packet), schema.has_tag("pointwise")
    tracked = [x for x in wide.values() if x.requires_grad and torch.is_grad_enabled()]
    if (is_pointwise or schema.packet in _JOINS) and all(x.numel() == 1 for x in tensors):
        for x in tracked:
            if (hook := _Average(x._spec.mesh)) not in _compat.gradient_hooks(x).values():
                x.register_hook(hook)
    else:
        broadcasts = max(x.ndim for x in others) > max(x.ndim for x in wide.values())
        is_applied = schema.packet in _LAYER_OPS or (is_pointwise and broadcasts)
        if not is_applied or not all(map(is_marked, wide.values())):
            return NotImplemented
        if tracked:
            raise ShardingError(
                f"{op} applies a parameter outside its layer to what may be this rank's own batch, "
                "which would leave its gradient unaveraged. Use it in its module's forward. For a "
                "tensor that is equal on all ranks, use the parameter's full_tensor()."
            )
    cause = Cause(op, "it meets a tensor that may be this rank's own")
    values = {key: moves.gathered(x, cause) for key, x in wide.items()}
    return schema.run(schema.replace(named, Tensor, [values.get(id(x), x) for x in tensors]))


@dataclass(frozen=True)
class _Average:
    """A hook on a number on `mesh`, whose gradient may follow each rank's batch."""

    mesh: Mesh
    __torch_unserializable__ = True

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or (isinstance(grad, ShardedTensorBase) and grad._spec.mesh is self.mesh):
            return None
        if grad.requires_grad and torch.is_grad_enabled():
            raise ShardingError(
                "with local_batches=True, create_graph can't go through a product of a rank's own "
                "number and a parameter outside its layer. Use it in its module's forward."
            )
        own = moves.gathered(grad, _CAUSE)
        spec = Spec.replicated(self.mesh, own.shape, own.stride(), own.dtype)
        # The stages of a pipeline have the same batch, and don't get here at the same time.
        axes = tuple(a for a in self.mesh.axes if not sends.schedule_along(self.mesh, a))
        term = wrapper.new(own, spec.placed(spec.dims, partial_over("avg", axes)))
        return moves.copy_as(term, spec, _CAUSE)
