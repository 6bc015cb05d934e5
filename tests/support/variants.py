"""Shows who computes a fused call, and lets the interpreter run the formulas of library ops."""

from contextlib import contextmanager
from unittest import mock

import torch

from fuserope.kernels.custom_ops import plan_op, runner
from fuserope.kernels.exact import verify
from fuserope.kernels.exact.formula_choice import lower_unchecked
from fuserope.kernels.target import Target, interpreting

from support.check_programs import TOLERANCE


def forget_verdicts():
    verify.verdicts.clear()
    for op in plan_op._OPS.values():
        op.runner._variants.clear()
        op.runner._bindings.clear()
        op.runner.fallback.broken = False


@contextmanager
def variants():
    """Yields a list that gets, for each variant that is asked for, what runs it.

    That is "kernel", "ATen" if the kernel leaves a step to it, or the "original" nodes.
    """
    seen, checked = [], runner.Runner.checked

    def spy(self, operands):
        seen.append("original")
        variant = checked(self, operands)
        seen[-1] = "ATen" if variant.lowered.by_aten else "kernel"
        return variant

    with mock.patch.object(runner.Runner, "checked", spy):
        yield seen


def with_formulas(assertion, function, *args, **settings):
    """Calls `assertion` from `fuserope.testing`, with kernels that compute every library op.

    The formulas are those of ATen's CUDA kernels, so the interpreter normally leaves these ops to
    ATen. Here it runs them unchecked, and is compared within a tolerance. A GPU needs none of this.
    """
    if not interpreting():
        return assertion(function, *args, **settings)

    def lower(plan, sizes, device, *_):
        return lower_unchecked(plan, sizes, Target.of(device))

    tolerance = max(TOLERANCE.get(x.dtype, 0) for x in args if isinstance(x, torch.Tensor))
    forget_verdicts()
    try:
        with mock.patch.multiple(runner, lower_exactly=lower, verify=lambda *_: ""):
            return assertion(function, *args, **{"tolerance": tolerance, **settings})
    finally:
        forget_verdicts()
