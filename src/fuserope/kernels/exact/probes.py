"""Finds out which formula has the bits of this build of ATen on this device.

A probe runs one library op alone, in the dtypes of the model, since ATen may pick its kernel by
them. A 16-bit result hides nearly every wrong last bit of a sum, so the rows of a reduction are
first moved to where its result is about to round the other way. A function of one 16-bit tensor is
tried on every input that there is.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, dense_strides, product
from fuserope.ir.values import SCALARS, Value
from fuserope.kernels import reference
from fuserope.kernels.cache import LruCache
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.orders import MANY_ROWS, aten_order
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.launch.tables import every_pattern, fits_a_table
from fuserope.kernels.lower import BY_TABLE, lower

log = logging.getLogger("fuserope.kernels")

_ROWS = 128
_POINTWISE_ROWS = 4096
_KNOBS = 4
"""Each 16-bit element can bring a result about 2⁸ times closer to a tie."""
# Its reciprocal differs between float32 and float64 arithmetic.
_ANY_NUMBER = 0.013
_verdicts: LruCache[bool] = LruCache(512)


def row_count(value: Value, hints: Hints) -> int:
    return hints.of(product(value.shape[:-1]))


def candidates(value: Value, rows: int) -> list[Any]:
    """The choices of formula that might be ATen's."""
    if value.op in formulas.REDUCTIONS:
        return list(filter(None, [aten_order(value, rows)]))
    return list(range(formulas.ENTRIES[value.op].variants))


def _tried(value: Value, rows: int) -> list[Any]:
    return [*candidates(value, rows), *[BY_TABLE] * fits_a_table(value)]


def confirmed(plan: Plan, hints: Hints, device: torch.device) -> set[tuple[Value, Any]]:
    """Each library op of `plan` with the choices that pass, for every row count it may meet."""
    found = set()
    smallest = Hints([min(size, 2) for size in hints.values])
    for value in filter(formulas.is_library, plan.values):
        counts = {row_count(value, hints)}
        if not isinstance(product(value.shape[:-1]), int):
            fewest = max(row_count(value, smallest), 1)
            counts |= {max(fewest, rows) for rows in (1, 2, 4, 8, MANY_ROWS)}
        for rows in sorted(counts):
            passing = (c for c in _tried(value, rows) if _passes(value, rows, c, device))
            if (choice := next(passing, None)) is not None:
                found.add((value, choice))
    return found


def _passes(value: Value, rows: int, choice: Any, device: torch.device) -> bool:
    varies = value.op in formulas.REDUCTIONS and choice != aten_order(value, _ROWS)
    plan = _alone(value, rows if varies else _ROWS, device)
    key: Hashable = digest(plan), choice, device
    return _verdicts.get_or_make(key, lambda: _agrees(plan, choice, device))


def _alone(value: Value, rows: int, device: torch.device) -> Plan:
    layouts: list[Layout] = []
    reduction = value.op in formulas.REDUCTIONS

    def shape_of(x: Value) -> Shape:
        if reduction:
            return (rows, x.shape[-1]) if x in (value, value.args[0]) else x.shape
        return (_POINTWISE_ROWS, 64, 2)

    def stand_in(arg: Value) -> Value:
        if arg.op in SCALARS:
            number = _ANY_NUMBER if value.dtype.is_floating_point else 1
            return arg if arg.op == "number" else values.number(number)
        layouts.append(Layout(shape_of(arg), dense_strides(shape_of(arg)), arg.dtype))
        return values.tensor_input(len(layouts) - 1, shape_of(arg), arg.dtype)

    args = [stand_in(arg) for arg in value.args]
    strides = [layout.strides for layout in layouts[: len(value.attrs)]]
    result = values.make(value.op, args, strides, shape_of(value), value.dtype)
    layout = Layout(result.shape, dense_strides(result.shape), result.dtype)
    return Plan(device.type, tuple(layouts), 0, 0, (Output(result, layout),))


def _agrees(plan: Plan, choice: Any, device: torch.device) -> bool:
    choices = {plan.outputs[0].value: choice}
    kernel = Executable(plan, lambda p, sizes, to, _: lower(p, sizes, choices, to), lambda _: None)
    try:
        with autocast_off():
            problem = _difference(plan, kernel, device)
    except Exception:
        log.debug("the probe of %s failed", plan.outputs[0].value, exc_info=True)
        return False
    if problem:
        log.debug("%s with %s is not ATen's: %s", plan.outputs[0].value, choice, problem)
    return not problem


def _difference(plan: Plan, kernel: Executable, device: torch.device) -> str | None:
    value, rows = plan.outputs[0].value, plan.inputs[0].shape[0]
    many = plan if rows >= _ROWS else _alone(value, _ROWS, device)
    first, *rest = samples.random_inputs(many, Hints(()), device)
    if value.op not in formulas.REDUCTIONS and not rest and first.is_floating_point():
        _spread_out(first.view(-1))
    batches = list(first.split(rows))[:32]
    if value.op in formulas.REDUCTIONS and value.dtype.itemsize == 2:
        batches += _near_ties(many, first, rest).split(rows)
    batches = [batch.clone() for batch in batches if len(batch) == rows]  # each is aligned
    runs = kernel.run, reference.Reference(plan)
    got, want = (torch.cat([run([batch, *rest])[0] for batch in batches]) for run in runs)
    return samples.difference([got], [want])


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
    before = reference.run(plan, [rows, *rest])[0][:, 0]
    for knob in knobs.unbind(1):
        for bit in reversed(range(15)):  # a search by halves, among the positive numbers
            knob += 1 << bit
            knob -= (reference.run(plan, [rows, *rest])[0][:, 0] != before).short() << bit
    return rows
