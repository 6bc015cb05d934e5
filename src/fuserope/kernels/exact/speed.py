"""Times a kernel against the library's that it would replace, and remembers the verdict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from fuserope.compat.dispatch import autocast_off, real_execution
from fuserope.compat.launcher import keep_busy
from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.kernels.exact.verify import keep_verdict, known_verdict

Calls = Sequence[Callable[[], object]]
MARGIN = 1.05
"""A smaller ratio of times may be noise."""
_ROUNDS = 5
_HEAD_STARTS = 2**22, 2**24, 2**26
"""In cycles of the GPU."""


def why_slower(conditions: Conditions, prepare: Callable[[], Calls]) -> str:
    """The times, if the first call that `prepare` returns is slower than the second.

    Where they cannot be measured, as during a capture, the result is empty and is not kept.
    """
    verdict = known_verdict(conditions)
    if verdict is None and not is_capturing():
        with real_execution(), autocast_off(), suppress(RuntimeError):  # as for memory
            if times := device_times(prepare(), conditions.device):
                ours, theirs = times
                text = f"{theirs:.1f} us against {ours:.1f}" if ours > MARGIN * theirs else ""
                verdict = keep_verdict(conditions, text)
    return verdict or ""


def device_times(calls: Calls, device: torch.device) -> list[float]:
    """The least microseconds of each call, with its operands out of L2 as in a deep model.

    The GPU is kept busy until all calls are queued, so that host time does not count. The result
    is empty if that fails, as with `CUDA_LAUNCH_BLOCKING`.
    """
    if device.type != "cuda":
        return []
    size = torch.cuda.get_device_properties(device).L2_cache_size
    evict = torch.zeros(size // 4 + 1, dtype=torch.float32, device=device).amax

    def timed(call: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        evict()
        start.record()
        call()
        end.record()
        return start, end

    with torch.cuda.device(device):
        for call in calls:  # a first call loads its kernels
            timed(call)
        for cycles in _HEAD_STARTS:
            keep_busy(cycles)
            rounds = [list(map(timed, calls)) for _ in range(_ROUNDS)]
            if not rounds[0][0][0].query():
                rounds[-1][-1][1].synchronize()
                return [1e3 * min(a.elapsed_time(b) for a, b in spans) for spans in zip(*rounds)]
    return []
