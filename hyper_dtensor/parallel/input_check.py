"""The hook that has each call of a sharded model checked: see runtime/collectives/rank_check.py."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import compiler, modules, transforms
from hyper_dtensor._compat.opaque_calls import Opaque, in_graph
from hyper_dtensor.comm import comparison
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.runtime.collectives import graph_ops, rank_check
from hyper_dtensor.runtime.core.containers import is_strided, parts_of, tensors_in
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.redistribute import shard_specs

_ONCE, _OUTERMOST = "inputs to check once", "model in forward"


def install(root: nn.Module, mesh: Mesh) -> None:
    """Check calls of `root` among all ranks of `mesh`, which must get equal plain inputs."""
    if len(mesh.ranks) == 1 or any(
        type(each) is InputCheck and each.mesh is mesh for each in modules.pre_hooks(root)
    ):
        return
    check = InputCheck(mesh)
    root.register_forward_pre_hook(check, with_kwargs=True)
    root.register_forward_hook(check.after_forward, always_call=True)
    root.register_load_state_dict_post_hook(check.after_load)
    for part in _parts(root):
        if not any(isinstance(each, InputCheck) for each in modules.pre_hooks(part)):
            own = _PartCheck(mesh)
            for handle in (
                part.register_forward_pre_hook(own, with_kwargs=True, prepend=True),
                part.register_forward_hook(own.after_forward, always_call=True, prepend=True),
            ):
                table: Any = handle.hooks_dict_ref()
                check.part_hooks.append((table, handle.id, table[handle.id]))


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Where inputs enter a model that isn't called: its children, and the first of a stack."""
    children = [each for each in module.children() if next(each.parameters(), None) is not None]
    for child in children[:1] if isinstance(module, (nn.ModuleList, nn.Sequential)) else children:
        yield from _parts(child) if isinstance(child, (nn.ModuleList, nn.ModuleDict)) else [child]


def note_optimizer_steps() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        first = next((x for group in optimizer.param_groups for x in group["params"]), None)
        if isinstance(first, ShardedTensorBase):
            rank_check.note_update(first._spec.mesh, "an optimizer's step")


@modules.uncompiled
def taken_over(root: nn.Module) -> InputCheck | None:
    """For a caller that will `begin` and `end` the check, unless a hook may change the inputs."""
    check = next((each for each in modules.pre_hooks(root) if type(each) is not _PartCheck), None)
    if type(check) is not InputCheck:
        return None
    check.is_hook = False
    return check


@contextlib.contextmanager
def once(values: Any) -> Iterator[None]:
    """A context whose first call of a model checks `values` too, and whose others check nothing."""
    comm.this_rank()[_ONCE] = [values]
    try:
        yield
    finally:
        del comm.this_rank()[_ONCE]
    comparison.settle_on_cpu()


@dataclasses.dataclass(eq=False)
class InputCheck(Opaque):
    mesh: Mesh
    joins_inputs: bool = False  # the model makes sharded tensors of the ranks' own
    is_hook: bool = True
    # With their tables and keys. They step aside during the call, since a hook would cost its
    # layer a compiled graph of its own, or torch's fused kernel.
    part_hooks: list[tuple[Any, int, Any]] = dataclasses.field(default_factory=list, repr=False)
    _joins_before: int = 0

    @compiler.never_compiled  # as a graph of its own
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.is_hook:
            self.begin(module, args, kwargs)

    @compiler.never_compiled
    def after_forward(self, *_: Any) -> None:
        if self.is_hook:
            self.end()

    def after_load(self, *_: Any) -> None:
        rank_check.note_update(self.mesh, "load_state_dict")

    def begin(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        mode = "training" if module.training else "evaluation"
        what = f"{type(module).__name__} in {mode} mode"
        tensors = tensors_in(given := (*args, *kwargs.values()))
        if not torch.compiler.is_compiling():
            tensors += _attributes(given)
            for table, key, _ in self.part_hooks:
                table.pop(key, None)
        self._begin(what, *(x for x in tensors if is_strided(x)))

    @in_graph
    def _begin(self, what: str, *tensors: Tensor) -> None:
        if _compat.backward_id() >= 0 or any(x.is_meta for x in tensors):  # a rerun, or a dry run
            return
        has_grad = torch.is_grad_enabled()
        what += "" if has_grad else ", without gradients"
        found = [transforms.unwrapped(x)[0] for x in tensors]
        plain = [] if self.joins_inputs else list(filter(_is_plain, found))
        if _compat.is_tracing():
            if not torch.compiler.is_exporting():
                _CHECK([x.detach() for x in plain], graph_ops.name_of(self.mesh), what, has_grad)
        elif comm.this_rank().setdefault(_OUTERMOST, self) is self:
            self._joins_before = shard_specs.joins()
            by_line = any(isinstance(x, ShardedTensorBase) for x in found)
            _check(self.mesh, what, plain, has_grad, by_line, self._may_differ)

    def _may_differ(self) -> bool:
        is_running = comm.this_rank().get(_OUTERMOST) is self
        self.joins_inputs |= is_running and shard_specs.joins() > self._joins_before
        return self.joins_inputs

    def end(self) -> None:
        if torch.compiler.is_compiling():
            return
        for table, key, hook in self.part_hooks:
            table[key] = hook
            table.move_to_end(key, last=False)
        if comm.this_rank().get(_OUTERMOST) is self:
            self._may_differ()
            del comm.this_rank()[_OUTERMOST]
            if not (sys.exc_info()[0] or _ONCE in comm.this_rank()):
                comparison.settle_on_cpu()


class _PartCheck(InputCheck):
    """For `model.forward(x)`, `model.encoder(x)` and methods, which skip the model's hooks."""

    def begin(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and _ONCE not in comm.this_rank():
            InputCheck.begin(self, module, args, kwargs)


def _attributes(given: tuple[Any, ...]) -> list[Tensor]:
    """The tensors that a batch of the program's own class holds."""
    found = []
    for each in given:
        if not isinstance(each, Tensor) and hasattr(each, "__dict__") and not parts_of(each):
            found += [x for x in vars(each).values() if isinstance(x, Tensor)]
    return found


def _is_plain(x: Tensor) -> bool:
    """Not ours, nor another library's wrapper."""
    return not hasattr(x, "__tensor_flatten__")


def _check(
    mesh: Mesh,
    what: str,
    plain: list[Tensor],
    has_grad: bool,
    by_line: bool,
    may_differ: Callable[[], bool],
) -> None:
    if (shared := comm.this_rank().get(_ONCE)) is None:
        if has_grad:
            rank_check.expect_backward(mesh)
    elif shared:
        plain = [*plain, *filter(_is_plain, tensors_in(shared.pop()))]
    else:
        return
    rank_check.forward(mesh, what, plain, by_line, may_differ)


def _check_in_graph(plain: list[Tensor], name: str, what: str, has_grad: bool) -> None:
    mesh = graph_ops.mesh_named(name, comm.known_meshes())
    _check(mesh, what, plain, has_grad, False, lambda: shard_specs.joins(in_graphs=True) > 0)


_CHECK = compiler.define_op(
    "check_inputs(Tensor[] plain, str mesh, str what, bool has_grad) -> ()",
    _check_in_graph,
    lambda *_: None,
    is_ordered=True,
)
