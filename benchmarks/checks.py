"""What the checks that the ranks agree add to a data parallel step.

    torchrun --standalone --nproc_per_node 4 benchmarks/checks.py [--rounds 400] [--tiny]

One model takes turns with no check, with that of its inputs, and with that of backward too. The
differences are far below one step's noise, so each median comes with its 95% confidence interval.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import hyper_dtensor as hd
import meters
import sizes
import steps
from cases import CASES
from hyper_dtensor.parallel.input_check import InputCheck
from hyper_dtensor.runtime.collectives import rank_check


def without(owner: Any, name: str, step: meters.Work) -> meters.Work:
    def work() -> None:
        function = getattr(owner, name)
        setattr(owner, name, lambda *_: None)
        step()
        setattr(owner, name, function)

    return work


def summary(times: list[float], baseline: list[float]) -> str:
    added = sorted(a / b - 1 for a, b in zip(times, baseline, strict=True))
    outside = max(0, int(len(added) / 2 - 0.98 * math.sqrt(len(added))))
    return f"{statistics.median(added):.1%} ({added[outside]:.1%} to {added[-1 - outside]:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=400)
    parser.add_argument("--tiny", action="store_true", help="only see that it runs")
    args = parser.parse_args()
    case = steps.resized(CASES[0], sizes.TINY) if args.tiny else CASES[0]
    mesh = hd.init_mesh(device=args.device, **case.axes)
    step = steps.build(case, "ours", mesh)
    inputs_only = without(rank_check, "backward", step)
    works = {
        "none": without(InputCheck, "begin", inputs_only),
        "inputs": inputs_only,
        "inputs and backward": step,
    }
    turns = meters.in_turns(works, 2 if args.tiny else args.rounds, dist.barrier)
    times = {name: steps.slowest(seconds) for name, seconds in turns.items()}
    baseline = times.pop("none")
    if mesh.get_rank() == 0:
        print(
            f"| Check | Adds to a step of {statistics.median(baseline) * 1e3:.0f} ms |\n|---|--:|"
        )
        print(
            *(f"| {name} | {summary(each, baseline)} |" for name, each in times.items()), sep="\n"
        )


if __name__ == "__main__":
    main()
