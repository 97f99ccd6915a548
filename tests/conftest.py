"""How to test a program that runs on several ranks.

A test body is a function of the mesh. It runs once per rank, and a runner returns its results by
rank or raises the first rank's exception. All runners take axes as `init_mesh` does, with
`dp=2, tp=2` as the default:

    simulate(body, x=3)       all ranks in this process, in milliseconds: use it for most tests
    def test(gloo): ...       `gloo(body, x=4)` uses real processes, which stay up between tests
    def test(ranks): ...      `ranks(body)` is each of the two in turn

Bodies may be closures. Every rank starts from `torch.manual_seed(0)`. Real ranks are replaced after
a failure, and a body that takes over `timeout=120` seconds fails. Each world size costs a set of
processes, so prefer four ranks. To expect an error on every rank, put `pytest.raises` in the body.

`harness.py` has the rest:

    assert_like_one_device(program, mesh, (x, ("dp", None)), (w, (None, "tp")), plain)
        inside a body: compares values, metadata, writes to the inputs, and gradients
    torchrun(script, *args, ranks=4)    a whole program, for tests of start-up and exit
    python(*args)                       the same without a launcher

Mark a test that takes seconds `@pytest.mark.slow`: only `make test-all` runs it. If it guards a
promise, mark it `@pytest.mark.promise` instead, and CI runs it too. Test files need unique names.
"""

import gc
import os
import zlib

import pytest
import torch

pytest.register_assert_rewrite("harness")

import hyper_dtensor as hd  # noqa: E402
from harness import Pool  # noqa: E402
from hyper_dtensor.debug.simulate import simulate  # noqa: E402

ON_BOTH_PATHS = tuple(
    f"tests/{name}/"
    for name in ("runtime/aliasing", "runtime/execution", "runtime/grad", "runtime/native", "fuzz")
)
STAND_INS = {"stand_ins", "npu_stand_in", "gpu_stand_in"}  # each takes seconds to start


def pytest_addoption(parser):
    parser.addoption("--split", action="store_true", help="run this replay path's share of tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if STAND_INS.intersection(item.fixturenames):
            item.add_marker("promise")
    if config.getoption("split"):
        items[:] = [item for item in items if os.environ["HYPER_DTENSOR_NATIVE"] in _paths(item)]


def _paths(item):
    """The values of HYPER_DTENSOR_NATIVE under which a test runs, if they share the work."""
    if item.nodeid.startswith(ON_BOTH_PATHS):
        return "01"
    if item.nodeid.startswith("tests/integrations/"):  # its jobs share one launch
        return "1"
    return "00011"[zlib.crc32(item.nodeid.encode()) % 5]  # native replay has tests of its own too


def pytest_runtest_setup(item):
    if item.get_closest_marker("native") and not hd.replay_stats().native:
        pytest.skip("the Python path is in use")


def pytest_collection_finish():
    """Imports leave very many objects, which each full garbage collection would walk again."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Print what tests gave to `record_property("seed", ...)`, also if they passed."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if seed := dict(getattr(report, "user_properties", ())).get("seed"):
            terminalreporter.write_line(f"{seed} repeats {report.nodeid}")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def gloo():
    with Pool() as pool:
        yield pool.run


@pytest.fixture(params=["simulated", "gloo"])
def ranks(request):
    return simulate if request.param == "simulated" else request.getfixturevalue("gloo")
