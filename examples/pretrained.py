"""Load a GPT-2 from the Hugging Face hub straight into shards: no rank ever holds all of it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import DeviceMesh
from transformers import AutoConfig, AutoModelForCausalLM

import hyper_dtensor as hd

MODEL = "distilbert/distilgpt2"
TENSOR_PARALLEL = hd.plans.tensor_parallel(
    "tp",
    fused={"*.c_attn": 3},  # queries, keys and values in one weight
    columns=["*.c_fc", "lm_head"],
    rows=["*.c_proj", "*.wte"],
)


def folder_of(model: str) -> str:
    """`model` is a folder, or a name on the hub."""
    if Path(model).is_dir():
        return model
    return snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
    )


def sharded(folder: str, mesh: DeviceMesh, plan: Any) -> Any:
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    hd.load_safetensors(folder, hd.shard_module(model, mesh, plan))
    return model
