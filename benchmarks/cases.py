"""One model, made parallel in each way by hand, by torch's own tools, and by hyper_dtensor.

A contender takes the model, the global batch and the mesh. It returns a function that
does the work once: a training step that gives its loss, or a generation that gives its tokens.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import by_hand
import hyper_dtensor as hd
from demo import PLAN
from llama import Llama, generate, next_token_loss
from sizes import LARGE, USUAL, Size

Work = Callable[[], Tensor]
READY_PLAN = hd.plans.tensor_parallel(
    "tp", columns=["*.{query,key,value,gate,up}", "head"], rows="*.{out,down}"
)


class Case(NamedTuple):
    name: str
    axes: dict[str, int]  # "dp" splits the batch, and "tp" the layers
    fully_sharded: bool = False
    size: Size = USUAL
    new_tokens: int = 0  # to generate, instead of training
    new_lengths: bool = False  # each prompt is longer than all earlier texts, so shapes are new
    ready_plan: bool = False  # ours has `plans.tensor_parallel`, and not only its weights' layouts
    compiled: bool = False  # layer by layer, with inductor
    rounds: int = 21  # more where the contenders are close, and fewer where a round is long
    local_batches: bool = False  # ours follows DDP's contract, as the other contenders do


CASES = [
    Case("data parallel", {"dp": -1}, rounds=61),
    Case("data parallel, large model", {"dp": -1}, size=LARGE, rounds=9),
    Case("data parallel, local batches", {"dp": -1}, rounds=61, local_batches=True),
    Case(
        "data parallel, local batches, large model",
        {"dp": -1},
        size=LARGE,
        rounds=9,
        local_batches=True,
    ),
    Case("fully sharded", {"dp": -1}, fully_sharded=True),
    Case("fully sharded, local batches", {"dp": -1}, fully_sharded=True, local_batches=True),
    Case("tensor parallel", {"tp": -1}),
    Case("tensor parallel, ready plan", {"tp": -1}, ready_plan=True),
    Case("tensor parallel, compiled", {"tp": -1}, compiled=True),
    Case("2-D", {"dp": -1, "tp": 2}, fully_sharded=True),
    Case("2-D, ready plan", {"dp": -1, "tp": 2}, fully_sharded=True, ready_plan=True),
    Case("2-D, large model", {"dp": -1, "tp": 2}, fully_sharded=True, size=LARGE, rounds=7),
    Case("2-D, local batches", {"dp": -1, "tp": 2}, fully_sharded=True, local_batches=True),
    Case("generation", {"tp": -1}, new_tokens=16, rounds=7),
    Case("generation, new lengths", {"tp": -1}, new_tokens=16, new_lengths=True, rounds=7),
]


def _work(
    case: Case,
    model: nn.Module,
    tokens: Tensor,
    loss_of: Callable[[nn.Module, Tensor], Tensor] = next_token_loss,
    context: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext,
    after_backward: Callable[[], None] = lambda: None,
) -> Work:
    if case.new_tokens:
        text, lengths = tokens.view(1, -1), itertools.count(8, case.new_tokens * case.new_lengths)
        return lambda: generate(model, text[:, : next(lengths)], case.new_tokens)
    if case.compiled:
        for layer in model.layers:
            layer.compile()
    groups: dict[object, list[Tensor]] = {}  # DTensor's foreach ops take tensors of one mesh
    for parameter in model.parameters():
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        groups.setdefault(mesh, []).append(parameter)
    lists, dtype = [{"params": group} for group in groups.values()], case.size.autocast
    optimizer = torch.optim.AdamW(lists, case.size.rate, foreach=True)

    def step() -> Tensor:
        with context():
            with torch.autocast(tokens.device.type, dtype) if dtype else contextlib.nullcontext():
                loss = loss_of(model, tokens)
            loss.backward()
        after_backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _own_rows(tokens: Tensor, mesh: DeviceMesh) -> Tensor:
    if "dp" not in mesh.mesh_dim_names:
        return tokens
    return tokens.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]


def _fsdp2(case: Case, model: Llama, mesh: DeviceMesh) -> None:
    """As ours does, it gathers weights in autocast's dtype and reduces gradients in float32."""
    policy = MixedPrecisionPolicy(case.size.autocast, case.size.autocast and torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"], mp_policy=policy)


def plain(case: Case, model: Llama, tokens: Tensor, mesh: DeviceMesh) -> Work:
    """One device does everything, and the other ranks wait."""
    case = case._replace(compiled=False)
    return _work(case, model, tokens) if mesh.get_rank() == 0 else lambda: torch.zeros(())


def hand(case: Case, model: Llama, tokens: Tensor, mesh: DeviceMesh) -> Work:
    """Nobody writes fully sharded training by hand any more, so FSDP2 does that part."""
    options = {}
    if "tp" in case.axes:
        group = mesh.get_group("tp")
        by_hand.split_weights(model, group)
        options["loss_of"] = lambda *args: by_hand.split_vocabulary_loss(*args, group)
        if case.new_tokens:
            by_hand.gather_logits(model, group)
    if case.fully_sharded:
        _fsdp2(case, model, mesh)
    elif "tp" not in case.axes:
        options["after_backward"] = lambda: by_hand.average_gradients(model, mesh.get_group("dp"))
    return _work(case, model, _own_rows(tokens, mesh), **options)


def torch_tools(case: Case, model: Llama, tokens: Tensor, mesh: DeviceMesh) -> Work:
    """DDP, FSDP2 and `parallelize_module`, set up for the least traffic and overhead.

    Only the linear layers see DTensors. Each region's input is wrapped once, so that its gradient
    is reduced once, and the loss works on split logits.
    """
    options = {}
    if "tp" in case.axes:
        whole, others = Replicate(), (None, None, None)
        styles = {
            "layers.*.attention": tp.PrepareModuleInput(
                input_layouts=(whole, *others), desired_input_layouts=(whole, *others)
            ),
            "layers.*.mlp": tp.PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
            "layers.*.attention.[qkv]*": tp.ColwiseParallel(),
            "layers.*.attention.out": tp.RowwiseParallel(),
            "layers.*.mlp.[gu]*": tp.ColwiseParallel(),
            "layers.*.mlp.down": tp.RowwiseParallel(),
            "head": tp.ColwiseParallel(output_layouts=whole)
            if case.new_tokens
            else tp.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False),
        }
        tp.parallelize_module(model, mesh["tp"], styles)
        options["context"] = tp.loss_parallel
    if case.fully_sharded:
        _fsdp2(case, model, mesh)
    elif "tp" not in case.axes:
        for name, buffer in list(model.named_buffers()):  # or DDP sends these constants each step
            delattr(model, name)
            setattr(model, name, buffer)
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return _work(case, model, _own_rows(tokens, mesh), **options)


def ours(case: Case, model: Llama, tokens: Tensor, mesh: DeviceMesh) -> Work:
    plans = [READY_PLAN if case.ready_plan else PLAN] if "tp" in case.axes else []
    if case.fully_sharded:
        plans.append(hd.plans.fully_sharded("dp", dtype=case.size.autocast))
    if case.local_batches:
        hd.shard_module(model, mesh, [*plans, hd.plans.data_parallel("dp")], local_batches=True)
        return _work(case, model, _own_rows(tokens, mesh))
    hd.shard_module(model, mesh, plans)
    rows = "dp" if "dp" in case.axes else None
    return _work(case, model, hd.distribute_tensor(tokens, mesh, (rows, None)))


def contenders(case: Case) -> dict[str, Callable[[Case, Llama, Tensor, DeviceMesh], Work]]:
    found = {"plain": plain, "hand": hand, "torch": torch_tools, "ours": ours}
    if case.compiled or (case.fully_sharded and "tp" not in case.axes):
        del found["hand"]  # its collectives aren't traced, or it would be FSDP2 again
    return found
