"""Where the time of one call goes, from torch's profiler."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from fuserope.report.measurements import ATTENTION, FUSED, OUTSIDE, PRODUCTS, OpTime

_OP = re.compile(r"\w+::\w+|triton_\w+")
_KINDS = {
    ATTENTION: re.compile(r".*(attention|attn|_scaled_dot_product).*"),
    PRODUCTS: re.compile(
        r"\w+::(\w*(mm|matmul|mv|linear|convolution)(_backward|_)?|conv(_transpose)?\dd|einsum)"
    ),
    FUSED: re.compile(r"fuserope::.*"),
}


def profiled(call: Callable[[], Any], device: torch.device) -> tuple[tuple[OpTime, ...], int]:
    """The ops of one call, the costliest first, and the peak of what it allocates on the CPU."""
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, profile_memory=not on_gpu, acc_events=True) as trace:
        call()
        if on_gpu:
            torch.cuda.synchronize(device)
    assert trace.profiler and trace.profiler.kineto_results
    memory = (x for x in trace.profiler.kineto_results.events() if x.name() == "[memory]")
    changes = (x.nbytes() for x in sorted(memory, key=lambda x: x.start_ns()))
    peak = max(itertools.accumulate(changes, initial=0))
    return op_times(trace.events() or (), on_gpu), peak


def op_times(events: Iterable[Any], on_gpu: bool) -> tuple[OpTime, ...]:
    """Each event's own time counts for the op that it is a part of."""
    calls: dict[str, set[int]] = defaultdict(set)
    times: dict[str, float] = defaultdict(float)
    counted = set()
    for event in events:
        # The profiler's own events can have an op's id, and then list its kernels again.
        if event.device_type != DeviceType.CPU or (on_gpu and event.id in counted):
            continue
        time = event.self_device_time_total if on_gpu else event.self_cpu_time_total
        if time > 0 and (owner := _owner(event)):
            counted.add(event.id)
            calls[name := _name(owner)].add(id(owner))
            times[name] += time / 1e6
    ranked = sorted(times, key=lambda op: -times[op])
    return tuple(OpTime(op, kind_of(op), len(calls[op]), times[op]) for op in ranked)


def _owner(event: Any) -> Any:
    """The outermost product, attention or fused op around an event, or else the outermost op."""
    ops = []
    while event:
        ops += [event] * bool(_OP.fullmatch(event.name))
        event = event.cpu_parent
    known = [op for op in ops if kind_of(op.name) != OUTSIDE]
    return (known or ops or [None])[-1]


def _name(op: Any) -> str:
    """Attention goes by the kernel that it has picked, such as cuDNN's."""
    inner = op.cpu_children if op.name == "aten::scaled_dot_product_attention" else ()
    return str(next((x for x in inner if kind_of(x.name) == ATTENTION), op).name)


def kind_of(op: str) -> str:
    kinds = (kind for kind, pattern in _KINDS.items() if pattern.fullmatch(op))
    return next(kinds, OUTSIDE)
