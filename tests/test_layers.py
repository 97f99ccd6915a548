import ast
import re

import pytest

from harness import ROOT

LAYERS = ["_compat", "layout", "rules", "plan", "comm", "runtime", "nn", "debug"]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "hyper_dtensor" and name[1:])


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_earlier_ones(layer):
    allowed = {*LAYERS[: LAYERS.index(layer) + 1], "errors"}
    paths = list((ROOT / "hyper_dtensor" / layer).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_layers(path)) <= allowed, path


def test_private_names_of_torch_are_reached_only_through_compat():
    private = re.compile(r"\btorch(?!\.ops\.)(\.\w+)*(\.| import )_[^_]")
    paths = [p for p in (ROOT / "hyper_dtensor").rglob("*.py") if "_compat" not in p.parts]
    assert paths and private.search("torch.nn._x") and private.search("from torch import _C")
    assert not [path for path in paths if private.search(path.read_text("utf-8"))]
