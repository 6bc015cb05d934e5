"""The time of a call, and that of a memory copy of as many bytes."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


def input_sets(make: Callable[[], Any], moved_bytes: int) -> list[Any]:
    """Enough independent inputs that a replay over all of them cannot be served from L2."""
    return [make() for _ in range(min(32, max(4, int(4e8 // moved_bytes))))]


def device_us(function: Callable[..., Any], sets: Sequence[Any]) -> float:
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


def wall_time_and_peak(call: Callable[[], Any], device: torch.device) -> tuple[Any, float, int]:
    """The result of one call, its seconds with the host's, and the most GPU memory that it adds."""
    if device.type != "cuda":
        start, result = time.perf_counter(), call()
        return result, time.perf_counter() - start, 0
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    start, result = time.perf_counter(), call()
    torch.cuda.synchronize(device)
    return result, time.perf_counter() - start, torch.cuda.max_memory_allocated(device) - before


def copy_floor_us(moved_bytes: int) -> float:
    """Device time of one elementwise kernel that reads and writes `moved_bytes` in all.

    Call it before timing anything else. After a pause, the first three graphs of a process run each
    kernel 0.16 us faster than later ones, so they are spent here.
    """

    def make() -> tuple[torch.Tensor]:
        return (torch.randn(moved_bytes // 4, device="cuda", dtype=torch.bfloat16),)

    sets = input_sets(make, moved_bytes)
    return [device_us(torch.neg, sets) for _ in range(5)][-1]
