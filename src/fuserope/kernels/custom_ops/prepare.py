"""Turns a plan into a checked `torch.ops.fuserope.rope_*` op, with its backward."""

from __future__ import annotations

import functools
import hashlib
import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import real_execution
from fuserope.compat.tracing import storage_key
from fuserope.ir.plan import Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported
from fuserope.kernels import reference
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen import cpp
from fuserope.kernels.custom_ops.backward import Backward
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.exact import probes, samples
from fuserope.kernels.exact.formula_choice import FormulaChoice
from fuserope.kernels.launch.binaries import Target, runs_kernels
from fuserope.kernels.launch.executable import Executable

log = logging.getLogger("fuserope.kernels")

# Where no kernel runs, reports show the one that this target would get.
_SHOWN = Target("cuda", 90)


@dataclass(frozen=True)
class Request:
    plan: Plan
    device: torch.device
    sizes: tuple[int, ...]
    numbers: tuple[float, ...]
    """With `sizes`, the values at which the graph was traced."""
    needs_grad: tuple[bool, ...]
    backward_groups: tuple[tuple[int, ...], ...]
    """The outputs that need a gradient. Each group gets an autograd node of its own."""
    exact: bool
    inductor: bool
    nodes: Hashable
    """Equal for equal original nodes. Two regions with one plan can still differ in eager."""

    @property
    def has_kernels(self) -> bool:
        """Triton's, or else C++ ones where Inductor needs a C++ compiler anyway."""
        if runs_kernels(self.device):
            return True
        possible = self.inductor and self.device.type == "cpu" and not any(self.needs_grad)
        return possible and cpp.is_worthwhile(self.plan, Hints(self.sizes))

    @property
    def inlined(self) -> bool:
        """Without kernels, Inductor does better to compile the plan than to call it."""
        return self.inductor and not self.has_kernels

    def name(self, cautious: bool) -> str:
        """With `cautious`, the op has only passed its check by leaving every library op to ATen."""
        gradients = self.needs_grad, self.backward_groups
        traits = digest(self.plan), gradients, self.exact, self.inductor, self.inlined, cautious
        return f"rope_{hashlib.sha256(repr(traits).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Prepared:
    op: Any
    exact: bool
    source: str
    saved: frozenset[int]
    """The inputs that the op saves for its backward pass."""
    extra_saved: frozenset[int]
    """Those of them that eager's nodes do not save."""


class KernelFailure(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


Eager = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Runs the original nodes on the plan's tensors, and returns the plan's outputs."""

_prepared: LruCache[Prepared] = LruCache(512)
failures: LruCache[tuple[Reason, str]] = LruCache(128)


def prepare(request: Request, eager: Eager) -> Prepared:
    """Build and check the op, once for equal requests. Raises `Unsupported` or `KernelFailure`."""
    name, traced = request.name(False), repr((request.sizes, request.numbers))
    key = name, request.nodes, traced, request.device, runs_kernels(request.device)
    with DEFINING:
        if failure := failures.get(key):
            raise KernelFailure(*failure)
        try:
            with real_execution():
                return _prepared.get_or_make(key, lambda: _prepare(request, eager))
        except Unsupported:
            raise
        except KernelFailure as mismatch:
            failure = mismatch.reason, str(mismatch)
        except Exception as error:
            log.debug("%s failed", name, exc_info=True)
            failure = Reason.KERNEL_FAILED, f"{type(error).__name__}: {error}"
        failures.put(key, failure)
    message = f"fuserope: a region keeps its PyTorch ops ({failure[0]}): {failure[1]}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
    raise KernelFailure(*failure)


def _prepare(request: Request, eager: Eager) -> Prepared:
    plan, hints, cautious = request.plan, Hints(request.sizes), False
    nodes = [Backward.of(plan, g, request.needs_grad, hints) for g in request.backward_groups]
    backward_kernels: Sequence[Executable | None] = [None] * len(nodes)
    if runs_kernels(request.device):
        forward_kernels, exact, source, cautious = _checked_kernels(request, eager)
        backward_kernels = [_checked_backward(request, node.plan) for node in nodes]
    elif request.has_kernels:
        (forward_kernels, source), exact = _checked_cpp(request, eager), False
    else:
        source = FormulaChoice(False, ()).fitted(plan, request.sizes, _SHOWN)[1].source
        if problem := _difference(request, plan, lambda args: reference.run(plan, args), eager, 0):
            raise KernelFailure(Reason.MISMATCH, problem)
        forward_kernels, exact = None, not request.inlined
    op = PlanOp.named(request.name(cautious), plan, inlined=request.inlined)
    op.use(request.device, forward_kernels)
    if nodes and not request.inlined:
        names = (f"{op.name}_backward{number or ''}" for number in range(len(nodes)))
        gradients = [PlanOp.named(n, node.plan, inlined=False) for n, node in zip(names, nodes)]
        for gradient, kernels in zip(gradients, backward_kernels):
            gradient.use(request.device, kernels)
        op.differentiate(list(zip(nodes, gradients)))
    saved = {slot for node in nodes for slot in node.operands if slot < len(plan.inputs)}
    extra = saved and saved - _saved_by_eager(request, eager)
    return Prepared(op.overload, exact, source, frozenset(saved), frozenset(extra))


def _saved_by_eager(request: Request, eager: Eager) -> set[int]:
    tensors = samples.random_inputs(request.plan, Hints(request.sizes), request.device)
    saved: set[int] = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(storage_key(x)), lambda x: x):
        eager([x.requires_grad_(needed) for x, needed in zip(tensors, request.needs_grad)])
    return {slot for slot, x in enumerate(tensors) if storage_key(x) in saved}


def _checked_kernels(request: Request, eager: Eager) -> tuple[Executable, bool, str, bool]:
    plan, hints, target = request.plan, Hints(request.sizes), Target.of(request.device)
    # The formulas are those of ATen's CUDA kernels; on CPU the bits depend on the position.
    known = probes.confirmed(plan, hints, request.device) if plan.device != "cpu" else set()
    recipes = [FormulaChoice(request.exact, known)]
    if recipes[0].choices(plan, hints) != FormulaChoice(True, ()).choices(plan, hints):
        recipes.append(FormulaChoice(True, ()))
    problem = ""
    for proposal in recipes:
        recipe, lowered = proposal.fitted(plan, request.sizes, target)
        exact = recipe.is_exact(plan, hints)
        kernels = _executable(plan, recipe)
        tolerance = 0 if exact else samples.tolerance(plan)
        if not (problem := _difference(request, plan, kernels.run, eager, tolerance) or ""):
            if plan.device != "cpu" and recipe.refused(plan, hints):
                _warn_of_lost_bits(request.device)
            return kernels, exact, lowered.source, proposal is not recipes[0]
        log.debug("%s differs from eager: %s", request.name(False), problem)
    raise KernelFailure(Reason.MISMATCH, problem)


@functools.cache
def _warn_of_lost_bits(device: torch.device) -> None:
    message = (
        f"fuserope: on {device}, ATen rounds or adds in another way than our kernels, so some "
        "fused regions do not have eager's bits. Set the option `fuserope.exact` to keep them."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _checked_cpp(request: Request, eager: Eager) -> tuple[Executable, str]:
    """Never called exact: some versions of GCC contract a rotation whatever their flags say."""
    plan, recipe = request.plan, FormulaChoice(False, (), ordered=False)
    kernels = _executable(plan, recipe)
    if problem := _difference(request, plan, kernels.run, eager, samples.tolerance(plan)):
        raise KernelFailure(Reason.MISMATCH, problem)
    return kernels, recipe.lower(plan, request.sizes, Target.of(request.device)).source


def _checked_backward(request: Request, plan: Plan) -> Executable:
    def in_pytorch(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return reference.run(plan, [*tensors, *request.numbers, *request.sizes])

    kernels = _executable(plan, FormulaChoice(False, ()), contract=True)
    try:
        problem = _difference(request, plan, kernels.run, in_pytorch, samples.tolerance(plan))
    except Unsupported as error:
        raise Unsupported(f"in the backward pass, {error}") from None
    if problem:
        raise KernelFailure(Reason.MISMATCH, f"in the backward pass, {problem}")
    return kernels


def _executable(plan: Plan, recipe: FormulaChoice, contract: bool = False) -> Executable:
    def regime(hints: Hints) -> tuple[Any, ...]:
        return tuple(recipe.choices(plan, hints).values())

    return Executable(plan, recipe.lower, regime, contract=contract)


def _difference(
    request: Request, plan: Plan, run: Callable[..., list[Tensor]], eager: Eager, tolerance: float
) -> str | None:
    """Compares the outputs, and the inputs that the plan writes."""
    hints, written = Hints(request.sizes), sorted({write.slot for write in plan.writes})
    draw = functools.partial(samples.random_inputs, plan, hints, request.device)

    def ours(tensors: list[Tensor]) -> list[Tensor]:
        return [*run([*tensors, *request.numbers, *request.sizes]), *(tensors[n] for n in written)]

    def theirs(tensors: list[Tensor]) -> list[Tensor]:
        return [*eager(tensors), *(tensors[slot] for slot in written)]

    return samples.compare(ours, theirs, draw, samples.narrows(plan), tolerance)
