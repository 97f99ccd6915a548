"""What a composite may do with its tensors besides calling ops. The runtime has the methods."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyper_dtensor.layout.dim import whole
from hyper_dtensor.layout.spec import Spec


def spec_of(x: Any) -> Spec:
    spec: Spec = x._spec
    return spec


def moved(x: Any, spec: Spec) -> Tensor:
    """`x` in another layout, to be read only. Its collectives count as the op's."""
    found: Tensor = x._moved(spec)
    return found


def with_whole(x: Tensor, *dims: int) -> Tensor:
    """`x` with `dims` gathered and no reduction pending."""
    spec = spec_of(x)
    named = {d % max(spec.ndim, 1) for d in dims}
    return moved(
        x,
        spec.placed(whole(spec.shape[d]) if d in named else dim for d, dim in enumerate(spec.dims)),
    )


def shard_of(x: Any) -> Tensor:
    """This rank's shard, to be read only."""
    found: Tensor = x._moved(x._spec)._local
    return found


def assembled(like: Any, shard: Tensor, spec: Spec) -> Tensor:
    """A new sharded tensor that owns `shard`. `like` is any sharded tensor."""
    found: Tensor = like._assembled(shard, spec)
    return found
