"""Turns a plan into a `torch.ops.fuserope` op that was checked against the nodes it replaces."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from fuserope.ir.plan import Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.remarks import ADVISORY, Reason
from fuserope.ir.sizes import Hints
from fuserope.ir.structure import norms_of_the_output
from fuserope.ir.values import Unsupported
from fuserope.ir.verifier import verify_plan
from fuserope.kernels.custom_ops.plan_op import plan_op
from fuserope.kernels.custom_ops.runner import Eager, KernelFailure, Operands
from fuserope.kernels.exact.verify import stable_text
from fuserope.kernels.lower import Lowered
from fuserope.kernels.reference import Reference

_warned: set[Reason] = set()


class Request(NamedTuple):
    """What the fusing pass asks for: an op that computes `plan` as the original nodes do."""

    plan: Plan
    operands: Operands
    """Those at which the graph was traced."""
    nodes: Hashable
    """Equal for equal original nodes. Two regions with one plan can still differ in eager."""
    original: Callable[[], Eager]
    calls_aten: bool
    """Whether ATen may do a step that no kernel does exactly. Otherwise that is `Unsupported`."""


def op_for(request: Request) -> Any:
    """The op, not yet checked. It is named by content, so equal layers share it."""
    content = stable_text((digest(request.plan), request.nodes))
    op = plan_op(
        f"{request.plan.kind}_{hashlib.sha256(content.encode()).hexdigest()[:12]}", request.plan
    )
    if isinstance(op.runner.original, Reference):
        verify_plan(request.plan)
        op.runner.original = request.original()
    return op


def prepare(request: Request) -> tuple[Any, str]:
    """The checked op and the text of its kernels. Raises `Unsupported` or `KernelFailure`."""
    op = op_for(request)
    try:
        lowered = op.runner.checked(request.operands).lowered
    except KernelFailure as error:
        if error.reason not in _warned | ADVISORY:  # the report has each
            _warned.add(error.reason)
            message = f"fuserope: a region keeps its PyTorch ops ({error.reason}): {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise
    check_delegation(request, lowered)
    return op, lowered.source


def check_delegation(request: Request, lowered: Lowered) -> None:
    """Raises `Unsupported` for a step that ATen should do outside the op rather than inside."""
    if not lowered.by_aten or request.operands.device.type == "cpu":
        return
    steps, hints = lowered.by_aten.results, Hints(request.operands.sizes)
    if unfit := norms_of_the_output(request.plan, hints, steps) if request.calls_aten else steps:
        raise Unsupported("no kernel has ATen's bits for it", unfit[0])
