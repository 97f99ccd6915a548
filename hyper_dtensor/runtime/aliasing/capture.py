"""Keep sharded tensors right under a device graph, whose replay writes memory and runs no op.

So nothing that was derived from a captured tensor outside the graph can be kept.
"""

from __future__ import annotations

import atexit
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any, cast

from hyper_dtensor.runtime.aliasing import cells
from hyper_dtensor.runtime.holder import Held

_graphs: weakref.WeakSet[Any] = weakref.WeakSet()


def follow(graph_class: Any, count_ops: Callable[[], int]) -> None:
    """Wrap the capture methods of a class such as `torch.cuda.CUDAGraph`.

    Only a capture with sharded ops counts, which all ranks make alike. Inductor's have none.
    """
    begin, end = graph_class.capture_begin, graph_class.capture_end
    before: dict[int, int] = {}

    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        before[id(graph)] = count_ops()
        begin(graph, *args, **kwargs)

    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        end(graph)
        if before.pop(id(graph), None) != count_ops():
            _captured(graph)

    graph_class.capture_begin, graph_class.capture_end = capture_begin, capture_end


def _captured(graph: Any) -> None:
    """Native replay doesn't tell which tensors the graph writes, so it may be any that exists."""
    for x in gc.get_objects():
        if type(x) is Held.concrete:  # `isinstance` would wake lazy objects
            cells.mark_blind(cast(Held, x))
    _graphs.add(graph)
    atexit.unregister(_free_graphs)
    atexit.register(_free_graphs)  # last, so that it runs first


def _free_graphs() -> None:
    """NCCL waits for the graphs that hold its collectives before it shuts down."""
    for graph in list(_graphs):
        graph.reset()
