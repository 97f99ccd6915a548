"""What the running backward pass says about the op that it is in. Tried on torch 2.13."""

from __future__ import annotations

from torch import Tensor

from hyper_dtensor._compat import current_node


def receiving_leaf() -> Tensor | None:
    """The leaf that gets the running node's first gradient, if that goes straight to a leaf."""
    edges = getattr(current_node(), "next_functions", None)
    return getattr(edges[0][0], "variable", None) if edges else None
