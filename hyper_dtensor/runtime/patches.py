"""Every change that the library makes to torch, each with its reason.

Importing the package makes none of them, and the first mesh makes them all. docs/architecture.md
lists them too.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.nn.modules import module
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hyper_dtensor import _compat
from hyper_dtensor._compat import attention, tracers, transforms
from hyper_dtensor.comm import meshes, shutdown
from hyper_dtensor.runtime import dispatch, native
from hyper_dtensor.runtime.aliasing import graph_capture, inplace_geometry
from hyper_dtensor.runtime.core import recorders, wrapper
from hyper_dtensor.runtime.grad import leaf_hooks
from hyper_dtensor.runtime.handlers import (
    attention_mask,
    c10d,
    composite_guards,
    device_guards,
    higher_order,
)
from hyper_dtensor.runtime.lazy.state import fill_before_capture
from hyper_dtensor.runtime.protocols import adafactor, compilation, saved_tensors
from hyper_dtensor.runtime.tensor import ShardedTensor

_GRAPH_CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph", "accelerator": "Graph"}
_followed: set[type] = set()
_libraries: list[Any] = []  # a kernel stays registered for as long as its library lives


def apply_at_first_mesh() -> None:
    meshes.on_new_mesh.append(_apply)


@functools.cache
def _apply() -> None:
    lend_methods_to_transforms()
    native.prepare()  # puts native replay's kernels in front of __torch_dispatch__
    leaf_hooks.fuse_with_products()
    _compat.allow_foreach(ShardedTensor)  # optimizers take `_foreach_` ops only for listed classes
    convert_parameters_in_place()
    follow_graph_captures()
    coerce_plain_tangents()
    save_shards_on_cpu()
    guard_composite_ops()
    guard_lists_of_collectives()
    take_higher_order_ops()
    refuse_other_tracers()
    split_attention_masks()
    split_adafactor_statistics()
    shorten_interrupts()
    compilation.on_compile.append(show_shards_to_compiled_loops)
    inplace_geometry.on_change.append(check_inputs_of_custom_functions)


def lend_methods_to_transforms() -> None:
    """`torch.func` passes a function its own wrappers, whose class is always `torch.Tensor`."""
    names = "device_mesh", "placements", "sharding", "to_local", "full_tensor", "redistribute"
    transforms.lend_to_wrappers(ShardedTensor, names)


def convert_parameters_in_place() -> None:
    """`Module.to` swaps a subclass's parameters, which loses hooks and attributes."""
    names = vars(module)
    is_swapped = names["is_traceable_wrapper_subclass"]
    names["is_traceable_wrapper_subclass"] = lambda x: (
        not isinstance(x, ShardedTensor) and is_swapped(x)
    )


def follow_graph_captures() -> None:
    """A device graph's replay writes shards with no op, and a capture has no hooks."""
    for owner, name in _GRAPH_CLASSES.items():
        graph_class = getattr(getattr(torch, owner, None), name, None)
        if graph_class and graph_class not in _followed:
            _followed.add(graph_class)
            methods = graph_capture.wrapped_methods(
                graph_class, dispatch.count_ops, fill_before_capture
            )
            graph_class.capture_begin, graph_class.capture_end, graph_class.replay = methods


def coerce_plain_tangents() -> None:
    """A compiled backward pass asks a gradient, even a plain one, to take its output's layout."""
    torch.Tensor.__coerce_same_metadata_as_tangent__ = compilation.as_tangent  # type: ignore[attr-defined]


def save_shards_on_cpu() -> None:
    """With `pin_memory`, `save_on_cpu` copies into a plain tensor, which would gather."""
    saver: Any = torch.autograd.graph.save_on_cpu
    saver.__init__ = saved_tensors.saving_shards(saver.__init__)


def guard_composite_ops() -> None:
    """These ops read their operands' memory, or skip a check, before any dispatch."""
    for guard in (*composite_guards.GUARDS, *device_guards.GUARDS):
        _libraries.append(_compat.intercept(*guard))


def take_higher_order_ops() -> None:
    """They have no `__torch_dispatch__`, and their derivatives trace before any rule is asked."""
    tracers.surround_higher_order_ops(higher_order.call, higher_order.capture)


@functools.cache
def show_shards_to_compiled_loops() -> None:
    """Dynamo asks which of a loop's inputs share memory, and refuses a wrapper."""
    tracers.surround_alias_check(lambda inner, x: inner(wrapper.local_of(x)))


def refuse_other_tracers() -> None:
    """`linearize` makes wrong constants of sharded tensors, and TorchScript reads their memory."""
    tracers.watch_linearize(functools.partial(recorders.refuse_sharded, "torch.func.linearize"))
    tracers.watch_script_modules(functools.partial(recorders.refuse_sharded, "torch.jit"))
    tracers.watch_script_saves(functools.partial(recorders.refuse_sharded, "torch.jit.save"))


def split_attention_masks() -> None:
    """`scaled_dot_product_attention` converts a whole boolean mask before any rule is asked."""
    if not native.rewrites_masks(attention_mask.with_split_mask):
        _libraries.append(attention.rewrite_sdpa_arguments(attention_mask.with_split_mask))


def split_adafactor_statistics() -> None:
    """Adafactor starts from replicated zeros, and would make a whole matrix of them."""
    register_optimizer_step_pre_hook(adafactor.before_step)


def guard_lists_of_collectives() -> None:
    """A backend would be handed a sharded tensor in a list of lists, and hang."""
    group = torch.distributed.ProcessGroup
    for name in ("allgather", "gather", "scatter", "reduce_scatter"):
        setattr(group, name, c10d.refusing_hidden_lists(getattr(group, name)))


def shorten_interrupts() -> None:
    """Ctrl-C would print a traceback for every rank of a group that `init_mesh` started."""
    sys.excepthook = functools.partial(shutdown.report_exception, sys.excepthook)


@functools.cache
def check_inputs_of_custom_functions() -> None:
    """Unlike an op, `Function.apply` takes a view whose base has changed shape without a look.

    Few programs change a shape in place, so this waits until one does.
    """
    function: Any = torch.autograd.Function
    apply = function.apply.__func__

    @functools.wraps(apply)
    def checked(cls: type, *args: Any, **kwargs: Any) -> Any:
        for x in args:
            inplace_geometry.check_use(x)
        return apply(cls, *args, **kwargs)

    function.apply = classmethod(checked)
