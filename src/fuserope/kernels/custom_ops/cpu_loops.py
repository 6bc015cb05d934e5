"""Decides when a region on the CPU gets C++ loops. Otherwise its plan runs as PyTorch ops."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable, Sequence

import torch

from fuserope.compat.cpp import compiler
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Unsupported, Value, viewed
from fuserope.kernels.codegen.cpp_code import STORED
from fuserope.kernels.exact.formula_choice import lower_exactly
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import runs_kernels

LARGE_ELEMENTS = 2**20
"""With so many in its results, a region's loops are built before its first call."""
HOT_CALLS = 1000
"""Any other region waits for so many calls, since a build takes some tenths of a second."""


def state(calls: int) -> Hashable:
    """A key of what can change between calls and needs other code, such as the thread count."""
    return torch.get_num_threads(), _flushes_denormals(), calls >= HOT_CALLS


def wants_loops(plan: Plan, hints: Hints, device: torch.device, calls: int) -> bool:
    if runs_kernels(device) or device.type != "cpu" or _flushes_denormals():
        return False
    due = calls >= HOT_CALLS or _elements(plan.results, hints) >= LARGE_ELEMENTS
    return due and compiler() is not None


def lower_to_loops(plan: Plan, sizes: Sequence[int], device: torch.device) -> Lowered:
    """Lower `plan` to C++. Raises `Unsupported`, also if that would save no pass over memory."""
    if any(value.dtype not in STORED for value in plan.results):
        raise Unsupported("C++ loops cannot store its results")
    lowered, hints = lower_exactly(plan, sizes, device), Hints(sizes)
    left = set(lowered.by_aten.values if lowered.by_aten else ())
    saved = [x for x in plan.values if x.args and x is viewed(x) and x not in left]
    saved += (write.value for write in plan.writes)
    if 2 * _elements(saved, hints) < 3 * _elements(plan.results, hints):
        raise Unsupported("C++ loops would save no pass over memory")
    return lowered


def _flushes_denormals() -> bool:
    """Whether `torch.set_flush_denormal` is on. It holds only for this thread."""
    return sys.float_info.min / 2 == 0


def _elements(values: Iterable[Value], hints: Hints) -> int:
    return sum(hints.of(product(value.shape)) for value in values)
