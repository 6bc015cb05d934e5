"""Compares random programs with eager, until they are through or the time is up.

    PYTHONPATH=tests python -m fuzz --count 1000 --jobs 2 [--device cuda] [--seconds 300]

`--seed n --count 1 --show`, with the same `--kind`, replays program n. With TRITON_INTERPRET=1,
CPU tensors run the generated kernels. Compared are bits (any NaN equals any NaN), dtypes, strides,
aliasing, `requires_grad`, all of each input's storage, the RNG's state, gradients and whether a
call raises. A kernel that fails is a fault too, though PyTorch ops then give the right result.
"""

import argparse
import sys
import time
from collections import Counter
from functools import partial

from fuzz.trial import KINDS, MIX, Outcome, quiet_trial
from support.workers import run_all


def parse_arguments():
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seed", type=int, nargs="+", default=[0], help="the first program of each run")
    add("--count", type=int, default=100)
    add("--kind", nargs="+", default=MIX, choices=KINDS, help="they take turns")
    add("--device", default="cpu")
    add("--jobs", type=int, default=1)
    add("--seconds", type=float, default=float("inf"), help="time for the whole run")
    add("--program-seconds", type=float, default=180, help="processor time for one program")
    add("--inductor", action="store_true", help="with fuserope.exact off, and so a tolerance")
    add("--show", action="store_true", help="print each program")
    return parser.parse_args()


def main():
    options, tally, start = parse_arguments(), Counter(), time.monotonic()
    seeds = [first + n for first in options.seed for n in range(options.count)]
    trial, faulty, done = partial(quiet_trial, options), [], set()

    def sum_up():
        about = f"{tally['done']} of {len(seeds)} in {time.monotonic() - start:.0f} s"
        print(f"{about}: {dict(tally)}; {len(faulty)} faults", *sorted(faulty), flush=True)

    for seed, outcome, death in run_all(
        trial, seeds, options.jobs, options.program_seconds, options.seconds
    ):
        outcome = outcome or Outcome([], death)
        tally.update(["done", *outcome.tags])
        done.add(seed)
        if outcome.fault:
            faulty.append(seed)
            kind = options.kind[seed % len(options.kind)]
            print(f"seed {seed} ({kind}):", *outcome.fault.split(), flush=True)
        if tally["done"] % 50 == 0:  # so that a run that is killed has left a summary
            sum_up()
    begun = seeds[: max(map(seeds.index, done), default=0)]
    if unfinished := [seed for seed in begun if seed not in done]:
        print("still running at the end:", *unfinished)
    sum_up()
    sys.exit(bool(faulty) or not tally["programs"])


if __name__ == "__main__":
    main()
