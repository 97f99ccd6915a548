"""The command line: `python -m hyper_dtensor doctor`."""

from __future__ import annotations

import argparse
import sys

from hyper_dtensor.debug.doctor import doctor


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hyper_dtensor")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "test this installation, alone or under `torchrun -m`"
    command = commands.add_parser("doctor", help=about, description=about)
    command.add_argument("--device", help="cpu, cuda or npu; by default, what init_mesh picks")
    command.add_argument("--timeout", type=float, default=120, help="in seconds (%(default)s)")
    arguments = parser.parse_args()
    return 0 if doctor(arguments.device, arguments.timeout) else 1


if __name__ == "__main__":
    sys.exit(main())
