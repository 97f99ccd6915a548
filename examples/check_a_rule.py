"""Write a rule for a custom op: try it with `infer`, and catch its mistake with `check`.

python examples/check_a_rule.py
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import hyper_dtensor as hd


@torch.library.custom_op("example::unit_rows", mutates_args=())
def unit_rows(x: Tensor) -> Tensor:
    return x / x.norm(dim=1, keepdim=True)


unit_rows.register_fake(torch.empty_like)


def run(mesh: DeviceMesh) -> None:
    x = hd.distribute_tensor(torch.randn(4, 6), mesh, ("dp", "tp"))
    with hd.check():
        unit_rows(x)


def main() -> None:
    layout = hd.Layout((2, 2), ("dp", "tp"))
    # The first rule lets a row be split, though its norm needs all of it.
    for rule in ("rows columns -> rows columns", "rows _ -> rows _"):
        hd.register_rule(unit_rows, rule)
        print(f"{rule} gives {hd.infer(unit_rows, ((4, 6), layout('dp', 'tp')))}")
        try:
            hd.simulate(run, dp=2, tp=2)
        except hd.ShardingError as error:
            print(error, end="\n\n")
        else:
            print("It matches one device.")


if __name__ == "__main__":
    main()
