"""Decides who computes each library op of a plan: the kernel, or ATen inside the fused call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence, Set
from typing import Any

import torch

from fuserope.ir.plan import Plan
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value, toposort, viewed
from fuserope.kernels.exact.cpu_formulas import reads_other_dtypes
from fuserope.kernels.exact.probes import Probe, candidates
from fuserope.kernels.lower import BY_ATEN, Lowered, lower
from fuserope.kernels.target import Target, interpreting


def lower_exactly(
    plan: Plan,
    sizes: Sequence[int],
    device: torch.device,
    misaligned: Set[int] = frozenset(),
    accepts: Callable[[Probe], bool] = Probe.passes,
) -> Lowered:
    """Lower with the first formula of each library op whose probe is accepted, or else with ATen.

    `misaligned` holds the inputs that do not start at a multiple of 16 bytes.
    """
    hints = Hints(sizes)

    def choose(value: Value) -> Any:
        # Triton's interpreter has the formulas of ATen's CUDA kernels, and runs on the CPU.
        if (interpreting() and device.type == "cpu") or _sums_misaligned_rows(value, misaligned):
            return BY_ATEN
        if value.op in formulas.PRODUCTS:  # its one candidate has been tried at the real shape
            return [*candidates(value, hints, device), BY_ATEN][0]
        probes = (Probe(value, x, hints, device) for x in candidates(value, hints, device))
        return next((probe.choice for probe in probes if accepts(probe)), BY_ATEN)

    return _lower(plan, sizes, choose, Target.of(device))


def lower_unchecked(plan: Plan, sizes: Sequence[int], target: Target) -> Lowered:
    """Lower with the likeliest formulas. For showing and compiling a kernel without its GPU."""
    return _lower(plan, sizes, lambda x: [*candidates(x, Hints(sizes)), BY_ATEN][0], target)


def regime(plan: Plan, hints: Hints, device: torch.device) -> Hashable:
    """A key that is equal for two sets of sizes at which ATen picks the same kernels."""
    ops = *formulas.REDUCTIONS, "depthwise", "complex_mul", *formulas.PRODUCTS
    sized = (x for x in plan.values if x.op in ops)
    found = tuple(tuple(candidates(value, hints, device)) for value in sized)
    by_cudnn = any(x.op == "batch_norm" and x.args[3].dtype == torch.float32 for x in plan.values)
    return found, by_cudnn and hints.values


def _sums_misaligned_rows(value: Value, misaligned: Set[int]) -> bool:
    """Whether it reduces a misaligned input, which ATen or cuBLAS adds in another order.

    A product's kernel copies whole vectors, also of an input that eager would have copied first.
    """
    read = toposort(value.args) if value.op in formulas.PRODUCTS else map(viewed, value.args)
    slots = {x.attrs.slot for x in read if x.op == "input"}
    sums = value.op in (*formulas.REDUCTIONS, *formulas.PRODUCTS)
    return sums and not slots.isdisjoint(misaligned)


def _lower(
    plan: Plan, sizes: Sequence[int], choose: Callable[[Value], Any], target: Target
) -> Lowered:
    """Lower with the choices of `choose`, but leave sums to ATen if the pieces cut across them."""
    choices = {value: choose(value) for value in plan.values if formulas.is_library(value)}
    if target.backend == "cpp":
        choices |= dict.fromkeys(filter(reads_other_dtypes, plan.values), BY_ATEN)
    try:
        return lower(plan, sizes, choices, target)
    except Unsupported:
        sums = [value for value in choices if value.op in formulas.REDUCTIONS]
        return lower(plan, sizes, choices | dict.fromkeys(sums, BY_ATEN), target)
