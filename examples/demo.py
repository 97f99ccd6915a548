"""Train an unmodified model on a 2x2 mesh, beside a copy on one device.

    torchrun --nproc_per_node 4 examples/demo.py [--text FILE] [--steps N]

The exit status is 1 if the two losses part.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import hyper_dtensor as hd
from corpus import read_text
from llama import Config, Llama, next_token_loss

# Each entry names the mesh axis that splits each dim of a parameter. The rest is replicated.
PLAN = {
    "*.{query,key,value,gate,up}.weight": ("tp", None),
    "*.{out,down}.weight": (None, "tp"),
    "head.weight": ("tp", None),
}
BATCH, LENGTH = 16, 64
TOLERANCE = 1e-3  # the order of sums differs, and training amplifies that


def trainer(model: nn.Module) -> Callable[[Tensor], float]:
    """One training step, the same for one device and for many."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)

    def step(tokens: Tensor) -> float:
        optimizer.zero_grad()
        loss = next_token_loss(model, tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step


def train(mesh: DeviceMesh, data: bytes, steps: int) -> bool:
    """Whether the losses stayed together. Every rank gives the same answer."""
    is_first = mesh.get_rank() == 0

    def say(line: str) -> None:
        if is_first:
            print(line, flush=True)

    torch.manual_seed(0)
    model = Llama(Config()).to(mesh.device_type)
    reference_step = trainer(copy.deepcopy(model)) if is_first else None
    sharded_step = trainer(hd.shard_module(model, mesh, PLAN))

    axes = ", ".join(map("{}={}".format, mesh.mesh_dim_names, mesh.shape))
    size = sum(parameter.numel() for parameter in model.parameters())
    say(f"{size:,} parameters, {len(data):,} bytes of text, {axes} on {mesh.device_type}")
    say("step   sharded  one device  difference  seconds")
    windows = torch.frombuffer(bytearray(data), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        tokens = windows[torch.randint(len(windows), (BATCH,))].to(mesh.device_type, torch.long)
        loss = sharded_step(hd.distribute_tensor(tokens, mesh, ("dp", None), src_data_rank=None))
        expected = torch.tensor(reference_step(tokens) if reference_step else 0.0)
        expected = hd.distribute_tensor(expected, mesh).item()  # rank 0's, for all
        difference = abs(loss - expected)
        parted = not difference <= TOLERANCE * max(expected, 1.0)
        if parted or step in (1, steps) or step % 10 == 0:
            seconds = time.perf_counter() - start
            say(f"{step:4} {loss:9.5f} {expected:11.5f} {difference:11.1e} {seconds:8.1f}")
        if parted:
            say(f"FAILED: the losses parted at step {step}.")
            return False
    stats = hd.replay_stats()
    path = "native" if stats.native else "Python"
    say(f"Replay path: {path}. {stats.plans:,} plans, {stats.hits:,} ops replayed natively.")
    say("OK: the sharded model matches one device.")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=100, help="default: %(default)s")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, not {args.steps}")
    try:
        data = read_text(args.text).encode()
    except ValueError as error:
        sys.exit(f"--text: {error}")
    if len(data) <= LENGTH:
        sys.exit(f"--text: {args.text} has {len(data)} bytes, and training needs {LENGTH + 1}")
    if os.environ.get("RANK", "0") == "0":
        print("Starting. A first run compiles native replay, which takes a minute.", flush=True)
    return 0 if train(hd.init_mesh(dp=-1, tp=2), data, args.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
