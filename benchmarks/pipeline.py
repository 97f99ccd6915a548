"""A Hugging Face Llama's training step in a pipeline, beside torch.distributed.pipelining.

    torchrun --standalone --nproc_per_node 2 benchmarks/pipeline.py [--device cuda] [--tiny]

Both get the same stages, micro-batches and schedule, and take turns, so that a busy machine slows
them alike. A ratio is the median over the rounds, with its quartiles. The gradients must agree.
"""

from __future__ import annotations

import argparse
import copy
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn
from torch.distributed import pipelining

import hyper_dtensor as hd
import meters

LAYERS_PER_RANK = 4
SCHEDULES = {  # theirs, and the stages on each rank
    "gpipe": (pipelining.ScheduleGPipe, 1),
    "1f1b": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
}


class Stage(nn.Module):
    """A part of the model, cut out by hand."""

    def __init__(self, whole: Any, stage: int, stages: int) -> None:
        super().__init__()
        inner, count = whole.model, len(whole.model.layers) // stages
        self.embed = inner.embed_tokens if stage == 0 else nn.Identity()
        self.rotary, self.layers = inner.rotary_emb, inner.layers[stage * count :][:count]
        self.head = nn.Sequential(*[inner.norm, whole.lm_head] * (stage == stages - 1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.head(x)


def next_token_loss(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(-1, 1).flatten())


def theirs(model: Any, mesh: Any, name: str, batches: list[Tensor]) -> Callable[[], Any]:
    (kind, chunks), ranks, rank = SCHEDULES[name], mesh.size(), mesh.get_rank()
    count, ids = ranks * chunks, torch.cat(batches)
    stages = [
        pipelining.PipelineStage(Stage(model, k, count), k, count, ids.device)
        for k in range(rank, count, ranks)
    ]
    options = {"loss_fn": next_token_loss, "scale_grads": False}
    schedule = kind(stages if chunks > 1 else stages[0], len(batches), **options)
    inputs, target = [ids] * (rank == 0), ids if rank == ranks - 1 else None
    return lambda: schedule.step(*inputs, target=target, return_outputs=False)


def ours(model: Any, mesh: Any, name: str, batches: list[Tensor]) -> Callable[[], Any]:
    chunks = SCHEDULES[name][1]
    counts = [LAYERS_PER_RANK // chunks] * mesh.size() * chunks
    hd.shard_module(model, mesh, hd.plans.pipeline(counts=counts, stages_per_rank=chunks))

    def loss(ids: Tensor) -> Tensor:
        return next_token_loss(model(ids, use_cache=False).logits, ids)

    return lambda: hd.forward_backward(loss, batches, schedule=name)


def timed(model: nn.Module, step: Callable[[], Any], device: str) -> meters.Work:
    def work() -> None:
        model.zero_grad()
        step()
        meters.synchronize(device)
        dist.barrier()

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, help="default: 512 on the CPU, else 2048")
    parser.add_argument("--tokens", type=int, help="per micro-batch; default: half the width")
    parser.add_argument("--rounds", type=int, default=41)
    parser.add_argument("--schedules", nargs="+", choices=SCHEDULES, default=SCHEDULES)
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    args = parser.parse_args()
    mesh = hd.init_mesh(pp=-1, device=args.device)
    width = 64 if args.tiny else args.width or (512 if args.device == "cpu" else 2048)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": 4 * width}
    layers, heads = LAYERS_PER_RANK * mesh.size(), width // 64
    torch.manual_seed(0)
    with torch.device(args.device):
        config = hf.LlamaConfig(**sizes, num_hidden_layers=layers, num_attention_heads=heads)
        whole = hf.LlamaForCausalLM(config)
        batches = list(torch.randint(4 * width, (4 * mesh.size(), 1, args.tokens or width // 2)))
    rows = [
        "| Schedule | torch.distributed.pipelining | hyper_dtensor | Ratio |",
        "|---|---|---|---|",
    ]
    for name in args.schedules:
        models = copy.deepcopy(whole), copy.deepcopy(whole)
        steps = theirs(models[0], mesh, name, batches), ours(models[1], mesh, name, batches)
        pairs = zip(("torch", "ours"), models, steps, strict=True)
        works = {who: timed(model, step, args.device) for who, model, step in pairs}
        times = meters.in_turns(works, 2 if args.tiny else args.rounds, dist.barrier)
        for plain, owned in zip(*(model.parameters() for model in models), strict=True):
            if plain.grad is not None:
                torch.testing.assert_close(owned.grad.to_local(), plain.grad, rtol=1e-3, atol=1e-4)
        low, middle, high = meters.spreads(times)["torch"]
        columns = " | ".join(f"{statistics.median(each):.2f} s" for each in times.values())
        rows.append(f"| {name} | {columns} | {middle:.2f} ({low:.2f}-{high:.2f}) |")
    if mesh.get_rank() == 0:
        print("\n".join(rows))


if __name__ == "__main__":
    main()
