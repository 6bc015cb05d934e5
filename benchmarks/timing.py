"""How time and launches are measured."""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile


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
    """Device time of one elementwise kernel that reads and writes `moved_bytes` in all."""

    def make():
        return (torch.randn(moved_bytes // 4, device="cuda", dtype=torch.bfloat16),)

    return device_us(torch.neg, input_sets(make, moved_bytes))


def launches(function, args):
    """The names of the kernels and copies that one call puts on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        function(*args)
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


def wall_ms(function, calls=20, rounds=5):
    """Median over `rounds` of the mean wall time of `function()`, including queued GPU work."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times = []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        wait()
        times.append((time.perf_counter() - start) * 1e3 / calls)
    return statistics.median(times)
