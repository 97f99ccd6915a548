"""Helpers for tests of what the debugging tools print."""

import linecache
import re
from pathlib import Path

import pytest
import torch

import hyper_dtensor as hd

# Read now, as accepting a snapshot moves the lines.
_SOURCES = {str(file): linecache.getlines(str(file)) for file in Path(__file__).parent.glob("*.py")}


def placed(mesh, shape, *placements, dtype=None):
    """Random values that are the same on every rank, made without a collective."""
    return hd.distribute_tensor(
        torch.randn(shape, dtype=dtype), mesh, placements, src_data_rank=None
    )


def code_at(source):
    file, _, line = source.rpartition(":")
    return _SOURCES[file][int(line) - 1].strip()


def portable(text):
    """`text` with the code at each file:line in its place, so that a snapshot checks the line."""
    return re.sub(r"\S+\.py:\d+", lambda found: f"`{code_at(found[0])}`", str(text))


def error_of(function):
    with pytest.raises(hd.ShardingError) as caught:
        function()
    return portable(caught.value)


def same_everywhere(results):
    assert len(set(results)) == 1, results
    return results[0]
