"""Measure plain tensors, hand-placed collectives, torch's own tools and hyper_dtensor side by side.

Each part runs in processes of its own, which this script starts. Linux only.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "examples"))

import host  # noqa: E402
import meters  # noqa: E402
import report  # noqa: E402
import steps  # noqa: E402
from cases import CASES  # noqa: E402

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ON_RANKS = [*TORCHRUN, f"--nproc-per-node={steps.RANKS}"]
PARTS: dict[str, tuple[list[str], dict[str, str]]] = {  # each one's launcher and environment
    "ops": ([], {}),
    "python": ([], {"HYPER_DTENSOR_NATIVE": "0"}),
    "time": (ON_RANKS, {}),
    "overlap": (ON_RANKS, {}),
    "footprint": (ON_RANKS, meters.EXACT_MEMORY),
}


def measure(part: str, args: argparse.Namespace) -> dict[str, Any]:
    if part == "ops":
        return host.measure(args.device, args.tiny, with_first_calls=True)
    if part == "python":
        return {"python": host.measure(args.device, args.tiny, with_first_calls=False)["warm"]}
    if part == "overlap":
        return steps.overlaps(args.device, args.tiny)
    cases = [case for case in CASES if case.name in args.cases]
    return (steps.times if part == "time" else steps.footprints)(cases, args.device, args.tiny)


def launch(part: str) -> dict[str, Any]:
    print(f"Measuring: {part}", file=sys.stderr, flush=True)
    launcher, variables = PARTS[part]
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, *launcher, __file__, *sys.argv[1:], "--worker", part, result]
        if subprocess.run(
            command, env={"OMP_NUM_THREADS": "1", **os.environ, **variables}
        ).returncode:
            sys.exit(f"The part '{part}' failed.")
        return json.loads(result.read_text())


def main() -> None:
    names = [case.name for case in CASES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--tiny", action="store_true", help="only check that everything runs")
    parser.add_argument("--write", action="store_true", help="refresh the docs' figures and chart")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.write and (args.tiny or (args.parts, args.cases) != (list(PARTS), names)):
        parser.error("--write needs a full run")
    if not meters.has_device(args.device):
        parser.error(f"--device: torch finds no {args.device} device")
    if args.worker:
        found = measure(args.worker[0], args)
        if os.environ.get("RANK", "0") == "0":
            Path(args.worker[1]).write_text(json.dumps(found))
        return
    results = {"conditions": report.conditions(args.device, args.tiny)}
    for part in args.parts:
        results |= launch(part)
    print("\n\n".join(report.sections(results).values()))
    if args.write:
        report.write(results, ROOT)


if __name__ == "__main__":
    main()
