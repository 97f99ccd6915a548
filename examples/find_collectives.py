"""Find out why a plan communicates so much, with `draw`, `explain` and `strict`.

python examples/find_collectives.py
"""

from __future__ import annotations

import torch
from torch.distributed.device_mesh import DeviceMesh

import hyper_dtensor as hd
from llama import Config, FeedForward

POOR = {"{gate,up}.weight": ("tp", None), "down.weight": ("dp", "tp")}
GOOD = POOR | {"down.weight": (None, "tp")}


def main(mesh: DeviceMesh) -> None:
    def say(text: object) -> None:
        if mesh.get_rank() == 0:
            print(text, end="\n\n")

    config = Config()
    x = hd.distribute_tensor(torch.randn(16, 64, config.width), mesh, ("dp", None, None))
    model = hd.shard_module(FeedForward(config), mesh, POOR)
    if mesh.get_rank() == 0:
        hd.draw(model.down.weight)

    with hd.explain() as report:
        model(x)
    say(report)

    try:
        with hd.strict():
            model(x)
    except hd.ShardingError as error:
        say(error)

    model = hd.shard_module(FeedForward(config), mesh, GOOD)
    with hd.strict():
        model(x)
    say("With that layout in the plan, the forward pass needs no collective.")


if __name__ == "__main__":
    hd.simulate(main, dp=2, tp=2)
