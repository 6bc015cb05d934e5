"""Finds out which formula has the bits of this build of ATen on this device.

A probe runs one library op alone, in the dtypes of the model, since ATen may pick its kernel by
them. A 16-bit result hides nearly every wrong last bit of a sum, so the rows of a reduction are
first moved to where its result is about to round the other way. A function of one 16-bit tensor is
tried on every input that there is.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import uses_own_depthwise_kernel
from fuserope.conditions import Conditions
from fuserope.ir import values
from fuserope.ir.attributes import Order
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, dense_strides, product
from fuserope.ir.values import SCALARS, Unsupported, Value
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.cpu_formulas import COMPLEX_VECTOR, cpu_candidates
from fuserope.kernels.exact.orders import aten_order, columns
from fuserope.kernels.exact.verify import known_verdict, verify
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.launch.tables import every_pattern, fits_a_table
from fuserope.kernels.lower import BY_TABLE, Lowered, lower
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import Target

log = logging.getLogger("fuserope.kernels")

_ROWS = 128
_POINTWISE_ROWS = 4096
_KNOBS = 4
"""Each 16-bit element can bring a result about 2⁸ times closer to a tie."""
# Its reciprocal differs between float32 and float64 arithmetic.
_ANY_NUMBER = 0.013


def row_count(value: Value, hints: Hints) -> int:
    return hints.of(product(value.shape[:-1])) // columns(value)


def candidates(value: Value, hints: Hints, device: torch.device | None = None) -> list[Any]:
    """The choices of formula that might be ATen's at these sizes, on `device` if one is given."""
    if device and device.type == "cpu":
        return cpu_candidates(value, hints)
    if value.op in formulas.REDUCTIONS:
        return list(filter(None, [aten_order(value, row_count(value, hints))]))
    if device and value.op == "depthwise" and not _is_atens_own(value, hints, device):
        return []
    return [*range(formulas.ENTRIES[value.op].variants), *[BY_TABLE] * fits_a_table(value)]


class Probe:
    """Runs `value` alone with one `choice` of formula, at a row count that gets that choice."""

    def __init__(self, value: Value, choice: Any, hints: Hints, device: torch.device) -> None:
        varies = isinstance(choice, Order) and choice != aten_order(value, _ROWS)
        self.plan = _alone(value, row_count(value, hints) if varies else _ROWS, device)
        self.value, self.choice, self.device = self.plan.outputs[0].value, choice, device
        self.conditions = Conditions.now((digest(self.plan), choice), device)

    def known(self) -> bool | None:
        """Whether it passes, if it has run before."""
        verdict = known_verdict(self.conditions)
        return None if verdict is None else not verdict

    def lowered(self) -> Lowered:
        return lower(self.plan, (), {self.value: self.choice}, Target.of(self.device))

    def passes(self) -> bool:
        kernel = functools.cache(
            lambda: Executable(self.plan, self.lowered(), self.device).bind(())
        )
        ours = partial(self._in_batches, lambda *args: kernel().call(*args))
        theirs, draw = partial(self._in_batches, Reference(self.plan)), functools.cache(self._draw)
        try:
            problem = verify(self.conditions, ours, theirs, draw, elements=0)
        except Unsupported as error:
            problem = str(error)
        if problem:
            log.debug("%s with %s is not ATen's: %s", self.value, self.choice, problem)
        return not problem

    def _draw(self, _: int) -> list[Tensor]:
        value, rows = self.value, self.plan.inputs[0].shape[0]
        many = self.plan if rows >= _ROWS else _alone(value, _ROWS, self.device)
        first, *rest = samples.random_inputs(many, Hints(()), self.device)
        if value.op not in formulas.REDUCTIONS and not rest and first.is_floating_point():
            _spread_out(first.view(-1))
        batches = list(first.split(rows))[:32]
        if value.op in formulas.REDUCTIONS and value.dtype.itemsize == 2:
            batches += _near_ties(many, first, rest).split(rows)
        return [*rest, *(batch.clone() for batch in batches if len(batch) == rows)]  # all aligned

    def _in_batches(self, run: Callable[..., Any], given: list[Tensor]) -> list[Tensor]:
        others = len(self.plan.inputs) - 1
        return [torch.cat([run(batch, *given[:others])[0] for batch in given[others:]])]


def _is_atens_own(convolution: Value, hints: Hints, device: torch.device) -> bool:
    """cuDNN picks its kernel by shape, so a probe at another shape would prove nothing."""
    x, weight = (
        torch.empty_strided(
            *map(hints.of_all, (arg.shape, strides)), dtype=arg.dtype, device=device
        )
        for arg, strides in zip(convolution.args[:2], convolution.attrs)
    )
    return uses_own_depthwise_kernel(x, weight, *(arg.attrs.number for arg in convolution.args[3:]))


def _alone(value: Value, rows: int, device: torch.device) -> Plan:
    layouts: list[Layout] = []
    reduction = value.op in formulas.REDUCTIONS
    has_tail = value.op == "complex_mul" and device.type == "cpu"

    def shape_of(x: Value) -> Shape:
        if (width := columns(value)) > 1:
            return rows, width, x.shape[-1]
        if value.op == "depthwise":
            outer = (_POINTWISE_ROWS, 64) if x in (value, value.args[0]) else (64, 1)
            return (*outer, x.shape[2]) if len(x.shape) == 3 else (64,)
        if reduction:
            return (rows, x.shape[-1]) if x in (value, value.args[0]) else x.shape
        if has_tail:  # a turn of ATen's loop, which takes two vectors, and what that leaves
            turn = 2 * COMPLEX_VECTOR
            return rows, turn + (value.shape[-2] % turn or COMPLEX_VECTOR), 2
        return (_POINTWISE_ROWS, 64, 2)

    def stand_in(arg: Value) -> Value:
        if arg.op in SCALARS:
            number = _ANY_NUMBER if value.dtype.is_floating_point else 1
            return arg if arg.op == "number" else values.number(number)
        order = (0, 2, 1) if columns(value) > 1 else None
        strides = dense_strides(shape_of(arg), order)
        if has_tail and layouts:  # gaps keep ATen from joining the rows
            strides = (strides[0] + 2, *strides[1:])
        layouts.append(Layout(shape_of(arg), strides, arg.dtype))
        return values.tensor_input(len(layouts) - 1, shape_of(arg), arg.dtype)

    args = [stand_in(arg) for arg in value.args]
    strides = [layout.strides for layout in layouts[: len(value.attrs)]]
    result = values.library(value.op, args, strides, shape_of(value), value.dtype)
    layout = Layout(result.shape, dense_strides(result.shape), result.dtype)
    return Plan(device.type, tuple(layouts), 0, 0, (Output(result, layout),))


def _spread_out(x: Tensor) -> None:
    """Puts all 16-bit numbers, and random ones of every magnitude, among normal ones."""
    parts = x.view(8, -1)
    parts[0], parts[1] = (every_pattern(dtype, x.device) for dtype in (torch.bfloat16, torch.half))
    parts[2] *= every_pattern(torch.bfloat16, x.device)
    parts[3:6] *= 4


def _near_ties(plan: Plan, rows: Tensor, rest: Sequence[Tensor]) -> Tensor:
    """Raises a few elements of each row, as far as ATen's first result for the row stays equal."""
    rows = rows.clone()
    knobs = rows.view(torch.int16)[:, 1 : 1 + _KNOBS].zero_()
    before = Reference(plan)(rows, *rest)[0][:, 0]
    for knob in knobs.unbind(1):
        for bit in reversed(range(15)):  # a search by halves, among the positive numbers
            knob += 1 << bit
            knob -= (Reference(plan)(rows, *rest)[0][:, 0] != before).short() << bit
    return rows
