"""Runs a plan as PyTorch ops: the CPU path, the fallback, and what Inductor compiles on CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir.plan import Plan
from fuserope.ir.primitives import PRIMITIVES, formulas
from fuserope.ir.primitives.entry import Arithmetic, Invocation, Library
from fuserope.ir.primitives.movement import gather_index
from fuserope.ir.values import Value, viewed


def run(plan: Plan, args: Sequence[Any], *, traced: bool = False) -> list[Tensor]:
    """With `traced`, autograd or a compiler is watching, and eager's bits are not promised."""
    if traced:
        plan = plan.rewritten(lambda _, v: formulas.expand(v) if v.op == "complex_mul" else v)
    with autocast_off():
        machine = _Machine(plan, args, traced)
        for value in plan.values:
            machine.compute(value)
        outputs = machine.outputs()
        machine.write()
    return outputs


class _Machine:
    def __init__(self, plan: Plan, args: Sequence[Any], traced: bool) -> None:
        self.plan, self.traced, self.sizes = plan, traced, plan.sizes(args)
        self.call = Invocation(args, args[len(plan.inputs) :], self.sizes, args[0].device)
        self.tensors: dict[Value, Any] = {}
        self.targets = {write.target for write in plan.writes}

    def compute(self, value: Value) -> None:
        entry, args = PRIMITIVES[value.op], [self.tensors[arg] for arg in value.args]
        if isinstance(entry, Arithmetic):
            self.tensors[value] = entry.reference(*args)
        elif isinstance(entry, Library):
            for i, strides in enumerate(() if self.traced else value.attrs):
                args[i] = _laid_out(args[i], self.sizes.of_all(strides))
            self.tensors[value] = entry.reference(value.dtype, *args)
        elif not (value in self.targets and value.op == "take"):
            self.tensors[value] = entry.reference(self.call, value, *args)

    def outputs(self) -> list[Tensor]:
        results, taken = [], set()
        for output in self.plan.outputs:
            owner, tensor = viewed(output.value), self.tensors[output.value]
            shape, strides = map(self.sizes.of_all, (output.layout.shape, output.layout.strides))
            reusable = owner.op != "input" and owner not in taken and not self.traced
            if reusable and tensor.stride() == strides and tensor.storage_offset() == 0:
                taken.add(owner)
            else:
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            tensor = torch.view_as_complex(tensor) if output.layout.complex else tensor
            results.append(tensor if self.traced else tensor.detach())
        return results

    def write(self) -> None:
        sources = [self.tensors[write.value] for write in self.plan.writes]
        aliased = [viewed(write.value).op == "input" for write in self.plan.writes]
        sources = [x.clone() if alias else x for x, alias in zip(sources, aliased)]
        for write, source in zip(self.plan.writes, sources):
            if write.target.op == "take":
                view = self._view(write.target.args[0])
                index = gather_index(write.target, view, self.tensors[write.target.args[1]])
                view.scatter_(write.target.attrs[0], index, source)
            else:
                self._view(write.target).copy_(source)

    def _view(self, value: Value) -> Tensor:
        """Unlike `compute`, never a copy."""
        parents = [self._view(parent) for parent in value.args]
        if value.op == "reshape":
            return parents[0].view(self.call.shape(value))
        return PRIMITIVES[value.op].reference(self.call, value, *parents)


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` with the strides that eager's operand had."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides)):
        return x
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(x.shape)
