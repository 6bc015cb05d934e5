"""The ways to run a plan, from the fastest to the safest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fuserope.ir.plan import STEPS, Plan
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.codegen import cpp
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.exact import probes, samples
from fuserope.kernels.exact.formula_choice import FormulaChoice
from fuserope.kernels.exact.request import Attempt, KernelFailure, Request
from fuserope.kernels.exact.samples import Draw
from fuserope.kernels.exact.step_limits import after_the_state, has_many_tokens, why_inductor_keeps
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import Target, runs_kernels

# Where no kernel runs, reports show the one that this target would get.
_SHOWN = Target("cuda", 90)


def attempts(request: Request) -> Iterator[Attempt]:
    plan, hints = request.plan, Hints(request.sizes)
    if not runs_kernels(request.device):
        yield from _step_on_the_cpu(request) if plan.kind in STEPS else [_on_the_cpu(request)]
    else:
        # The formulas are those of ATen's CUDA kernels; on CPU the bits depend on the position.
        known = probes.confirmed(plan, hints, request.device) if plan.device != "cpu" else set()
        first, cautious = _proposal(request, known), FormulaChoice(True, ())
        yield _with_kernels(request, first)
        if not request.whole and first.choices(plan, hints) != cautious.choices(plan, hints):
            yield replace(_with_kernels(request, cautious), variant="cautious")


def programs_needed(request: Request) -> list[Program]:
    """What the first attempt on a GPU will build if all goes well. Raises `Unsupported`."""
    plan, hints, device = request.plan, Hints(request.sizes), request.device
    hoped = _proposal(request, probes.confirmed(plan, hints, device, hopeful=True))
    return [*_fitted(request, hoped)[1].programs, *probes.programs_needed(plan, hints, device)]


def _proposal(request: Request, known: set[tuple[Value, Any]]) -> FormulaChoice:
    return FormulaChoice(request.exact, known, request.exact or not has_many_tokens(request.plan))


def backward_attempts(request: Request) -> Iterator[Attempt]:
    """A gradient is not eager's to the bit, so its products may be contracted."""
    kernels = _executable(request.plan, FormulaChoice(False, ()), contract=True)
    yield Attempt(kernels, _draw(request), "", samples.tolerance(request.plan))


def _on_the_cpu(request: Request) -> Attempt:
    return _loops(request) if _gets_loops(request) else _by_pytorch(request, request.inductor)


def _step_on_the_cpu(request: Request) -> Iterator[Attempt]:
    inlined = request.inductor and not request.exact
    plain = _by_pytorch(request, inlined)
    if inlined and (cause := why_inductor_keeps(request.plan, Hints(request.sizes))):
        if not request.insists:
            detail = f"Inductor compiles this step at least as well, because {cause}"
            raise KernelFailure(Reason.LEFT_TO_INDUCTOR, detail)
    elif inlined and _gets_loops(request):
        with suppress(Unsupported):
            yield _loops(request)
    yield plain


def _by_pytorch(request: Request, inlined: bool) -> Attempt:
    shown = FormulaChoice(False, ()).fitted(request.plan, request.sizes, _SHOWN)[1].source
    return Attempt(None, _draw(request), shown, inlined=inlined)


def _gets_loops(request: Request) -> bool:
    """Only where Inductor needs a C++ compiler anyway."""
    possible = request.inductor and request.device.type == "cpu" and not any(request.needs_grad)
    return possible and cpp.is_worthwhile(request.plan, Hints(request.sizes))


def _fitted(request: Request, proposal: FormulaChoice) -> tuple[FormulaChoice, Lowered]:
    plan, hints = request.plan, Hints(request.sizes)
    choice, lowered = proposal.fitted(plan, request.sizes, Target.of(request.device))
    steps = choice.delegated(plan, hints) if plan.device != "cpu" else []
    if unfit := steps if request.whole else after_the_state(plan, hints, steps):
        raise Unsupported("no kernel has ATen's bits for it", unfit[0])
    return choice, lowered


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
