"""Continue a text with a pretrained GPT-2, tensor parallel, by the usual `generate()`.

    torchrun --nproc_per_node 2 examples/generate.py "The capital of France" [--model run/model]

The tokens are those of one device, also when they are sampled.
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import hyper_dtensor as hd
import pretrained


def continued(model: Any, prompt: Tensor, count: int, seed: int | None) -> list[int]:
    """The same code runs a plain model."""
    torch.manual_seed(seed or 0)
    prompt = prompt.to(model.device)
    options = {"max_new_tokens": count, "do_sample": seed is not None}
    tokens = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return tokens[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--model", default=pretrained.MODEL, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--seed", type=int, help="sample; default: take the likeliest tokens")
    args = parser.parse_args()
    if not args.prompt:
        parser.error("the prompt is empty")
    folder, mesh = pretrained.folder_of(args.model), hd.init_mesh(tp=-1)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = pretrained.sharded(folder, mesh, pretrained.TENSOR_PARALLEL)
    prompt = tokenizer(args.prompt, return_tensors="pt").input_ids
    text = tokenizer.decode(continued(model, prompt, args.tokens, args.seed))
    if mesh.get_rank() == 0:
        print(text)


if __name__ == "__main__":
    main()
