"""A call that dynamo puts in its graph without reading it.

This loads dynamo, so only code that dynamo is already tracing imports it.
"""

from __future__ import annotations

from typing import Any

import torch

from hyper_dtensor._compat import compiler, symbolic


@torch.compiler.allow_in_graph
def call(name: str, owner: int | None, /, *args: Any, **kwargs: Any) -> Any:
    symbolic.take_sizes_from_inputs()
    given = args if owner is None else (compiler.owners[owner], *args)
    return compiler.functions[name](*given, **kwargs)
