"""The ways to run a plan, from the fastest to the safest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fuserope.ir.plan import GATED_DELTA, STEPS, Plan
from fuserope.ir.primitives.formulas import REDUCTIONS, SUMS
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Unsupported, Value, in_order
from fuserope.kernels.codegen import cpp
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.exact import probes, samples
from fuserope.kernels.exact.formula_choice import FormulaChoice
from fuserope.kernels.exact.request import Attempt, KernelFailure, Request
from fuserope.kernels.exact.samples import Draw
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import Target, runs_kernels

# Where no kernel runs, reports show the one that this target would get.
_SHOWN = Target("cuda", 90)
LARGE_CONVOLUTION = 2**12
"""Channels times rows. Below this, a step's time on the CPU is mostly that of calling ATen."""


def attempts(request: Request) -> Iterator[Attempt]:
    plan, hints = request.plan, Hints(request.sizes)
    if not runs_kernels(request.device):
        yield from _on_the_cpu(request)
    else:
        # The formulas are those of ATen's CUDA kernels; on CPU the bits depend on the position.
        known = probes.confirmed(plan, hints, request.device) if plan.device != "cpu" else set()
        first, cautious = FormulaChoice(request.exact, known), FormulaChoice(True, ())
        yield _with_kernels(request, first)
        if not request.whole and first.choices(plan, hints) != cautious.choices(plan, hints):
            yield replace(_with_kernels(request, cautious), variant="cautious")


def programs_needed(request: Request) -> list[Program]:
    """What the first attempt on a GPU will build if all goes well. Raises `Unsupported`."""
    plan, hints, device = request.plan, Hints(request.sizes), request.device
    hoped = FormulaChoice(request.exact, probes.confirmed(plan, hints, device, hopeful=True))
    return [*_fitted(request, hoped)[1].programs, *probes.programs_needed(plan, hints, device)]


def backward_attempts(request: Request) -> Iterator[Attempt]:
    """A gradient is not eager's to the bit, so its products may be contracted."""
    kernels = _executable(request.plan, FormulaChoice(False, ()), contract=True)
    yield Attempt(kernels, _draw(request), "", samples.tolerance(request.plan))


def _on_the_cpu(request: Request) -> Iterator[Attempt]:
    plan, draw = request.plan, _draw(request)
    if plan.kind not in STEPS and _gets_loops(request):
        yield _loops(request)
        return
    shown = FormulaChoice(False, ()).fitted(plan, request.sizes, _SHOWN)[1].source
    if plan.kind not in STEPS or request.exact:
        yield Attempt(None, draw, shown, inlined=request.inductor and plan.kind not in STEPS)
        return
    if request.inductor and (cause := _why_inductor_keeps(plan, Hints(request.sizes))):
        if not request.insists:
            detail = f"Inductor compiles this step at least as well, because {cause}"
            raise KernelFailure(Reason.LEFT_TO_INDUCTOR, detail)
    elif _gets_loops(request):
        with suppress(Unsupported):
            yield _loops(request)
    yield Attempt(None, draw, shown, inlined=request.inductor)


def _why_inductor_keeps(step: Plan, hints: Hints) -> str | None:
    if step.kind == GATED_DELTA and (recall := _recall(step, hints)):
        second = hints.of(product(recall.args[0].shape)) < _size(recall, hints)
        adjacent = recall.attrs[second][-1 - second] == 1
        return "its state's keys are adjacent" if adjacent else None
    rows = (product(value.shape[:2]) for value in step.values if value.op == "depthwise")
    large = any(hints.of(count) >= LARGE_CONVOLUTION for count in rows)
    return "ATen's convolution runs either way" if large else None


def _gets_loops(request: Request) -> bool:
    """Only where Inductor needs a C++ compiler anyway."""
    possible = request.inductor and request.device.type == "cpu" and not any(request.needs_grad)
    return possible and cpp.is_worthwhile(request.plan, Hints(request.sizes))


def _fitted(request: Request, proposal: FormulaChoice) -> tuple[FormulaChoice, Lowered]:
    plan, hints = request.plan, Hints(request.sizes)
    choice, lowered = proposal.fitted(plan, request.sizes, Target.of(request.device))
    steps = choice.delegated(plan, hints) if plan.device != "cpu" else []
    if unfit := steps if request.whole else _after_the_state(plan, hints, steps):
        raise Unsupported("no kernel has ATen's bits for it", unfit[0])
    return choice, lowered


def _after_the_state(plan: Plan, hints: Hints, steps: list[Value]) -> list[Value]:
    """The norms of a step's output. For ATen to take one, it would have to run all of the step."""
    if plan.kind != GATED_DELTA or not (recall := _recall(plan, hints)):
        return []
    norms = (value for value in steps if value.op in REDUCTIONS)
    smaller = (value for value in norms if _size(value, hints) < _size(recall, hints))
    return [value for value in smaller if recall in in_order(value.args)]


def _recall(step: Plan, hints: Hints) -> Value | None:
    """The first sum over the state."""
    sums = (value for value in step.values if value.op in (*SUMS, "matmul"))
    return max(sums, key=lambda value: _size(value, hints), default=None)


def _size(value: Value, hints: Hints) -> int:
    """Of its largest operand."""
    return max(hints.of(product(arg.shape)) for arg in value.args)


def _with_kernels(request: Request, proposal: FormulaChoice) -> Attempt:
    plan, hints, (choice, lowered) = request.plan, Hints(request.sizes), _fitted(request, proposal)
    return Attempt(
        _executable(plan, choice),
        _draw(request),
        lowered.source,
        tolerance=0 if choice.is_exact(plan, hints) else samples.tolerance(plan),
        loses_bits=plan.device != "cpu" and bool(choice.refused(plan, hints)),
    )


def _loops(request: Request) -> Attempt:
    """They sum in their own order, and some versions of GCC contract whatever their flags say."""
    choice, lowered = _fitted(request, FormulaChoice(False, (), ordered=False))
    kernels = _executable(request.plan, choice)
    return Attempt(kernels, _draw(request), lowered.source, samples.tolerance(request.plan))


def _draw(request: Request) -> Draw:
    return partial(samples.random_inputs, request.plan, Hints(request.sizes), request.device)


def _executable(plan: Plan, choice: FormulaChoice, contract: bool = False) -> Executable:
    def regime(hints: Hints) -> tuple[Any, ...]:
        return tuple(choice.choices(plan, hints).values())

    return Executable(plan, choice.lower, regime, contract=contract)
