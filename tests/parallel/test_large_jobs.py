"""Jobs past one machine: a launch on two nodes, and the dry run."""

import contextlib
import socket
import sys

import pytest
from expecttest import assert_expected_inline

from harness import ROOT, python, started

JOB = """
import os
import hyper_dtensor as hd
from training import Model, assert_trains_alike
import torch

torch.manual_seed(0)
mesh = hd.init_mesh(node=-1, local=int(os.environ["LOCAL_WORLD_SIZE"]))
assert_trains_alike(Model(1), mesh, hd.plans.hybrid_sharded(replicate="node", shard="local"))
assert mesh.get_local_rank("node") == int(os.environ["GROUP_RANK"])
os.write(1, f"rank {mesh.get_rank()} of {mesh.size()} trained\\n".encode())
"""

DRY = """
import torch
import hyper_dtensor as hd

def prepare(mesh):
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    hd.shard_module(model, mesh, hd.plans.hybrid_sharded(replicate="node", shard="local"))

    def step():
        y = model(batch)
        y.backward(torch.ones_like(y))
        model.zero_grad()

    batch = hd.global_batch(torch.empty(1, 4096, device="meta"), mesh, ("node", "local"))
    return step

found = hd.dry_run(prepare, node=64, local=64)
weight = 4096 * 4096 * 4
assert found.resident_nbytes == 8 * weight // 64 + 4096 * 4
assert found.nbytes_by_axis == {"local": 3 * 8 * weight, "node": 8 * weight // 64}
assert 2 * weight < found.peak_nbytes < 5 * weight
assert not torch.distributed.is_initialized()
print(found)
"""


@pytest.mark.slow
def test_two_nodes_on_loopback(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc_per_node=2"]
    launch += ["--master_addr=127.0.0.1", f"--master_port={port}"]
    env = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}:{ROOT / 'tests/parallel'}"}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(*launch, f"--node_rank={i}", script, env=env))
            for i in range(2)
        ]
        for i, node in enumerate(nodes):
            stdout, stderr = node.communicate(timeout=240)
            assert node.returncode == 0, stderr
            assert sorted(stdout.splitlines()) == [f"rank {2 * i + j} of 4 trained" for j in (0, 1)]


@pytest.mark.promise
def test_dry_run_counts_memory_and_traffic():
    assert_expected_inline(
        python("-c", DRY).stdout,
        """\
memory per rank: 8.02 MiB between steps, 273 MiB at the peak
over local: 1.5 GiB per step, in 24 collectives
over node: 8 MiB per step, in 8 collectives
""",
    )


@pytest.mark.parametrize("layers", [2, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.promise
def test_dry_run_example(layers):
    pytest.importorskip("transformers")
    lines = python(ROOT / "examples/dry_run.py", f"--layers={layers}").stdout.splitlines()
    assert lines[0] == f"{ {2: 3.8, 80: 70.6}[layers] }B parameters on 4,096 ranks"
    assert lines[1].startswith("memory per rank")
    assert {"over tp", "over fsdp", "over replicas"} <= {line.split(":")[0] for line in lines}
