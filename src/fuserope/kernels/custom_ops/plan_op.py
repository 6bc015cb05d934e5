"""A plan as a PyTorch operator. It lives as long as the process, since code refers to its name."""

from __future__ import annotations

from typing import Any

from fuserope.compat.tracing import OpOverload
from fuserope.ir.plan import Plan
from fuserope.kernels.custom_ops.library import DEFINING, define
from fuserope.kernels.custom_ops.runner import Runner

_OPS: dict[str, Any] = {}


def plan_op(name: str, plan: Plan) -> Any:
    """The op `torch.ops.fuserope.<name>`, defined on first use."""
    with DEFINING:
        if name not in _OPS:
            _OPS[name] = define_plan_op(name, Runner(name, plan))
        return _OPS[name]


def define_plan_op(name: str, runner: Runner) -> Any:
    op = define(name, _schema(runner.plan), runner, runner.fake)
    op.runner = runner
    return op


def runner_of(target: Any) -> Runner | None:
    """The runner behind a node's target, if that is a plan's op."""
    return getattr(target, "runner", None) if isinstance(target, OpOverload) else None


def _schema(plan: Plan) -> str:
    tensors = [f"Tensor(a{i}!)" if i in plan.written else "Tensor" for i in range(len(plan.inputs))]
    kinds = [*tensors, *["Scalar"] * plan.numbers, *["SymInt"] * plan.symbols]
    returns = ", ".join(["Tensor"] * len(plan.outputs))
    parameters = ", ".join(f"{kind} arg{i}" for i, kind in enumerate(kinds))
    return f"({parameters}) -> {returns if len(plan.outputs) == 1 else f'({returns})'}"
