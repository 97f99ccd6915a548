"""The examples that add to a model: routed experts and a custom op. Each checks its own values."""

import pytest

import custom_op
import mixture_of_experts
from harness import ROOT, torchrun
from hyper_dtensor import simulate


def test_mixture_of_experts(capsys):
    simulate(mixture_of_experts.main, ep=4)
    shown = capsys.readouterr().out
    assert "sizes=[10, 13, 16, 19]" in shown
    assert "all_to_all over ep" in shown


def test_custom_op(capsys):
    simulate(custom_op.main)
    assert "(Shard(0), Partial()) and one device's values" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixture_of_experts", "custom_op"])
def test_under_torchrun(name):
    assert "one device's" in torchrun(ROOT / f"examples/{name}.py").stdout
