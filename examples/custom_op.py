"""Teach hyper_dtensor a custom op with one row.

torchrun --nproc_per_node 4 examples/custom_op.py
"""

import torch
from torch import Tensor

import hyper_dtensor as hd


@torch.library.custom_op("example::distances", mutates_args=())
def distances(points: Tensor, centres: Tensor) -> Tensor:
    """Squared distances. The body stands for a kernel that knows nothing of shards."""
    return (points[:, None] - centres).square().sum(-1)


@distances.register_fake
def _(points: Tensor, centres: Tensor) -> Tensor:
    return points.new_empty(len(points), len(centres))


# Points, centres and features can each be split. Splitting the features leaves a sum to be done.
hd.register_rule(distances, "p f, c f -> p c", sum="f")


def main(mesh: torch.distributed.DeviceMesh) -> None:
    torch.manual_seed(0)
    points, centres = torch.randn(9, 6), torch.randn(5, 6)
    x = hd.distribute_tensor(points, mesh, ("dp", "tp"))
    y = hd.distribute_tensor(centres, mesh, (None, "tp"))
    with hd.strict():  # without the row, the op would gather its inputs
        result = distances(x, y)
    torch.testing.assert_close(result.full_tensor().cpu(), distances(points, centres))
    if mesh.get_rank() == 0:
        print(f"The result has {result.placements} and one device's values.")


if __name__ == "__main__":
    main(hd.init_mesh(dp=-1, tp=2))
