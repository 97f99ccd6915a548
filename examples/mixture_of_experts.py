"""A mixture-of-experts layer whose tokens travel to their experts' ranks.

    torchrun --nproc_per_node 4 examples/mixture_of_experts.py

Nothing is padded or dropped: each rank brings another number of tokens, each expert gets as many
as choose it, and the experts need not divide evenly among the ranks.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hyper_dtensor as hd


class Experts(nn.Module):
    def __init__(self, count: int, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(count, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, hidden, width) / hidden**0.5)

    def forward(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(tokens)
        for expert, (up, down) in enumerate(zip(self.up, self.down, strict=True)):
            rows, slots = torch.where(choices == expert)
            answer = F.gelu(tokens[rows] @ up) @ down
            result.index_add_(0, rows, answer * weights[rows, slots, None])
        return result


class Mixture(nn.Module):
    def __init__(self, count: int = 6, width: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = Experts(count, width, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        weights, choices = self.router(tokens).softmax(-1).topk(2)
        return self.experts(tokens, choices, weights)


def main(mesh: torch.distributed.DeviceMesh) -> None:
    rank = mesh.get_rank()
    torch.manual_seed(0)
    layer = Mixture()
    reference = copy.deepcopy(layer).to(mesh.device_type)
    hd.shard_module(layer, mesh, hd.plans.expert_parallel("ep", experts="experts", routed=True))

    own = torch.randn(10 + 3 * rank, 32, generator=torch.Generator().manual_seed(rank))
    tokens = hd.global_batch(own, mesh, "ep")
    with hd.explain() as report:
        layer(tokens).square().mean().backward()

    reference(tokens.full_tensor()).square().mean().backward()
    for got, want in zip(layer.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), want.grad)
    if rank == 0:
        print(f"tokens: {tokens.placements}\n{report}\nThe gradients are one device's.")


if __name__ == "__main__":
    main(hd.init_mesh(ep=-1))
