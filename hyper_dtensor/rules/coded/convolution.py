"""Convolution over split spatial dims, in which ranks exchange only halos, and constant padding.

Each rank builds its tile: the window that its part of the result needs. Tiles of equal size stack
along the batch dim, where the rows of ops/convolution.yaml do the rest, channels and all.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_dtensor.layout.dim import Dim, Factor, axes_of, product, restricted, whole
from hyper_dtensor.layout.spec import Spec, dense_strides
from hyper_dtensor.rules.binding import signature
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Composite, Decision, Strategy
from hyper_dtensor.rules.registry import rule
from hyper_dtensor.rules.shards import assembled, moved, shard_of, spec_of

aten = torch.ops.aten

Windows = Mapping[int, Sequence[range]]  # for each split dim, the positions that each chunk needs


@rule("convolution", "convolution_backward")
def convolution(call: Call) -> Decision | None:
    x, is_forward = call["input"], call.schema.packet == "convolution"
    _ = call.outputs
    split = [d for d in range(2, x.ndim) if x.is_split(d)]
    y = call.output if is_forward else call["grad_output"]
    if split and x.numel and y.numel and all(len(x.dims[d]) == 1 for d in split):
        tiling = _Tiling(call, split, y)
        return Composite(tiling.forward if is_forward else tiling.backward)
    if call["groups"] > 1 or _has_channels_for_all(call):
        return None
    weight = "_ o ..." if call["transposed"] else "o ..."
    if is_forward:
        return signature(call, f"n ..., {weight}, o -> n o ...")
    return signature(call, f"n o ..., n ..., {weight} -> n ..., {weight}, o", sum="n o")


def _has_channels_for_all(call: Call) -> bool:
    """Whether every split of the input channels leaves each rank some. Kernels go wrong on none."""
    ranks = call.mesh.count({axis for o in call.operands for axis in o.spec.sharded_axes})
    dims = (call["input"].dims[1], call["weight"].dims[not call["transposed"]])
    return all(f.size >= ranks and f.bounds is None for dim in dims for f in dim)


class _Tiling:
    """A convolution between input `x` and result `y`, whose dims `split` are cut into tiles.

    The tiles of the side with more positions overlap. That is `x`, unless it is transposed.
    """

    def __init__(self, call: Call, split: Sequence[int], y: Spec) -> None:
        x, self.schema = call["input"], call.schema
        self.x = x.placed(x.dims)
        dims = [x.dims[0], *map(whole, y.shape[1:])]
        self.x_windows: dict[int, list[range]] = {}
        self.y_windows: dict[int, list[range]] = {}
        for d in split:
            dims[d] = (_resized(x.dims[d][0], y.shape[d]),)
            stride, padding, dilation = (
                _per_dim(call[name], x.ndim)[d - 2] for name in ("stride", "padding", "dilation")
            )
            reach = dilation * (call["weight"].shape[d] - 1) + 1
            own = _chunks((x.dims if call["transposed"] else dims)[d][0])
            wide = [
                range(r.start * stride - padding, r[-1] * stride - padding + reach) if r else r
                for r in own
            ]
            self.x_windows[d], self.y_windows[d] = (
                (own, wide) if call["transposed"] else (wide, own)
            )
        self.y = y.placed(dims)
        self.unpadded = {
            name: [n * (d not in split) for d, n in enumerate(_per_dim(call[name], x.ndim), 2)]
            for name in ("padding", "output_padding")
        }

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        tiles = self._run(_tiles(x, self.x, self.x_windows), weight, None, *rest)
        y = _untiled(tiles, self.y, self.y_windows)
        return y if bias is None else y + bias.view(-1, *[1] * (y.ndim - 2))

    def backward(self, grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
        *rest_, (for_input, for_weight, for_bias) = rest
        tiles = _tiles(grad, self.y, self.y_windows), _tiles(x, self.x, self.x_windows)
        grad_tiles, grad_weight, _ = self._run(*tiles, *rest_, [for_input, for_weight, False])
        return (
            _untiled(grad_tiles, self.x, self.x_windows) if for_input else None,
            grad_weight if for_weight else None,
            grad.sum([0, *range(2, grad.ndim)]) if for_bias else None,
        )

    def _run(self, *args: Any) -> Any:
        return self.schema.op(*(self.schema.bind(args, {}) | self.unpadded).values())


def _per_dim(values: Sequence[int], ndim: int) -> list[int]:
    return list(values) * (ndim - 2 if len(values) == 1 else 1)


def _resized(f: Factor, size: int) -> Factor:
    """A factor of another size, cut at about the same places."""
    if f.bounds is None:
        return f._replace(size=size)
    return f.with_edges(edge * size // f.size for edge in f.bounds)


def _chunks(f: Factor) -> list[range]:
    return [range(a, b) for a, b in itertools.pairwise(f.edges)]


def _like(like: Tensor, shard: Tensor, dims: Sequence[Dim]) -> Tensor:
    """`shard` as a part of a contiguous tensor with these dims and the pending sums of `like`."""
    spec = spec_of(like).placed(dims, spec_of(like).partial)
    return assembled(like, shard.contiguous(), spec.with_strides(dense_strides(spec.shape)))


def _with_channels(x: Tensor, layout: Spec) -> list[Dim]:
    """The dims of `layout`, with the channels of `x` split by whatever axes they leave over."""
    others = [layout.dims[0], *layout.dims[2:]]
    free = set(layout.mesh.axes).difference(*map(axes_of, others))
    return [others[0], restricted(spec_of(x).dims[1], free), *others[1:]]


def _stacked(dims: Sequence[Dim], windows: Windows) -> list[Dim]:
    """The dims of the tiles: one batch per chunk, and as long as the longest window."""
    chunks = [Factor(len(windows[d]), *dims[d][0][1:3]) for d in windows]
    sizes = {d: whole(max(map(len, windows[d]))) for d in windows}
    return [product([*chunks, *dims[0]]), *(sizes.get(d, dims[d]) for d in range(1, len(dims)))]


def _tiles(x: Tensor, layout: Spec, windows: Windows) -> Tensor:
    """Each rank's window of `x`, with zeros outside of `x`, stacked along the batch dim."""
    dims = _with_channels(x, layout)
    x = moved(x, spec_of(x).placed(dims))
    for d, wanted in windows.items():
        length = max(map(len, wanted))
        x = _overlaps(x, d, _chunks(dims[d][0]), wanted, [length] * len(wanted))
    return _like(x, shard_of(x), _stacked(dims, windows))


def _untiled(tiles: Tensor, layout: Spec, windows: Windows) -> Tensor:
    """The sum of the tiles, each at the place of its window."""
    dims, spec = _with_channels(tiles, layout), spec_of(tiles)
    stacked = _stacked(dims, windows)
    taken = {axis for dim in dims for axis in axes_of(dim)}
    x = moved(tiles, spec.placed(stacked, tuple(p for p in spec.partial if p[0] not in taken)))
    side_by_side = {
        d: product([Factor(len(w), *dims[d][0][1:3]), *stacked[d]]) for d, w in windows.items()
    }
    x = _like(x, shard_of(x), [side_by_side.get(d, dim) for d, dim in enumerate(dims)])
    for d, held in windows.items():
        own = _chunks(dims[d][0])
        x = _overlaps(x, d, held, own, [len(chunk) for chunk in own])
    return x


def _overlaps(
    x: Tensor, d: int, held: Sequence[range], wanted: Sequence[range], sizes: Sequence[int]
) -> Tensor:
    """Give each chunk of dim `d` the sum of what all hold at the positions that it wants.

    Chunk `i` of `x` starts with the positions `held[i]`. That of the result starts with
    `wanted[i]`, and zeros fill it up to `sizes[i]`.
    """
    spec, shard = spec_of(x), shard_of(x)
    f = spec.dims[d][0]
    me = Factor(len(held), f.axes, f.counts).span(spec.mesh.coordinate).start

    def cut(lengths: Sequence[int]) -> list[Dim]:
        ragged = f.with_edges(itertools.accumulate(lengths, initial=0))
        return [*spec.dims[:d], (ragged,), *spec.dims[d + 1 :]]

    def part(tensor: Tensor, piece: range, window: range) -> Tensor:
        return tensor.narrow(d, piece.start - window.start if piece else 0, len(piece))

    out = shard.new_zeros([*shard.shape[:d], sizes[me], *shard.shape[d + 1 :]])
    for sent, received in _shifts(held, wanted):
        piece = part(shard, sent[me], held[me])
        if sent != received:  # the same strips in the same order, so only the cuts differ
            strips = _like(x, piece, cut([*map(len, sent)]))
            goal = spec_of(strips).placed(cut([*map(len, received)]), spec.partial)
            piece = shard_of(moved(strips, goal))
        part(out, received[me], wanted[me]).add_(piece)
    return _like(x, out, cut(sizes))


def _shifts(held: Sequence[range], wanted: Sequence[range]) -> Iterator[tuple[list[range], ...]]:
    """For each distance over which chunks share positions: what each sends, and receives."""
    count, nothing = len(held), range(0)
    for distance in range(1 - count, count):
        sent, received = [nothing] * count, [nothing] * count
        for i in range(max(0, -distance), min(count, count - distance)):
            a, b = held[i], wanted[i + distance]
            sent[i] = received[i + distance] = range(max(a.start, b.start), min(a.stop, b.stop))
        if any(sent):
            yield sent, received


@rule("constant_pad_nd")
def constant_pad(call: Call) -> Decision:
    """Along a split dim, the first and the last rank take the padding."""
    x, out, pad = call.first, call.output, list(call["pad"])
    source, dims = list(x.dims), list(x.dims)
    for i in range(0, len(pad), 2):
        d, (left, right) = x.ndim - 1 - i // 2, pad[i : i + 2]
        if left == right == 0:
            continue
        if len(x.dims[d]) > 1 or not x.is_split(d):
            source[d], dims[d] = whole(x.shape[d]), whole(out.shape[d])
            continue
        f, size = x.dims[d][0], out.shape[d]
        padded = f.with_edges([0, *(min(max(e + left, 0), size) for e in f.edges[1:-1]), size])
        old, new = f.span(x.mesh.coordinate), padded.span(x.mesh.coordinate)
        before = max(min(old.start + left - new.start, len(new)), -len(old))
        dims[d], pad[i : i + 2] = (padded,), (before, len(new) - len(old) - before)
    return Strategy([x.placed(source)], [out.placed(dims)], lambda _: {"pad": pad})


@rule("affine_grid_generator")
def affine_grid(call: Call) -> Decision:
    batch, out = call.first.dims[0], call.output
    theta = call.first.placed([batch, *map(whole, call.first.shape[1:])])
    size = [theta.local_shape[0], *call["size"][1:]]
    return Strategy([theta], [out.placed([batch, *out.dims[1:]])], lambda _: {"size": size})
