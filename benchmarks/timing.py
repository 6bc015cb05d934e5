"""How time, launches and accuracy are measured."""

import statistics
import time
import types

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def compiled(function, backend, **settings):
    """Compiles a copy, so that contenders do not share Dynamo's cache or its recompile limit."""
    code, scope = function.__code__.replace(), function.__globals__
    copy = types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    return torch.compile(copy, backend=backend, **{"dynamic": False, **settings})


def input_sets(make, moved_bytes):
    """Enough independent inputs that a replay over all of them cannot be served from L2."""
    return [make() for _ in range(min(32, max(4, int(4e8 // moved_bytes))))]


def device_us(function, sets):
    """Median device time of one call, from replays of a CUDA graph that calls it on every set."""
    function(*sets[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [function(*args) for args in sets]  # kept alive, so that none is reused from L2
    times = []
    for _ in range(15):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # keeps the GPU busy while the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(outputs))
    return statistics.median(times)


def copy_floor_us(moved_bytes):
    """Device time of one elementwise kernel that reads and writes `moved_bytes` in all.

    Call it before timing anything else. After a pause, the first three graphs of a process run each
    kernel 0.16 us faster than later ones, so they are spent here.
    """

    def make():
        return (torch.randn(moved_bytes // 4, device="cuda", dtype=torch.bfloat16),)

    sets = input_sets(make, moved_bytes)
    return [device_us(torch.neg, sets) for _ in range(5)][-1]


def wall_us(calls, repeats, rounds=7):
    """For each named call, the median over `rounds` of its mean wall time, with queued GPU work.

    The calls take turns, in alternating order, so that a drifting clock treats them alike.
    """
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    times = {name: [] for name in calls}
    for turn in range(rounds):
        for name in reversed(calls) if turn % 2 else calls:
            calls[name]()
            wait()
            start = time.perf_counter()
            for _ in range(repeats):
                calls[name]()
            wait()
            times[name].append((time.perf_counter() - start) * 1e6 / repeats)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_mb(call):
    """The most GPU memory that one call holds, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def launches(call):
    """The names of the kernels and copies that one call puts on the GPU."""
    if DEVICE != "cuda":
        return []
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


def _bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def accuracy(got, want):
    """The share of elements whose bits are not eager's, and the relative norm of the difference."""
    pairs = list(zip(got, want, strict=True))
    differ = sum(int((_bits(a) != _bits(b)).sum()) for a, b in pairs) / sum(b.numel() for b in want)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    return {"differ": differ, "error": float(max(errors))}
