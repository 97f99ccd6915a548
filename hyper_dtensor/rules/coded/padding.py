"""Constant padding, also along a split dim, and `affine_grid`: an argument differs by rank."""

from __future__ import annotations

from hyper_dtensor.layout.dim import whole
from hyper_dtensor.rules.call import Call
from hyper_dtensor.rules.decision import Decision, Strategy
from hyper_dtensor.rules.registry import rule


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
