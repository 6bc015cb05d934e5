"""A plan as a PyTorch operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fuserope.compat.autograd import register_history
from fuserope.compat.wrapper import Replay
from fuserope.ir.plan import Plan
from fuserope.ir.plan_text import StoredOp
from fuserope.kernels import reference
from fuserope.kernels.custom_ops.backward import Backward
from fuserope.kernels.custom_ops.fallback import Fallback
from fuserope.kernels.custom_ops.history import History, recorder
from fuserope.kernels.custom_ops.library import LIBRARY, define, short_name
from fuserope.kernels.launch.executable import Executable


class PlanOp:
    """An op lives as long as the process, because compiled code refers to it by name."""

    _defined: ClassVar[dict[str, PlanOp]] = {}

    @classmethod
    def named(cls, name: str, plan: Plan, *, inlined: bool = False) -> PlanOp:
        """With `inlined`, tracers see the plan's PyTorch ops instead of the op."""
        if name not in cls._defined:
            cls._defined[name] = cls(name, plan, inlined)
        return cls._defined[name]

    @classmethod
    def family(cls, op: Any) -> list[PlanOp]:
        """That behind a node's target, and those of its backward pass. Empty for other targets."""
        name = short_name(op) if getattr(op, "namespace", "") == "fuserope" else ""
        later = [x for key, x in list(cls._defined.items()) if key.startswith(f"{name}_backward")]
        return [cls._defined[name], *later] if name in cls._defined else []

    def __init__(self, name: str, plan: Plan, inlined: bool) -> None:
        self.name, self.plan, self._reference = name, plan, reference.Reference(plan)
        self.build: Callable[[Sequence[Any]], Executable | None] = lambda args: None
        """Gives the kernels for a device that the op is first called on."""
        self.stored: StoredOp | None = None
        self._devices: dict[int, tuple[Executable | None, Fallback]] = {}
        self._differentiable = False
        self._count = len(plan.outputs)
        if inlined:
            LIBRARY.define(name + _schema(plan))
            LIBRARY.impl(name, self._inline, "CompositeImplicitAutograd")
            self.overload = getattr(torch.ops.fuserope, name).default
        else:
            self.overload = define(name, _schema(plan), self.run, self.fake, self._replayer)

    def use(self, device: torch.device, kernels: Executable | None) -> None:
        """Without kernels for a device, the plan runs there as PyTorch ops."""
        self._devices[-1 if device.index is None else device.index] = kernels, Fallback()

    def differentiate(self, nodes: Sequence[tuple[Backward, PlanOp]]) -> None:
        """Each node comes with the op that runs its plan."""
        if not self._differentiable:
            self._differentiable = True
            self._record(self.overload, [node.as_node(self.plan, op._call) for node, op in nodes])

    def with_history(self, suffix: str, nodes: Sequence[History]) -> Any:
        """Another op with the same kernels. Equal plans can have come from other nodes."""
        op = define(f"{self.name}_{suffix}", _schema(self.plan), self.run, self.fake)
        self._record(op, nodes)
        op.has_history = True
        return op

    def _record(self, op: Any, nodes: Sequence[History]) -> None:
        record = recorder(len(self.plan.inputs), nodes)
        register_history(
            LIBRARY, op, lambda result, args: self._packed(record(unpacked(result), args))
        )

    def _call(self, *args: Any) -> Sequence[Tensor]:
        return unpacked(self.overload(*args))

    def _packed(self, outputs: list[Tensor]) -> Any:
        return outputs[0] if self._count == 1 else tuple(outputs) or None

    def run(self, *args: Any, offered: Sequence[Tensor] = ()) -> Any:
        if (index := args[0].get_device()) not in self._devices:
            self._devices[index] = self.build(args), Fallback()
        kernels, fallback = self._devices[index]
        if kernels is None:
            return self._packed(self._reference(args))
        return self._packed(fallback.run(kernels.run, self._instead, args, offered))

    def _instead(self, args: Sequence[Any], offered: Sequence[Tensor]) -> list[Tensor]:
        return self._reference(args)

    def _replayer(self, args: Sequence[Any], offsets: Sequence[int]) -> Replay | None:
        kernels, fallback = self._devices[args[0].get_device()]
        return kernels.replayer(args, offsets) if kernels and not fallback.broken else None

    def _inline(self, *args: Any) -> Any:
        return self._packed(self._reference(args, traced=True))

    def fake(self, *args: Any) -> Any:
        layouts = self.plan.returned(args)
        return self._packed([args[0].new_empty_strided(n, s, dtype=t) for n, s, t in layouts])


def unpacked(result: Any) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result


def _schema(plan: Plan) -> str:
    tensors = [f"Tensor(a{i}!)" if i in plan.written else "Tensor" for i in range(len(plan.inputs))]
    kinds = [*tensors, *["Scalar"] * plan.numbers, *["SymInt"] * plan.symbols]
    returns = ", ".join(["Tensor"] * len(plan.outputs))
    parameters = ", ".join(f"{kind} arg{i}" for i, kind in enumerate(kinds))
    return f"({parameters}) -> {returns if len(plan.outputs) == 1 else f'({returns})'}"
