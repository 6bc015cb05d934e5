"""Runs a plan as PyTorch ops: on the CPU, and for the steps that a kernel leaves to ATen."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir.plan import Plan
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.primitives.entry import Arithmetic, Invocation, Library, Logic, Primitive
from fuserope.ir.primitives.movement import gather_index
from fuserope.ir.values import FLOAT8, Value, toposort, viewed


class Reference:
    """Takes the op's arguments. A tensor is freed after its last use, as in eager."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        indices = [take.args[1] for write in plan.writes for take in _takes(write.target)]
        kept, needed = {*plan.results, *indices}, toposort([*plan.results, *indices])
        last_use = {arg: value for value in needed for arg in value.args if arg not in kept}
        self.steps = [
            (value, PRIMITIVES[value.op], {x for x in value.args if last_use.get(x) is value})
            for value in needed
        ]

    def __call__(self, *args: Any) -> list[Tensor]:
        plan = self.plan
        call = Invocation(args, args[len(plan.inputs) :], plan.sizes(args), args[0].device)
        tensors: dict[Value, Any] = {}
        with autocast_off():
            for value, entry, dead in self.steps:
                tensors[value] = _compute(call, value, entry, [tensors[x] for x in value.args])
                for arg in dead:
                    del tensors[arg]
            outputs = self._outputs(call, tensors)
            self._write(call, tensors)
        return outputs

    def _outputs(self, call: Invocation, tensors: dict[Value, Any]) -> list[Tensor]:
        results, taken = [], set()
        for output in self.plan.outputs:
            owner, tensor = viewed(output.value), tensors[output.value]
            shape, strides = map(call.sizes.of_all, (output.layout.shape, output.layout.strides))
            reusable = owner.op != "input" and owner not in taken
            if reusable and _has_strides(tensor, strides) and _fills_its_memory(tensor):
                taken.add(owner)
                tensor = tensor.as_strided(shape, strides)
            else:
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            tensor = torch.view_as_complex(tensor) if output.layout.complex else tensor
            results.append(tensor)
        return results

    def _write(self, call: Invocation, tensors: dict[Value, Any]) -> None:
        sources = [tensors[write.value] for write in self.plan.writes]
        aliased = [viewed(write.value).op == "input" for write in self.plan.writes]
        sources = [x.clone() if alias else x for x, alias in zip(sources, aliased)]
        for write, source in zip(self.plan.writes, sources):
            if takes := _takes(write.target):
                view = as_bits(_view(call, takes[-1].args[0]))
                _scatter(view, takes, tensors, as_bits(source))
            else:
                _view(call, write.target).copy_(source)


def _takes(target: Value) -> list[Value]:
    """The `take`s at the end of a write's target, from the last to the first."""
    return [target, *_takes(target.args[0])] if target.op == "take" else []


def _scatter(view: Tensor, takes: list[Value], tensors: dict[Value, Any], source: Tensor) -> None:
    indices = [gather_index(take, view, tensors[take.args[1]]) for take in takes]
    if len(takes) == 1:
        view.scatter_(takes[0].attrs.dim, indices[0], source)
        return
    ranges = (torch.arange(size, device=view.device) for size in source.shape)
    at = list(torch.meshgrid(*ranges, indexing="ij"))
    for take, index in zip(takes, indices):
        at[take.attrs.dim] = index[tuple(at)]
    view.index_put_(tuple(at), source)


def as_bits(x: Tensor) -> Tensor:
    """An 8-bit float as `uint8`: few of torch's kernels and Triton's targets take such floats."""
    return x.view(torch.uint8) if x.dtype in FLOAT8 else x


def _compute(call: Invocation, value: Value, entry: Primitive, args: list[Any]) -> Any:
    if isinstance(entry, Arithmetic | Logic):
        return entry.reference(*args)
    if not isinstance(entry, Library):
        return entry.reference(call, value, *args)
    for i, strides in enumerate(value.attrs):
        args[i] = restrided(args[i], call.sizes.of_all(strides))
    return entry.reference(value.dtype, *args)


def _view(call: Invocation, value: Value) -> Tensor:
    """The target of a write as a view of its input. Unlike `_compute`, it never copies."""
    parents = [_view(call, parent) for parent in value.args]
    if value.op == "reshape":
        return parents[0].view(call.shape(value))
    return PRIMITIVES[value.op].reference(call, value, *parents)


def _has_strides(x: Tensor, strides: tuple[int, ...]) -> bool:
    given = x.stride()
    return given == strides or all(n == 1 or a == b for n, a, b in zip(x.shape, given, strides))


def _fills_its_memory(x: Tensor) -> bool:
    return x.untyped_storage().nbytes() == x.numel() * x.itemsize


def restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` with the strides that eager's operand had."""
    if _has_strides(x, strides):  # even that of a dimension of size 1 can decide on a kernel
        return x if x.stride() == strides else x.as_strided(x.shape, strides)
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(x.shape)
