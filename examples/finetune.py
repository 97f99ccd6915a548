"""Fine-tune a pretrained GPT-2 on a text file, tensor parallel and fully sharded, and export it.

    torchrun --nproc_per_node 4 examples/finetune.py --out run --steps 10 [--text FILE]
    torchrun --nproc_per_node 3 examples/finetune.py --out run --steps 20 --tp 3

The second run resumes from the first one's checkpoint, on another mesh. `run/model` then loads
with `AutoModelForCausalLM.from_pretrained`.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoTokenizer

import hyper_dtensor as hd
import pretrained
from corpus import read_text

BATCH, LENGTH, SAVE_EVERY = 4, 64, 50


def training_state(model: Any) -> dict[str, Any]:
    """All that a resumed run needs. The generators choose the batches and the dropout masks."""
    torch.manual_seed(0)
    state = {"model": model.train(), "step": 0, "random": torch.default_generator}
    if (device := model.device).type != "cpu":
        state["device random"] = torch.get_device_module(device).default_generators[device.index]
    return state | {"optimizer": torch.optim.AdamW(model.parameters(), lr=5e-5)}


def train_step(state: dict[str, Any], tokens: Tensor) -> float:
    """The same code trains a plain model."""
    model, optimizer, windows = state["model"], state["optimizer"], tokens.unfold(0, LENGTH, 1)
    batch = windows[torch.randint(len(windows), (BATCH,))].to(model.device)
    loss = model(batch, labels=batch, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    state["step"] += 1
    return loss.item()


def finetune(mesh: DeviceMesh, folder: str, tokens: Tensor, out: Path, steps: int) -> list[float]:
    plan = [pretrained.TENSOR_PARALLEL, hd.plans.fully_sharded("dp")]
    model = pretrained.sharded(folder, mesh, plan)
    state, losses = training_state(model), []
    with contextlib.suppress(FileNotFoundError):
        hd.load_checkpoint(out / "checkpoint", state)
    while state["step"] < steps:
        losses.append(train_step(state, tokens))
        if mesh.get_rank() == 0:
            print(f"step {state['step']:4}  loss {losses[-1]:.5f}", flush=True)
        if state["step"] % SAVE_EVERY == 0:
            hd.save_checkpoint(out / "checkpoint", state, wait=False)
    hd.save_checkpoint(out / "checkpoint", state)
    hd.save_safetensors(out / "model", model)
    if mesh.get_rank() == 0:
        model.config.save_pretrained(out / "model")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="for the checkpoint and the model")
    parser.add_argument("--text", metavar="FILE", help="default: Python's language reference")
    parser.add_argument("--model", default=pretrained.MODEL, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="the last step; default: %(default)s")
    parser.add_argument("--tp", type=int, default=2, help="default: %(default)s")
    args = parser.parse_args()
    try:
        text = read_text(args.text)
    except ValueError as error:
        sys.exit(f"--text: {error}")
    folder = pretrained.folder_of(args.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < LENGTH:
        sys.exit(f"--text: {args.text} has {len(tokens)} tokens, and training needs {LENGTH}")
    mesh = hd.init_mesh(dp=-1, tp=args.tp)
    finetune(mesh, folder, tokens, args.out, args.steps)
    if mesh.get_rank() == 0:
        tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
