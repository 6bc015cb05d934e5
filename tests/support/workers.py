"""Runs many trials in worker processes, any of which may crash, hang or spoil its GPU context."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from multiprocessing.connection import wait

import torch

TASKS_FOR_A_WORKER = 100
"""Then it is replaced, because compiled code and loaded kernels are never freed."""
WALL_CLOCK_FACTOR = 30
"""A task's limit counts processor time. One that only waits ends after this many times as long."""
TIMED_OUT = "ran out of time"


def run_all(function, tasks, jobs, task_seconds, seconds=float("inf")):
    """Yields `(task, function(task), None)` for each, or `(task, None, why)` if its worker died.

    It stops after `seconds`, or at SIGTERM or Ctrl-C, so that the caller can still sum up.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    context, end = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    waiting, workers, running = list(reversed(tasks)), {}, {}
    try:
        while (waiting or running) and time.monotonic() < end:
            while len(workers) < min(jobs, len(waiting) + len(running)):
                ours, theirs = context.Pipe()
                workers[ours] = context.Process(target=_work, args=(function, theirs, task_seconds))
                workers[ours].start()
                theirs.close()
            for pipe in wait(list(workers), timeout=1):
                try:
                    result, wants_more = pipe.recv()
                except (EOFError, ConnectionError):
                    (worker := workers.pop(pipe)).join()
                    if pipe in running:
                        yield running.pop(pipe), None, _cause_of_death(worker.exitcode)
                    elif worker.exitcode:
                        raise RuntimeError("a worker failed outside any task") from None
                    continue
                if pipe in running:
                    yield running.pop(pipe), result, None
                if wants_more and waiting:
                    running[pipe] = waiting.pop()
                    pipe.send(running[pipe])
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
        for pipe, worker in workers.items():
            pipe.close()  # which ends an idle worker
            if pipe in running:
                worker.kill()


def _cause_of_death(code):
    timed_out = code in (-signal.SIGPROF, -signal.SIGALRM)
    return TIMED_OUT if timed_out else f"the process ended with code {code}"


def _work(function, pipe, seconds):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send((None, True))
        for left in reversed(range(TASKS_FOR_A_WORKER)):
            task = pipe.recv()
            _set_limit(seconds)
            result = function(task)
            works = _gpu_works()
            _set_limit(0)
            pipe.send((result, works and left > 0))
            if not works:
                os._exit(0)  # an orderly exit would use the GPU again


def _set_limit(seconds):
    """Both timers end the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * WALL_CLOCK_FACTOR)


def _gpu_works():
    try:
        if torch.cuda.is_initialized():
            torch.rand(1, device="cuda").item()
    except RuntimeError:
        return False
    return True
