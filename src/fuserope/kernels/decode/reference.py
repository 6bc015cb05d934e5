"""Runs a plan as PyTorch ops. Every value is a tensor that broadcasts over the four axes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir.decode import (
    AXES,
    BATCH,
    HEAD,
    KEY,
    VALUE,
    Apply,
    AtenCall,
    Buffer,
    Constant,
    Digit,
    Load,
    Position,
    StepPlan,
)

_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(torch, name) for name in ("exp", "log1p", "rsqrt", "sigmoid", "sqrt")},
    "div": operator.truediv,
    "where": torch.where,
    "clamp_min": torch.clamp_min,
    "silu": F.silu,
    "softplus": F.softplus,
    "addcmul": lambda x, a, b, factor: x + factor * a * b,
    "fma": lambda a, b, c: a * b + c,
    "sum": lambda x: x.sum(KEY, keepdim=True),
}


def run_aten(call: AtenCall, buffers: Sequence[Tensor]) -> Tensor:
    """Run `call` on the tensors that hold `call.buffers`."""
    name, _, overload = call.op.partition(".")
    op, tensors = getattr(getattr(torch.ops.aten, name), overload or "default"), iter(buffers)
    arguments = {n: next(tensors) if isinstance(x, Buffer) else x for n, x in call.arguments}
    return op(**arguments)  # type: ignore[no-any-return]


def run_step(plan: StepPlan, inputs: Sequence[Tensor], *, traced: bool = False) -> list[Tensor]:
    """Every call runs through ATen in eager's layout. With `traced`, its formula runs instead."""
    with autocast_off():
        return _StepRun(plan, inputs, not traced).finish()


class _StepRun:
    def __init__(self, plan: StepPlan, inputs: Sequence[Tensor], exact: bool) -> None:
        self.plan, self.inputs, self.exact = plan, inputs, exact
        self.extents = (plan.batch(inputs), *plan.extents[1:])
        self.device = inputs[0].device
        self._values: dict[int, Any] = {}
        self._results: dict[AtenCall, Tensor] = {}

    def finish(self) -> list[Tensor]:
        outputs = [self.fill(output) for output in self.plan.outputs]
        updates = []
        for source, (position, number) in self.plan.updates:
            value = self.value(number)
            is_view = isinstance(self.plan.values[number], Load)
            updates.append((self.inputs[source], position, value.clone() if is_view else value))
        for update in updates:
            self.write(*update)
        return outputs

    def value(self, number: int) -> Any:
        if number not in self._values:
            self._values[number] = self._compute(number)
        return self._values[number]

    def fill(self, buffer: Buffer) -> Tensor:
        layout = buffer.layout
        shape = self.plan.shape(layout, self.extents[BATCH])
        tensor = torch.empty_strided(shape, layout.strides, dtype=layout.dtype, device=self.device)
        for position, number in buffer.stores:
            self.write(tensor, position, self.value(number))
        return tensor

    def read(self, tensor: Tensor, position: Position) -> Tensor:
        view, heads = self._select(tensor, position)
        if len(heads) == 1:
            return view
        return view.expand(-1, *heads, -1, -1).flatten(HEAD, len(heads))

    def write(self, tensor: Tensor, position: Position, value: Tensor) -> None:
        view, heads = self._select(tensor, position)
        if len(heads) > 1:
            value = value.unflatten(HEAD, heads if value.shape[HEAD] > 1 else [1] * len(heads))
        for dim, (size, stride, given) in enumerate(zip(view.shape, view.stride(), value.shape)):
            if (stride == 0 and size > 1) or (size == 1 and given > 1):  # the value repeats there
                view, value = view.narrow(dim, 0, 1), value.narrow(dim, 0, 1)
        view.copy_(value)

    def _compute(self, number: int) -> Any:
        value = self.plan.values[number]
        if isinstance(value, Constant):
            return float(value.text)
        if isinstance(value, Load):
            return self.read(self.inputs[value.source], value.position)
        if isinstance(value, Apply):
            return self._apply(value)
        # Inductor leaves convolutions to ATen too, and where taps cancel, their order shows.
        if not (self.exact or value.call.op == "convolution"):
            return self.value(value.formula)
        if value.call not in self._results:
            buffers = [self.fill(buffer) for buffer in value.call.buffers]
            if not self.exact:  # Inductor 2.11 fails on a view as the bias, but not on `as_strided`
                buffers = [
                    x.as_strided(x.shape, x.stride()) if x.dim() == 1 else x for x in buffers
                ]
            self._results[value.call] = run_aten(value.call, buffers)
        return self.read(self._results[value.call], value.position)

    def _apply(self, value: Apply) -> Tensor:
        operands = [self.value(number) for number in value.operands]
        if value.op == "cast" and not isinstance(operands[0], Tensor):
            return torch.full([1] * len(AXES), operands[0], dtype=value.dtype, device=self.device)
        typed = [x.to(value.dtype) if isinstance(x, Tensor) else x for x in operands]
        if value.op == "where":
            typed[0] = operands[0]
        if value.op == "sum":
            typed[0] = typed[0].expand(-1, -1, self.extents[KEY], -1)
        return typed[0] if value.op == "cast" else _OPS[value.op](*typed)  # type: ignore[no-any-return]

    def _select(self, tensor: Tensor, position: Position) -> tuple[Tensor, list[int]]:
        if not self.exact:  # Inductor may trace this, and is then free to choose the strides
            return _select(tensor, position, self.extents)
        shape, strides, offset, heads = _geometry(
            tensor.shape, tensor.stride(), position, self.extents
        )
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset), heads


@functools.lru_cache(maxsize=4096)
def _geometry(shape: torch.Size, strides: Any, position: Position, extents: Any) -> Any:
    """Of the view that `_select` makes, which takes a dozen ops where `as_strided` takes one."""
    view, heads = _select(torch.empty_strided(shape, strides, device="meta"), position, extents)
    return view.shape, view.stride(), view.storage_offset(), heads


def _select(tensor: Tensor, position: Position, extents: Sequence[Any]) -> tuple[Tensor, list[int]]:
    """The elements at `position`, as a view of shape `[batch, *head digits, key, value]`.

    Where the position does not vary, the view has size 1. The head digits' full sizes come second.
    """
    digits: list[Digit] = []
    for index in position:
        offset = index.offset
        for digit, factor in index.terms:
            dim, extent = len(digits), extents[BATCH] if digit.axis == BATCH else digit.extent
            start = min(offset, tensor.shape[dim] - extent * factor) if offset else 0
            tensor = tensor.narrow(dim, start, extent * factor).unflatten(dim, (extent, factor))
            offset -= start
            digits.append(digit)
        dim = len(digits)  # Inductor would take a write through `select` for a partial one
        tensor = tensor.squeeze(dim) if tensor.shape[dim] == 1 else tensor.select(dim, offset)
    ranked = sorted(digits, key=lambda digit: (digit.axis, -digit.divisor))
    bounds = {n for d in digits if d.axis == HEAD for n in (d.divisor, d.divisor * d.extent)}
    cuts = sorted(bounds | {1, extents[HEAD]}, reverse=True)
    places = [(BATCH, 1), *((HEAD, cut) for cut in cuts[1:] or [1]), (KEY, 1), (VALUE, 1)]
    present = {(digit.axis, digit.divisor) for digit in digits}
    tensor = tensor.permute([digits.index(digit) for digit in ranked])
    heads = [high // low for high, low in itertools.pairwise(cuts)] or [1]
    return tensor[tuple(slice(None) if place in present else None for place in places)], heads
