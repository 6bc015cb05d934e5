"""Compiles benchmarks in many processes at once, and then times them one at a time.

A job is a generator function in three parts. It compiles, and yields. It times, with the machine
to itself, and yields its records. It may then add launch counts to those records; that comes last,
because the profiler slows every later launch of its process.
"""

import functools
import multiprocessing
import os
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import torch

_started = {}


def _prepare_worker(tuning_lock):
    from torch._inductor.runtime.benchmarking import benchmarker

    import fuserope  # noqa: F401  registers the backend in a source tree

    measure = benchmarker.benchmark_gpu

    def one_at_a_time(*args, **kwargs):
        """Inductor would pick poor tiles if two processes tuned at once."""
        with tuning_lock:
            return measure(*args, **kwargs)

    benchmarker.benchmark_gpu = one_at_a_time
    warnings.simplefilter("ignore")


def _advance(number, job):
    steps, records = _started.setdefault(number, (job(), []))
    with torch.no_grad():
        records += next(steps, None) or []
    torch.cuda.empty_cache()
    return records


def describe(job):
    words = [getattr(argument, "name", argument) for argument in job.args[:3]]
    return " ".join(map(str, [job.func.__name__, *words]))


def run(jobs, workers=None):
    """Each job's records, or None if it failed.

    With as many `workers` as jobs, each has a process of its own.
    """
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    new_pool = functools.partial(ProcessPoolExecutor, 1, context, _prepare_worker)
    lock = context.RLock()
    pools = [new_pool((lock,)) for _ in range(min(workers or cores(), len(jobs)))]
    waiting, homes, records = iter(range(len(pools), len(jobs))), {}, {}

    def advance(number, done):
        try:
            records[number] = homes[number].submit(_advance, number, jobs[number]).result()
            times = [f"{r['contender']} {r['us']:.1f} us" for r in records[number] if "us" in r]
            done += f": {', '.join(times)}" if done and times else ""
        except Exception:
            del homes[number]
            done = f"failed:\n{traceback.format_exc(limit=-4)}"
        if done:
            stamp = f"[{time.monotonic() - start:4.0f} s] {number + 1}/{len(jobs)}"
            print(stamp, describe(jobs[number]), done, file=sys.stderr, flush=True)

    def compile_share(first):
        number = first
        while number is not None:
            homes[number] = pools[first]
            advance(number, "compiled")
            number = next(waiting, None)

    def finish_share(pool):
        for number in [number for number, home in list(homes.items()) if home is pool]:
            advance(number, "")
        pool.shutdown()

    with ThreadPoolExecutor(max(len(pools), 1)) as threads:
        list(threads.map(compile_share, range(len(pools))))
        for number in sorted(homes):
            advance(number, "timed")
        list(threads.map(finish_share, pools))
    return [records[number] if number in homes else None for number in range(len(jobs))]


def cores():
    return min(len(os.sched_getaffinity(0)), 16)
