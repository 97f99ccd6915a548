"""Make sharded tensors: from a whole one, or from nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hyper_dtensor import comm
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.mesh_keyword import either_mesh_keyword
from hyper_dtensor.layout.named import spec_with
from hyper_dtensor.layout.spec import Spec
from hyper_dtensor.planner import laziness
from hyper_dtensor.planner.route import Step
from hyper_dtensor.runtime.collectives.eager import announce
from hyper_dtensor.runtime.collectives.pieces import Piece
from hyper_dtensor.runtime.core import buffers, wrapper
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.lazy.values import Stored
from hyper_dtensor.runtime.observe import observers
from hyper_dtensor.runtime.redistribute import moves, shard_specs
from hyper_dtensor.runtime.tensor import ShardedTensor

_CAUSE = observers.Cause("distribute_tensor", "one rank's data goes to all", is_explicit=True)


@either_mesh_keyword
def distribute_tensor(
    tensor: Tensor, mesh: DeviceMesh, placements: Any = None, *, src_data_rank: int | None = 0
) -> ShardedTensor:
    """A new sharded leaf with the values that `tensor` has on one rank.

    Every rank must call this. It is not differentiable, but `requires_grad` carries over.

    Args:
        tensor: The whole tensor, of one shape and dtype on all ranks.
        mesh: The mesh to spread it over.
        placements: The layout, in one of three forms. Axis names have a mesh axis, a tuple of them
            or None for each tensor dim, as in `("dp", None)`. Placements have an entry for each
            mesh axis, as in `[Shard(0), Replicate()]`. The third form is a `Layout`. None means
            replicated.
        src_data_rank: The position in the mesh of the rank whose values count. With None, each
            rank cuts its own copy, and nothing is sent.

    Raises:
        TypeError: If `tensor` is not a dense tensor.
        ShardingError: If the layout doesn't fit, `src_data_rank` is not in the mesh, or the ranks'
            arguments differ.

    Example:
        >>> hd.distribute_tensor(torch.arange(5), mesh, ("dp",))  # on rank 0
        ShardedTensor(i64[5@dp], shard=tensor([0, 1, 2]))
    """
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(
            f"distribute_tensor: tensor must be a dense tensor, not {type(tensor).__name__}"
        )
    home = comm.mesh_of(mesh)
    if src_data_rank is not None and src_data_rank not in range(len(home.ranks)):
        raise ShardingError(
            f"src_data_rank: {src_data_rank!r} is no rank of a mesh of {len(home.ranks)}"
        )
    source = lazy.as_plain(tensor.detach()).resolve_conj().resolve_neg()
    strides = wrapper.spec_on(home, source).dense().strides
    sends_nothing = len(home.ranks) == 1 or isinstance(source, ShardedTensorBase)
    sender = None if sends_nothing else src_data_rank
    if sender is not None:
        strides = _agree(tensor, home, placements, strides, sender)
    spec = spec_with(home, placements, tensor).with_strides(strides)
    if sender is not None and not source.is_meta:
        whole = wrapper.new(_scatter(source, spec.reduced, sender), spec.reduced)
        result: Any = moves.copy_as(whole, spec, _CAUSE) if spec.partial else whole
    else:
        result = moves.copy_as(source, spec, _CAUSE)
        if not source.is_meta and source.device.type != home.device:
            result = wrapper.new(result._local.to(comm.device_of(home)), spec)
    return result.requires_grad_(tensor.requires_grad)


def _agree(
    tensor: Tensor, mesh: Mesh, placements: Any, strides: tuple[int, ...], source: int
) -> tuple[int, ...]:
    """Check that the ranks describe one tensor, and return the source's strides."""
    text = f"{tensor.dtype} {list(tensor.shape)}, {shard_specs.text_of(placements)}"
    text += f", from rank {source}"
    text += ", on meta" * tensor.is_meta + ", requires_grad" * tensor.requires_grad
    found = comm.gather_objects(mesh, "distribute_tensor", (text, strides))
    texts, all_strides = zip(*found, strict=True)
    if len(set(texts)) > 1:
        raise shard_specs.mismatch("distribute_tensor: the ranks' arguments differ", mesh, texts)
    return tuple(all_strides[source])


def _scatter(tensor: Tensor, spec: Spec, source: int) -> Tensor:
    """Send each shard once, along the axes that split it, and then copy it along the others."""
    mesh, whole, device = spec.mesh, spec.gathered(), comm.device_of(spec.mesh)
    origin = mesh.line(mesh.axes)[source]
    split = tuple(a for a in sorted(spec.used_axes) if mesh.shape[a] > 1)
    others = tuple(a for a in mesh.axes if a not in split and mesh.shape[a] > 1)
    flat = torch.empty(spec.local_numel, dtype=spec.dtype, device=device)
    shard = flat.as_strided(spec.local_shape, spec.local_strides)
    if spec.numel == 0:
        return shard
    if not split:
        shard.copy_(tensor)
    elif all(mesh.coordinate[a] == origin[a] for a in others):
        group = comm.group_of(mesh, split)
        pieces = [Piece(whole, origin, spec, m) for m in group.members if mesh.coordinate == origin]
        parts = [piece.read(tensor).flatten().to(device) for piece in pieces if piece.numel]
        sizes = [piece.numel for piece in pieces] or [0] * len(group.members)
        wanted = [spec.local_numel * (member == origin) for member in group.members]
        announce(_CAUSE, [("tensor", Step("scatter", whole, spec, split))])
        sent = torch.cat(parts) if parts else flat[:0]
        flat.copy_(group.all_to_all(sent, sizes, wanted, _CAUSE.op).wait())
    if others:
        group = comm.group_of(mesh, others)
        sender = tuple(origin[a] if a in others else i for a, i in enumerate(mesh.coordinate))
        announce(_CAUSE, [("tensor", Step("broadcast", spec, spec, others))])
        group.broadcast(flat, group.members.index(sender), _CAUSE.op).wait()
    return shard.detach()


@either_mesh_keyword
def empty(
    *size: Any,
    device_mesh: DeviceMesh,
    placements: Any = None,
    dtype: torch.dtype | None = None,
    requires_grad: bool = False,
) -> ShardedTensor:
    """As `torch.empty`, with each rank allocating only its shard.

    Args:
        *size: The whole tensor's shape, as integers or as one sequence.
        device_mesh: The mesh to spread it over, which also decides the device.
        placements: The layout, as in `distribute_tensor`. None means replicated.
        dtype: The type of its elements, by default torch's.
        requires_grad: Whether autograd records ops on it.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> hd.empty(4, 6, device_mesh=mesh, placements=("dp", "tp")).to_local().shape
        torch.Size([2, 3])
    """
    spec = _spec(*size, device_mesh=device_mesh, placements=placements, dtype=dtype)
    x: Any = wrapper.new(buffers.blank(spec, comm.device_of(spec.mesh)), spec)
    return x.requires_grad_(requires_grad)


@either_mesh_keyword
def _spec(
    *size: Any, device_mesh: DeviceMesh, placements: Any = None, dtype: torch.dtype | None = None
) -> Spec:
    mesh, model = comm.mesh_of(device_mesh), torch.empty(*size, dtype=dtype, device="meta")
    return spec_with(mesh, placements, model)


def _constant(value: Any, size: Any, options: dict[str, Any]) -> ShardedTensor:
    """A large replicated one is lazy."""
    is_simple = options.keys() <= {"device_mesh", "mesh", "placements", "dtype"}
    if is_simple and not isinstance(value, Tensor):
        spec = _spec(*size, **options)
        is_large = spec.numel and laziness.is_large(spec.shape, spec.dtype)
        is_usual = not spec.used_axes and not spec.dtype.is_complex
        if is_large and is_usual and lazy.is_allowed(spec.mesh):
            device = comm.device_of(spec.mesh)
            scalar = torch.empty((), dtype=spec.dtype, device=device).fill_(value)
            x: Any = lazy.make(Stored(scalar.expand(spec.shape)), spec, scalar.device, False)
            return x
    return _filled(lambda x: x.fill_(value), size, options)


def _filled(fill: Callable[[Tensor], Any], size: Any, options: dict[str, Any]) -> ShardedTensor:
    requires_grad = options.pop("requires_grad", False)
    x = empty(*size, **options)
    fill(x)
    return x.requires_grad_(requires_grad)


def zeros(*size: Any, **options: Any) -> ShardedTensor:
    """As `torch.zeros`, with the options of `empty`.

    Args:
        *size: The whole tensor's shape, as integers or as one sequence.
        **options: `device_mesh`, and optionally `placements`, `dtype` and `requires_grad`.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> hd.zeros(4, device_mesh=mesh, placements=("tp",))
        ShardedTensor(f32[4@tp], shard=tensor([0., 0.]))
    """
    return _constant(0, size, options)


def ones(*size: Any, **options: Any) -> ShardedTensor:
    """As `torch.ones`, with the options of `empty`.

    Args:
        *size: The whole tensor's shape, as integers or as one sequence.
        **options: `device_mesh`, and optionally `placements`, `dtype` and `requires_grad`.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> hd.ones(4, device_mesh=mesh, placements=("tp",))
        ShardedTensor(f32[4@tp], shard=tensor([1., 1.]))
    """
    return _constant(1, size, options)


def full(size: Any, fill_value: Any, **options: Any) -> ShardedTensor:
    """As `torch.full`, with the options of `empty`.

    Args:
        size: The whole tensor's shape.
        fill_value: The value of every element. Its type decides the default dtype.
        **options: `device_mesh`, and optionally `placements`, `dtype` and `requires_grad`.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> hd.full((4,), 7, device_mesh=mesh, placements=("tp",))
        ShardedTensor(i64[4@tp], shard=tensor([7, 7]))
    """
    options["dtype"] = options.get("dtype") or torch.full((), fill_value, device="meta").dtype
    return _constant(fill_value, [size], options)


def rand(*size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """As `torch.rand`, with one device's values and the options of `empty`.

    Args:
        *size: The whole tensor's shape, as integers or as one sequence.
        generator: The source of the numbers, by default the device's. Seed it alike on all ranks.
        **options: `device_mesh`, and optionally `placements`, `dtype` and `requires_grad`.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> x = hd.rand(6, device_mesh=mesh, placements=("tp",), generator=torch.manual_seed(0))
        >>> torch.equal(x.full_tensor(), torch.rand(6, generator=torch.manual_seed(0)))
        True
    """
    return _filled(functools.partial(Tensor.uniform_, generator=generator), size, options)


def randn(*size: Any, generator: torch.Generator | None = None, **options: Any) -> ShardedTensor:
    """As `torch.randn`, with one device's values and the options of `empty`.

    Args:
        *size: The whole tensor's shape, as integers or as one sequence.
        generator: The source of the numbers, by default the device's. Seed it alike on all ranks.
        **options: `device_mesh`, and optionally `placements`, `dtype` and `requires_grad`.

    Raises:
        ShardingError: If the layout doesn't fit the mesh or the shape.

    Example:
        >>> x = hd.randn(6, device_mesh=mesh, placements=("tp",), generator=torch.manual_seed(0))
        >>> torch.equal(x.full_tensor(), torch.randn(6, generator=torch.manual_seed(0)))
        True
    """
    return _filled(functools.partial(Tensor.normal_, generator=generator), size, options)
