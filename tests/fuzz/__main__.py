"""Compares random programs with eager, until they are through or the time is up.

    PYTHONPATH=tests python -m fuzz --count 1000 --jobs 2 [--device cuda] [--backend fuserope]

Program n depends on n alone, so `--seed n --count 1 --show` replays it. With TRITON_INTERPRET=1,
CPU tensors run the generated kernels. Compared are bits (any NaN equals any NaN), dtypes, strides,
aliasing, `requires_grad`, all of each input's storage, the RNG's state and gradients.
"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from fuzz.trial import KINDS, quiet_trial


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = dict(seed=0, count=100, jobs=1, seconds=1e9, device="cpu", backend="fuserope_eager")
    for flag, default in defaults.items():
        parser.add_argument(f"--{flag}", default=default, type=type(default))
    parser.add_argument("--kind", default="all", choices=["all", *KINDS])
    parser.add_argument("--show", action="store_true", help="print each program")
    options, tally, start = parser.parse_args(), Counter(), time.monotonic()
    seeds = range(options.seed, options.seed + options.count)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for seed, outcome in zip(seeds, pool.map(partial(quiet_trial, options), seeds)):
            tally.update(outcome.tags + ["faults"] * bool(outcome.fault))
            if outcome.fault or "mismatch" in outcome.tags:
                print(f"seed {seed}: {outcome.fault or 'refused as a mismatch'}", flush=True)
            if (seed - options.seed) % 100 == 99:
                print(dict(tally), flush=True)
            if time.monotonic() - start > options.seconds:
                pool.shutdown(cancel_futures=True)
                break
    print(f"{dict(tally)} in {time.monotonic() - start:.0f} s")
    sys.exit(bool(tally["faults"]))


if __name__ == "__main__":
    main()
