"""Turns a plan into a `torch.ops.fuserope` op that was checked against eager, with its backward."""

from __future__ import annotations

import functools
import hashlib
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import real_execution
from fuserope.compat.foresight import is_capturing
from fuserope.compat.tracing import storage_key
from fuserope.ir.plan import Plan
from fuserope.ir.plan_text import StoredOp, digest
from fuserope.ir.remarks import ADVISORY, Reason
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.backward import Backward
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.attempts import attempts, backward_attempts
from fuserope.kernels.exact.request import Attempt, KernelFailure, Request
from fuserope.kernels.exact.samples import Run
from fuserope.kernels.exact.verdicts import Verdict
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import runs_kernels

log = logging.getLogger("fuserope.kernels")

Eager = Callable[[Sequence[Any]], Sequence[Tensor]]
"""Runs the original nodes on the op's arguments, and returns the plan's outputs."""


@dataclass(frozen=True)
class Prepared:
    op: Any
    exact: bool
    source: str
    saved: frozenset[int] = frozenset()
    """The inputs that the op saves for its backward pass."""
    extra_saved: frozenset[int] = frozenset()
    """Those of them that eager's nodes do not save."""


_prepared: LruCache[Prepared] = LruCache(1024)
failures: LruCache[tuple[Reason, str]] = LruCache(128)


def key_of(request: Request) -> Hashable:
    traced = repr((request.sizes, request.numbers, request.insists, request.whole))
    return op_name(request), request.nodes, traced, request.device, runs_kernels(request.device)


def is_settled(key: Hashable) -> bool:
    return bool(_prepared.get(key) or failures.get(key))


def prepare(request: Request, original: Callable[[], Eager]) -> Prepared:
    """Build and check the op, once for equal requests. Raises `Unsupported` or `KernelFailure`."""
    key = key_of(request)
    if is_capturing() and not is_settled(key):
        raise KernelFailure(
            Reason.NO_KERNELS, "no kernel can be checked while a CUDA graph is captured"
        )
    with DEFINING:
        if failure := failures.get(key):
            raise KernelFailure(*failure)
        try:
            with real_execution():
                return _prepared.get_or_make(key, lambda: _prepare(request, original()))
        except KernelFailure as error:
            known = any(reason == error.reason for reason, _ in failures.values())
            failures.put(key, (error.reason, str(error)))
            if not (known or error.reason in ADVISORY):  # the report has each
                message = f"fuserope: a region keeps its PyTorch ops ({error.reason}): {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            raise


def op_of(stored: StoredOp) -> PlanOp:
    """The op of a plan that comes without its nodes.

    Its first call on a device probes the formulas, builds the kernels, and checks them against the
    plan's reference.
    """
    plan = stored.plan

    def build(args: Sequence[Any]) -> Executable | None:
        scalars = tuple(args[len(plan.inputs) :])
        sizes, numbers = scalars[plan.numbers :], scalars[: plan.numbers]
        request = Request(plan, args[0].device, sizes, numbers, stored.exact, stored.inductor)
        with real_execution(), suppress(KernelFailure, Unsupported):
            return _first_sound(request, attempts(request), None).kernels
        return None

    with DEFINING:
        op = PlanOp.named(stored.name, plan)
    if op.plan != plan:
        raise ValueError(f"a stored plan is damaged: it is not the one of {stored.name}")
    op.build, op.stored = build, stored
    return op


def op_name(request: Request, *variant: Any) -> str:
    """By content, so that it is the same in every process."""
    plan, needs_grad = request.plan, any(request.needs_grad) and request.needs_grad
    traits = digest(plan), needs_grad, request.backward_groups, request.exact, request.inductor
    hashed = hashlib.sha256(repr([*traits, *filter(None, variant)]).encode()).hexdigest()
    return f"{plan.kind}_{hashed[:12]}"


def _prepare(request: Request, eager: Eager) -> Prepared:
    plan, hints, groups = request.plan, Hints(request.sizes), request.backward_groups
    nodes = [Backward.of(plan, g, request.needs_grad, hints) for g in groups]
    forward = _first_sound(request, attempts(request), eager)
    backward_kernels = [_checked_backward(request, node.plan) for node in nodes]
    if forward.loses_bits:
        _warn_of_lost_bits(request.device)

    op = PlanOp.named(
        op_name(request, forward.variant, forward.inlined), plan, inlined=forward.inlined
    )
    op.use(request.device, forward.kernels)
    op.stored = StoredOp(op.name, plan, request.exact, request.inductor)
    if nodes and not forward.inlined:
        names = (f"{op.name}_backward{number or ''}" for number in range(len(nodes)))
        gradients = [PlanOp.named(name, node.plan) for name, node in zip(names, nodes)]
        for gradient, kernels in zip(gradients, backward_kernels):
            gradient.use(request.device, kernels)
            gradient.stored = StoredOp(gradient.name, gradient.plan, False, request.inductor)
        op.differentiate(list(zip(nodes, gradients)))
    saved = {slot for node in nodes for slot in node.operands if slot < len(plan.inputs)}
    args = [*forward.draw(0), *request.numbers, *request.sizes] if saved else []
    extra = saved and saved - saved_by_eager(eager, args, request.needs_grad)
    return Prepared(op.overload, forward.exact, forward.source, frozenset(saved), frozenset(extra))


def _first_sound(request: Request, candidates: Iterator[Attempt], eager: Eager | None) -> Attempt:
    """Raises `Unsupported`, or the `KernelFailure` of the last attempt."""
    failure = KernelFailure(Reason.KERNEL_FAILED, "there is no way to run it")
    while True:
        try:
            if (attempt := next(candidates, None)) is None:
                break
            verdict = None if any(request.needs_grad) else verdict_on(request, attempt.source)
            if verdict and verdict.stored():
                return attempt
            if not (problem := _difference(request, attempt, eager)):
                if verdict:
                    verdict.store(True)
                    verdict_on(replace(request, nodes=None), attempt.source).store(True)
                return attempt
            failure = KernelFailure(Reason.MISMATCH, problem)
        except (Unsupported, KernelFailure):
            raise
        except Exception as error:
            log.debug("%s failed", op_name(request), exc_info=True)
            failure = KernelFailure(Reason.KERNEL_FAILED, f"{type(error).__name__}: {error}")
        log.debug("an attempt at %s is given up: %s", op_name(request), failure)
    raise failure


def verdict_on(request: Request, source: str) -> Verdict:
    subject = op_name(request), request.nodes, request.sizes, request.numbers
    return Verdict(request.device, *subject, source)


def _difference(request: Request, attempt: Attempt, eager: Eager | None) -> str | None:
    """Compares the outputs, and the inputs that the plan writes."""
    plan, scalars = request.plan, (*request.numbers, *request.sizes)
    reference = Reference(plan)
    run = (
        attempt.kernels.run
        if attempt.kernels
        else partial(reference, traced=bool(attempt.tolerance))
    )

    def with_writes(function: Callable[..., Sequence[Tensor]]) -> Run:
        return lambda given: [*function([*given, *scalars]), *(given[n] for n in plan.written)]

    ours, theirs = with_writes(run), with_writes(eager or reference)
    return samples.compare(ours, theirs, attempt.draw, samples.narrows(plan), attempt.tolerance)


def _checked_backward(forward: Request, plan: Plan) -> Executable | None:
    if not runs_kernels(forward.device):
        return None
    request = replace(forward, plan=plan)
    try:
        return _first_sound(request, backward_attempts(request), None).kernels
    except Unsupported as error:
        raise Unsupported(f"in the backward pass, {error}") from None
    except KernelFailure as error:
        raise KernelFailure(error.reason, f"in the backward pass, {error}") from None


def saved_by_eager(eager: Eager, args: Sequence[Any], needs_grad: Sequence[bool]) -> set[int]:
    """The inputs that autograd keeps for the original nodes."""
    saved: set[int] = set()
    tensors = [x.detach().requires_grad_(needed) for x, needed in zip(args, needs_grad)]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(storage_key(x)), lambda x: x):
        eager([*tensors, *args[len(tensors) :]])
    return {slot for slot, x in enumerate(tensors) if storage_key(x) in saved}


@functools.cache
def _warn_of_lost_bits(device: torch.device) -> None:
    message = (
        f"fuserope: on {device}, ATen rounds or adds in another way than our kernels, so some "
        "fused regions do not have eager's bits. Set the option `fuserope.exact` to keep them."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
