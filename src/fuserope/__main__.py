"""`python -m fuserope check`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from fuserope.check import run


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fuserope")
    check = parser.add_subparsers(required=True, dest="command").add_parser(
        "check",
        help="compare each kind of region with eager on this machine; exits 1 on a wrong bit",
    )
    check.add_argument("--json", action="store_true", help="print one JSON object")
    as_json, device = parser.parse_args(arguments).json, run.chosen_device()
    show = (lambda _: None) if as_json else lambda line: print(line, flush=True)
    machine, regions = run.machine(device), []
    show(", ".join(f"{name} {value}" for name, value in machine.items()))
    for outcome in run.outcomes(device):
        regions.append(outcome)
        show(_line(outcome))
    skipped = [] if device.type == "cuda" else [run.NO_GPU]
    for what in skipped:
        show(f"skipped: {what}")
    exact = all(outcome["exact"] for outcome in regions)
    if as_json:
        print(
            json.dumps({"machine": machine, "regions": regions, "skipped": skipped, "exact": exact})
        )
    return 0 if exact else 1


def _line(outcome: dict[str, Any]) -> str:
    parts = ["exact" if outcome["exact"] else f"WRONG: {outcome['problem']}"]
    parts += [] if outcome["fused"] else ["not fused"]
    parts += [f"{outcome['times_copy']:.2f}× the time of a copy"] if outcome["times_copy"] else []
    return f"  {outcome['region']:24}{', '.join(parts)}"


if __name__ == "__main__":
    sys.exit(main())
