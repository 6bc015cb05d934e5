"""A plan as a PyTorch operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fuserope.compat.autograd import register_history
from fuserope.compat.wrapper import Replay
from fuserope.ir.plan import Plan
from fuserope.kernels import reference
from fuserope.kernels.custom_ops.backward import Backward, recorder
from fuserope.kernels.custom_ops.library import LIBRARY, define
from fuserope.kernels.launch.executable import Executable


class PlanOp:
    """An op lives as long as the process, because compiled code refers to it by name."""

    _defined: ClassVar[dict[str, PlanOp]] = {}

    @classmethod
    def named(cls, name: str, plan: Plan, *, inlined: bool) -> PlanOp:
        """With `inlined`, tracers see the plan's PyTorch ops instead of the op."""
        if name not in cls._defined:
            cls._defined[name] = cls(name, plan, inlined)
        return cls._defined[name]

    def __init__(self, name: str, plan: Plan, inlined: bool) -> None:
        self.name, self.plan = name, plan
        self._kernels: dict[int, Executable] = {}
        self._differentiable = False
        self._count = len(plan.outputs)
        if inlined:
            LIBRARY.define(name + _schema(plan))
            LIBRARY.impl(name, self._inline, "CompositeImplicitAutograd")
            self.overload = getattr(torch.ops.fuserope, name).default
        else:
            self.overload = define(name, _schema(plan), self._run, self._fake, self._replayer)

    def use(self, device: torch.device, kernels: Executable | None) -> None:
        """Without kernels for a device, the plan runs there as PyTorch ops."""
        if kernels:
            self._kernels[-1 if device.type == "cpu" else device.index] = kernels

    def differentiate(self, nodes: Sequence[tuple[Backward, PlanOp]]) -> None:
        """Each node comes with the op that runs its plan."""
        if self._differentiable:
            return
        self._differentiable = True
        record = recorder(self.plan, [(node, op._call) for node, op in nodes])
        register_history(
            LIBRARY,
            self.overload,
            lambda result, args: self._packed(record(unpacked(result), args)),
        )

    def _call(self, *args: Any) -> Sequence[Tensor]:
        return unpacked(self.overload(*args))

    def _packed(self, outputs: list[Tensor]) -> Any:
        return outputs[0] if self._count == 1 else tuple(outputs) or None

    def _run(self, *args: Any, offered: Sequence[Tensor] = ()) -> Any:
        if kernels := self._kernels.get(args[0].get_device()):
            return self._packed(kernels.run_or_fall_back(args, offered))
        return self._packed(reference.run(self.plan, args))

    def _replayer(self, args: Sequence[Any], offsets: Sequence[int]) -> Replay | None:
        kernels = self._kernels.get(args[0].get_device())
        return kernels.replayer(args, offsets) if kernels else None

    def _inline(self, *args: Any) -> Any:
        return self._packed(reference.run(self.plan, args, traced=True))

    def _fake(self, *args: Any) -> Any:
        layouts = self.plan.returned(args)
        return self._packed([args[0].new_empty_strided(n, s, dtype=t) for n, s, t in layouts])


def unpacked(result: Any) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


def _schema(plan: Plan) -> str:
    written = {write.slot for write in plan.writes}
    tensors = [f"Tensor(a{i}!)" if i in written else "Tensor" for i in range(len(plan.inputs))]
    kinds = [*tensors, *["Scalar"] * plan.numbers, *["SymInt"] * plan.symbols]
    returns = ", ".join(["Tensor"] * len(plan.outputs))
    parameters = ", ".join(f"{kind} arg{i}" for i, kind in enumerate(kinds))
    return f"({parameters}) -> {returns if len(plan.outputs) == 1 else f'({returns})'}"
