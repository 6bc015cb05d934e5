"""The ways to run a plan, from the fastest to the safest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported
from fuserope.kernels.codegen import cpp
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.exact import probes, samples
from fuserope.kernels.exact.formula_choice import FormulaChoice
from fuserope.kernels.exact.request import Attempt, Request
from fuserope.kernels.exact.samples import Draw
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import Target, runs_kernels

# Where no kernel runs, reports show the one that this target would get.
_SHOWN = Target("cuda", 90)


def attempts(plan: Plan, request: Request) -> Iterator[Attempt]:
    hints = Hints(request.sizes)
    if runs_kernels(request.device):
        # The formulas are those of ATen's CUDA kernels; on CPU the bits depend on the position.
        known = probes.confirmed(plan, hints, request.device) if plan.device != "cpu" else set()
        first, cautious = FormulaChoice(request.exact, known), FormulaChoice(True, ())
        yield _with_kernels(plan, request, first)
        if not request.whole and first.choices(plan, hints) != cautious.choices(plan, hints):
            yield replace(_with_kernels(plan, request, cautious), variant="cautious")
    elif _gets_loops(plan, request):
        # Never called exact: some versions of GCC contract a rotation whatever their flags say.
        loops = _with_kernels(plan, request, FormulaChoice(False, (), ordered=False))
        yield replace(loops, tolerance=samples.tolerance(plan))
    else:
        shown = FormulaChoice(False, ()).fitted(plan, request.sizes, _SHOWN)[1].source
        yield Attempt(None, _draws(plan, request), lambda: shown, inlined=request.inductor)


def programs_needed(plan: Plan, request: Request) -> list[Program]:
    """What the first attempt on a GPU will build if all goes well. Raises `Unsupported`."""
    hints, device = Hints(request.sizes), request.device
    hoped = FormulaChoice(request.exact, probes.confirmed(plan, hints, device, hopeful=True))
    return [
        *_fitted(plan, request, hoped)[1].programs,
        *probes.programs_needed(plan, hints, device),
    ]


def backward_attempts(plan: Plan, request: Request) -> Iterator[Attempt]:
    """A gradient is not eager's to the bit, so its products may be contracted."""
    kernels = _executable(plan, FormulaChoice(False, ()), contract=True)
    yield Attempt(kernels, _draws(plan, request), str, samples.tolerance(plan))


def _gets_loops(plan: Plan, request: Request) -> bool:
    """Only where Inductor needs a C++ compiler anyway."""
    possible = request.inductor and request.device.type == "cpu" and not any(request.needs_grad)
    return possible and cpp.is_worthwhile(plan, Hints(request.sizes))


def _fitted(plan: Plan, request: Request, proposal: FormulaChoice) -> tuple[FormulaChoice, Lowered]:
    hints = Hints(request.sizes)
    choice, lowered = proposal.fitted(plan, request.sizes, Target.of(request.device))
    if request.whole and plan.device != "cpu" and (steps := choice.delegated(plan, hints)):
        raise Unsupported("no kernel has ATen's bits for it", steps[0])
    return choice, lowered


def _with_kernels(plan: Plan, request: Request, proposal: FormulaChoice) -> Attempt:
    hints, (choice, lowered) = Hints(request.sizes), _fitted(plan, request, proposal)
    return Attempt(
        _executable(plan, choice),
        _draws(plan, request),
        lambda: lowered.source,
        tolerance=0 if choice.is_exact(plan, hints) else samples.tolerance(plan),
        loses_bits=plan.device != "cpu" and bool(choice.refused(plan, hints)),
    )


def _draws(plan: Plan, request: Request) -> list[Draw]:
    return [partial(samples.random_inputs, plan, Hints(request.sizes), request.device)]


def _executable(plan: Plan, choice: FormulaChoice, contract: bool = False) -> Executable:
    def regime(hints: Hints) -> tuple[Any, ...]:
        return tuple(choice.choices(plan, hints).values())

    return Executable(plan, choice.lower, regime, contract=contract)
