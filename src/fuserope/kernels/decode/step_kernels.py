"""The ways to run a decode step, from the fastest to the safest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import partial

import torch
from torch import Tensor

from fuserope.ir.decode import BATCH, KEY, VALUE, StepPlan
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import span
from fuserope.kernels.cache import LruCache
from fuserope.kernels.decode import loops
from fuserope.kernels.decode.loops import Loops
from fuserope.kernels.decode.orders import Choice, Method, exact_choices
from fuserope.kernels.decode.program import StepProgram
from fuserope.kernels.exact.request import Attempt, KernelFailure, Request
from fuserope.kernels.exact.samples import random_numbers
from fuserope.kernels.target import runs_kernels

LARGE_CONVOLUTION = 2**12
"""Channels times rows. Below this, a step's time on the CPU is mostly that of calling ATen."""

# ATen chooses its order of summation by the number of rows, rounded down to a power of two.
_BATCH_SIZES = [2**n for n in range(1, 10)]


class Lowering(Enum):
    FAST = "one kernel, which sums in its own order"
    EXACT = "kernels that reproduce ATen's bits where its order is known"
    CAUTIOUS = "kernels around ATen's own sums and functions"
    LOOPS = "C++ loops, which sum in their own order"


def step_attempts(plan: StepPlan, request: Request) -> Iterator[Attempt]:
    draws = [partial(_random_inputs, plan, plan.extents[BATCH], request.device)]
    if runs_kernels(request.device):
        for lowering in (Lowering.EXACT, Lowering.CAUTIOUS) if request.exact else (Lowering.FAST,):
            yield StepKernels(plan, lowering, request.device).attempt()
    elif request.exact or not request.inductor:
        yield Attempt(None, draws, str)
    else:
        if plan.adjacent_axes == {VALUE} and loops.is_worthwhile(plan):
            yield StepKernels(plan, Lowering.LOOPS, request.device).attempt()
        elif not request.insists and (cause := _why_inlining_loses(plan)):
            detail = f"this step is faster under Inductor, because {cause}"
            raise KernelFailure(Reason.LEFT_TO_INDUCTOR, detail)
        yield Attempt(None, draws, str, _tolerance(plan), inlined=True)


class StepKernels:
    def __init__(self, plan: StepPlan, lowering: Lowering, device: torch.device) -> None:
        self.plan, self.lowering, self.device = plan, lowering, device
        self.exact = lowering in (Lowering.EXACT, Lowering.CAUTIOUS)
        self._programs: LruCache[StepProgram | Loops] = LruCache(128)
        self._first: StepProgram | Loops | None = None

    def attempt(self) -> Attempt:
        """It is checked at the traced batch size, and in each other order in which ATen may sum."""
        plan, batches = self.plan, [self.plan.extents[BATCH]]
        if plan.batch_source and self.lowering is Lowering.EXACT:
            regimes = {self.choices(batch): batch for batch in [*reversed(_BATCH_SIZES), *batches]}
            batches += sorted(set(regimes.values()) - {*batches})
        return Attempt(
            self,
            [partial(_random_inputs, plan, batch, self.device) for batch in batches],
            lambda: "\n".join(self._first.sources if self._first else ()),
            tolerance=0 if self.exact else _tolerance(plan),
            variant="cautious" if self.lowering is Lowering.CAUTIOUS else "",
        )

    def choices(self, batch: int) -> tuple[Choice, ...]:
        if self.lowering is Lowering.EXACT:
            return exact_choices(self.plan, batch, self.device)
        method = Method.FORMULA if self.lowering is Lowering.FAST else Method.ATEN
        return (method,) * len(self.plan.calls)

    def run(self, inputs: Sequence[Tensor], offered: Sequence[Tensor] = ()) -> list[Tensor]:
        """Returns the plan's outputs, and updates the state."""
        if self.device.type == "cuda" and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self.run(inputs)
        outputs = self._program(inputs)(inputs)
        torch.autograd.graph.increment_version([inputs[source] for source in self.plan.written])
        return outputs

    def _program(self, inputs: Sequence[Tensor]) -> StepProgram | Loops:
        batch = self.plan.batch(inputs)
        key = batch, *[(x.stride(), x.data_ptr() % 16) for x in inputs]
        if not (program := self._programs.get(key)):
            if self.lowering is Lowering.LOOPS:
                program = Loops(self.plan, inputs)
            else:
                program = StepProgram(
                    self.plan, self.choices(batch), batch, self.device, self.exact
                )
            self._first = self._first or program
            self._programs.put(key, program)
        return program


def _why_inlining_loses(plan: StepPlan) -> str | None:
    """Where Inductor makes better code for the CPU from the model's nodes than from the plan."""
    if plan.adjacent_axes == {KEY}:  # one pass over the state, which the plan would transpose
        return "its state's keys are adjacent"
    convolves = any(call.op == "convolution" for call in plan.calls)
    if convolves and math.prod(plan.extents) >= LARGE_CONVOLUTION:
        return "ATen's convolution runs either way, and fusing would copy its weights"
    return None


def _random_inputs(plan: StepPlan, batch: int, device: torch.device, seed: int) -> list[Tensor]:
    generator, inputs = torch.Generator(device).manual_seed(seed), []
    for layout in plan.inputs:
        shape = plan.shape(layout, batch)
        numbers = random_numbers(span(shape, layout.strides), torch.float32, generator, seed)
        numbers = numbers > 0 if layout.dtype == torch.bool else numbers.mul_(0.5).to(layout.dtype)
        inputs.append(numbers.as_strided(shape, layout.strides))
    return inputs


def _tolerance(plan: StepPlan) -> float:
    """Eager may run a matrix product or a convolution in TF32, which has float16's precision."""
    dtypes = {value.dtype for value in plan.values if value.dtype and value.dtype != torch.bool}
    if any(call.op in ("bmm", "convolution") for call in plan.calls):
        dtypes.add(torch.float16)
    return max(1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
