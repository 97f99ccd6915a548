"""What would one of 4,096 ranks hold and send in a training step of a 70B Llama?

    python examples/dry_run.py

It needs no GPU and no launcher. The model is Hugging Face's, with its own tensor-parallel plan.
"""

import argparse
from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import hyper_dtensor as hd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--layers", type=int, default=80)
parser.add_argument("--length", type=int, default=8192, help="tokens in each sequence")
parser.add_argument("--replicas", type=int, default=8)
parser.add_argument("--fsdp", type=int, default=64)
parser.add_argument("--tp", type=int, default=8)
args = parser.parse_args()


def prepare(mesh: torch.distributed.DeviceMesh) -> Callable[[], None]:
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=args.layers,
        num_attention_heads=64,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
        tokens = torch.zeros(args.replicas * args.fsdp, args.length, dtype=torch.long)
    plan = [
        hd.plans.tensor_parallel("tp"),
        hd.plans.sequence_parallel("tp"),
        hd.plans.hybrid_sharded(replicate="replicas", shard="fsdp", dtype=torch.bfloat16),
    ]
    hd.shard_module(model, mesh, plan)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    print(f"{model.num_parameters() / 1e9:.1f}B parameters on {mesh.size():,} ranks")

    def step() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


print(hd.dry_run(prepare, replicas=args.replicas, fsdp=args.fsdp, tp=args.tp))
