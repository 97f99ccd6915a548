"""Host time of Hugging Face models' data parallel steps, beside the plain model's.

    python benchmarks/host_steps.py [--rounds 61] [--tiny]

The process plays rank 0 of 8 on torch's fake backend. The models have four layers of width 16, so a
step is all host time. A ratio is the median over alternating rounds, with its quartiles.
"""

from __future__ import annotations

import argparse
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import hyper_dtensor as hd
import meters

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
LLAMA = hf.LlamaConfig(**SIZES, intermediate_size=16)
GPT2 = hf.GPT2Config(**SIZES, resid_pdrop=0, attn_pdrop=0, embd_pdrop=0)
CASES = {  # each with whether its batch is padded
    "Llama": (LLAMA, False),
    "Llama, padded": (LLAMA, True),
    "GPT-2": (GPT2, False),
    "GPT-2, with dropout": (hf.GPT2Config(**SIZES), False),
}


def step(
    model: Any, place: Callable[[Tensor], Tensor], lengths: Iterator[int], is_padded: bool
) -> meters.Work:
    def work() -> None:
        ids, mask = torch.randint(32, (1 + is_padded, next(lengths))), None
        if is_padded:
            mask = torch.ones_like(ids)
            mask[0, -2:] = 0
            mask = place(mask)
        ids = place(ids)
        model(ids, attention_mask=mask, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=61)
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    args = parser.parse_args()
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = hd.init_device_mesh("cpu", (8,), mesh_dim_names=("dp",))

    def joined(x: Tensor) -> Tensor:
        return hd.ShardedTensor.from_local(x, mesh, [hd.Shard(0)], run_check=False)

    print("| Step / plain | A known length | A new length |\n|---|--:|--:|")
    for name, (config, is_padded) in CASES.items():
        plain, cells = hf.AutoModelForCausalLM.from_config(config), []
        plan = hd.plans.data_parallel("dp")
        ours = hd.shard_module(copy.deepcopy(plain), mesh, plan, src_data_rank=None)
        for growth in (0, 1):
            works = {
                "plain": step(plain, lambda x: x, itertools.count(24 + growth, growth), is_padded),
                "ours": step(ours, joined, itertools.count(24 + growth, growth), is_padded),
            }
            times = meters.in_turns(works, 2 if args.tiny else args.rounds, lambda: None)
            low, middle, high = meters.spreads(times)["plain"]
            cells.append(f"{middle:.2f} ({low:.2f}-{high:.2f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
