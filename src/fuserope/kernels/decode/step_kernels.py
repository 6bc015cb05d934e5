"""A plan as a `torch.ops.fuserope` op."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir.decode import StepPlan
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.fallback import Fallback
from fuserope.kernels.custom_ops.library import DEFINING, LIBRARY, define
from fuserope.kernels.decode.loops import Loops
from fuserope.kernels.decode.orders import Choice, Method, exact_choices
from fuserope.kernels.decode.program import StepProgram
from fuserope.kernels.decode.reference import run_reference


class Lowering(Enum):
    FAST = "one kernel, which sums in its own order"
    EXACT = "kernels that reproduce ATen's bits where its order is known"
    CAUTIOUS = "kernels around ATen's own sums and functions"
    REFERENCE = "PyTorch ops in eager's layouts"
    LOOPS = "C++ loops, which sum in their own order"
    INLINE = "PyTorch ops for Inductor to compile"


class StepKernels:
    """Call it with the plan's inputs. It returns the plan's outputs, and updates the state."""

    def __init__(self, plan: StepPlan, lowering: Lowering, device: torch.device) -> None:
        self.plan, self.lowering, self.device = plan, lowering, device
        digest = hashlib.sha256(repr((plan, lowering.name, device)).encode()).hexdigest()
        self.name = f"{plan.kind}_step_{digest[:12]}"
        self.exact = lowering not in (Lowering.FAST, Lowering.LOOPS, Lowering.INLINE)
        self._programs: LruCache[StepProgram | Loops] = LruCache(128)
        self._fallback = Fallback()
        self._first: StepProgram | Loops | None = None

    @property
    def source(self) -> str:
        """The kernels that ran first. Empty if the step runs as PyTorch ops."""
        return "\n".join(self._first.sources) if self._first else ""

    def choices(self, batch: int) -> tuple[Choice, ...]:
        if self.lowering is Lowering.EXACT:
            return exact_choices(self.plan, batch, self.device)
        method = Method.FORMULA if self.lowering is Lowering.FAST else Method.ATEN
        return (method,) * len(self.plan.calls)

    def program(self, inputs: Sequence[Tensor]) -> StepProgram | Loops:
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

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self.lowering in (Lowering.REFERENCE, Lowering.INLINE):
            return self._reference(*inputs)
        if self.device.type == "cuda" and torch.cuda.current_device() != self.device.index:
            with torch.cuda.device(self.device):
                return self(*inputs)
        return self.program(inputs)(inputs)

    def op(self) -> Any:
        """The op that runs this step."""
        with DEFINING:
            if not hasattr(torch.ops.fuserope, self.name):
                self._define()
        return getattr(torch.ops.fuserope, self.name).default

    def _define(self) -> None:
        marks = {source: f"(a{source}!)" for source in self.plan.mutated}
        parameters = ", ".join(f"Tensor{marks.get(n, '')} x{n}" for n in range(self.plan.inputs))
        schema = f"({parameters}) -> ({', '.join(['Tensor'] * len(self.plan.outputs))})"
        if self.lowering is Lowering.INLINE:
            LIBRARY.define(self.name + schema)
            LIBRARY.impl(self.name, lambda *x: _packed(self(*x)), "CompositeImplicitAutograd")
        else:
            define(self.name, schema, self._run, self._fake)

    def _run(self, *inputs: Tensor) -> Any:
        outputs = self._fallback.run(self, self._reference, *inputs)
        torch.autograd.graph.increment_version([inputs[source] for source in self.plan.mutated])
        return _packed(outputs)

    def _reference(self, *inputs: Tensor) -> list[Tensor]:
        with autocast_off():
            return run_reference(self.plan, inputs, self.lowering is not Lowering.INLINE)

    def _fake(self, *inputs: Tensor) -> Any:
        batch, layouts = self.plan.batch(inputs), [output.layout for output in self.plan.outputs]
        new = inputs[0].new_empty_strided
        return _packed([new(self.plan.shape(x, batch), x.strides, dtype=x.dtype) for x in layouts])


def _packed(outputs: list[Tensor]) -> Any:
    """As an op returns them: None, one tensor or a tuple."""
    return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)
