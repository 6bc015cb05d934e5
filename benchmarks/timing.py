"""How time, launches and accuracy are measured."""

import statistics
import time
import types

import torch
from torch.profiler import ProfilerActivity, profile

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WITH_INDUCTOR = "fuserope, inductor"
"""The contender in which Inductor compiles all but the fused regions."""


def compile_as(contender, model, options=None, **settings):
    if contender == "eager":
        return model
    if contender == WITH_INDUCTOR:
        contender, options = "fuserope", {"fuserope.exact": False, **(options or {})}
    return torch.compile(model, backend=contender, options=options, **settings)


def compiled(function, contender, **settings):
    """Compiles a copy, so that contenders do not share Dynamo's cache or its recompile limit."""
    code, scope = function.__code__.replace(), function.__globals__
    copy = types.FunctionType(code, scope, None, function.__defaults__, function.__closure__)
    return compile_as(contender, copy, **{"dynamic": False, **settings})


def deterministic():
    """Makes eager repeat the bits of its gradients, for the rest of the process."""
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False


def wait():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def wall_us(calls, repeats, rounds=7, summary=statistics.median):
    """For each named call, the `summary` of `rounds` mean wall times, with queued GPU work.

    The calls take turns, in alternating order, so that a drifting clock treats them alike.
    """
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
    return {name: summary(values) for name, values in times.items()}


def once_us(call):
    """The wall time of one long call, and its result."""
    wait()
    start, result = time.perf_counter(), call()
    wait()
    return (time.perf_counter() - start) * 1e6, result


def peak_mb(call):
    """The most GPU memory that one call holds, beyond what was allocated before it."""
    if DEVICE != "cuda":
        return 0.0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def held_mb():
    """The GPU memory of tensors and of CUDA graphs' pools, without the gaps between tensors."""
    segments = torch.cuda.memory_snapshot() if DEVICE == "cuda" else []
    sizes = (x["total_size" if any(x["segment_pool_id"]) else "allocated_size"] for x in segments)
    return sum(sizes) / 1e6


def _gpu_events(call):
    if DEVICE != "cuda":
        return []
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event for event in profiler.events() if event.device_type.name == "CUDA"]


def kernel_times(call):
    """The name and the microseconds of each kernel and copy that one call puts on the GPU."""
    return [(event.name, event.device_time) for event in _gpu_events(call)]


def busy_us(call):
    """The time for which some kernel runs. Those that overlap count once."""
    total = reached = 0
    for start, end in sorted((e.time_range.start, e.time_range.end) for e in _gpu_events(call)):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def launches(call):
    return [name for name, _ in kernel_times(call)]


def _bits(x):
    return x.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def accuracy(got, want):
    """The share of elements whose bits are not eager's, and the relative norm of the difference."""
    pairs = list(zip(got, want, strict=True))
    differ = sum(int((_bits(a) != _bits(b)).sum()) for a, b in pairs) / sum(b.numel() for b in want)
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]
    return {"differ": differ, "error": float(max(errors))}
