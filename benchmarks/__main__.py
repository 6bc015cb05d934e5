"""Runs the benchmarks, prints a table for each suite, and writes JSON and a chart."""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import (
    decode,
    edges,
    generation,
    glue,
    hoisting,
    loops,
    models,
    overhead,
    parallel,
    peers,
    pipelines,
    recognition,
    regions,
    results,
    serving,
    start_up,
    sweep,
    training,
    whole_jobs,
)

# The jobs, and whether each needs a process of its own.
SUITES = {
    "regions": (regions.jobs, False),
    "glue": (glue.jobs, False),
    "training": (training.jobs, False),
    "sweep": (sweep.jobs, False),
    "edges": (edges.jobs, False),
    "models": (models.jobs, True),
    "other-models": (models.other_jobs, True),
    "jobs": (whole_jobs.jobs, True),
    "other-jobs": (partial(whole_jobs.jobs, whole_jobs.OTHERS), True),
    "loops": (loops.jobs, True),
    "pipelines": (pipelines.jobs, True),
    "generate": (generation.token_jobs, True),
    "decoders": (generation.decoder_jobs, True),
    "requests": (generation.request_jobs, True),
    "serving": (serving.jobs, False),
    "start-up": (start_up.jobs, True),
    "start-up-blocks": (start_up.block_jobs, True),
    "decode": (decode.jobs, True),
    "hoisting": (hoisting.jobs, True),
    "towers": (hoisting.zoo_jobs, True),
    "overhead": (overhead.jobs, True),
    "recognition": (recognition.jobs, True),
    "cpu": (regions.cpu_jobs, False),
}
CHARTED = "pipelines", "generate", "jobs", "models"
WITHOUT_GPU = {"recognition", "cpu"}


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    names = f"any of {', '.join(SUITES)}; a+b compiles two together (default: all, in turn)"
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=names)
    # Not --only: Inductor reads that from sys.argv and pastes it, unescaped, into its code.
    parser.add_argument("--match", default="", help="run the jobs whose name contains this text")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    options.suites = [group.split("+") for group in options.suites]
    if unknown := {name for group in options.suites for name in group} - set(SUITES):
        parser.error(f"unknown suite {min(unknown)!r}; the suites are {', '.join(SUITES)}")
    return options


def notice(text):
    print(text, file=sys.stderr, flush=True)


def main():
    options, gpu = parse(), torch.cuda.is_available()
    for peer, (_, package) in peers.PACKAGES.items():
        if gpu and not peers.installed(peer):
            notice(f"skipping {peer}: {package} is not installed")
    options.out.mkdir(parents=True, exist_ok=True)
    found = {"machine": results.machine(), "suites": {}, "failed": []}
    for group in options.suites:
        if not gpu and not WITHOUT_GPU.issuperset(group):
            notice(f"skipping {'+'.join(group)}: no CUDA device")
            continue
        jobs = [(name, job) for name in group for job in SUITES[name][0]()]
        jobs = [(name, job) for name, job in jobs if options.match in parallel.describe(job)]
        workers = len(jobs) if any(SUITES[name][1] for name in group) else None
        for (name, job), records in zip(jobs, parallel.run([job for _, job in jobs], workers)):
            found["suites"].setdefault(name, []).extend(records or [])
            found["failed"] += [parallel.describe(job)] if records is None else []
        (options.out / "results.json").write_text(json.dumps(found, indent=1))
        for name in group:
            print(f"\n{name}\n{results.table(found['suites'].get(name, []))}", flush=True)
    if swept := found["suites"].get("sweep"):
        print(results.sweep_summary(swept))
    if on_cpu := found["suites"].get("cpu"):
        print(results.cpu_summary(on_cpu))
    if charted := [r for name in CHARTED for r in found["suites"].get(name, [])]:
        results.chart(charted, found["machine"], options.out / "models.png")
    notice(f"wrote {options.out}" + "".join(f"\nfailed: {name}" for name in found["failed"]))
    return bool(found["failed"])


if __name__ == "__main__":
    sys.exit(main())
