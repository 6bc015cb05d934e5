"""Finds out which formula has the bits of this build of ATen on this device.

A probe runs one library op alone, with float32 results where the op allows it. A whole region is a
weak test of a sum's order, because bfloat16 outputs hide nearly every last-bit change of the sum.
"""

from __future__ import annotations

import logging
from collections.abc import Hashable
from typing import Any

import torch

from fuserope.ir import formulas, values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.sizes import Hints, Shape, dense_strides, product
from fuserope.ir.values import SCALARS, Value
from fuserope.kernels import reference, samples
from fuserope.kernels.cache import LruCache
from fuserope.kernels.executable import Executable
from fuserope.kernels.lower import lower
from fuserope.kernels.orders import MANY_ROWS, aten_order

log = logging.getLogger("fuserope.kernels")

_ROWS = 128
# Its reciprocal differs between float32 and float64 arithmetic.
_ANY_NUMBER = 0.013
_verdicts: LruCache[bool] = LruCache(512)


def row_count(value: Value, hints: Hints) -> int:
    return hints.of(product(value.shape[:-1]))


def candidates(value: Value, rows: int) -> list[Any]:
    """The choices of formula that might be ATen's."""
    if value.op in formulas.REDUCTIONS:
        return list(filter(None, [aten_order(value, rows)]))
    # cuBLAS picks its kernel by shape, so a probe at another shape would prove nothing.
    return [] if value.op == "matmul_by_two" else list(range(formulas.variants(value)))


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
            passing = (c for c in candidates(value, rows) if _passes(value, rows, c, device))
            if (choice := next(passing, None)) is not None:
                found.add((value, choice))
    return found


def _passes(value: Value, rows: int, choice: Any, device: torch.device) -> bool:
    varies = value.op in formulas.REDUCTIONS and choice != aten_order(value, _ROWS)
    plan = _alone(value, rows if varies else _ROWS, device)
    key: Hashable = plan.digest, choice, device
    return _verdicts.get_or_make(key, lambda: _agrees(plan, choice, device))


def _alone(value: Value, rows: int, device: torch.device) -> Plan:
    layouts: list[Layout] = []
    reduction = value.op in formulas.REDUCTIONS

    def dtype_of(x: Value) -> torch.dtype:
        return values.wide(x.dtype) if value.op in formulas.NORMS else x.dtype

    def shape_of(x: Value) -> Shape:
        if reduction:
            return (rows, x.shape[-1]) if x in (value, value.args[0]) else x.shape
        return (rows, 64, 2)

    def stand_in(arg: Value) -> Value:
        if arg.op in SCALARS:
            return arg if arg.op == "number" else values.number(_ANY_NUMBER)
        layouts.append(Layout(shape_of(arg), dense_strides(shape_of(arg)), dtype_of(arg)))
        return values.tensor_input(len(layouts) - 1, shape_of(arg), dtype_of(arg))

    args = [stand_in(arg) for arg in value.args]
    strides = [layout.strides for layout in layouts[: len(value.attrs)]]
    result = formulas.library(value.op, args, strides, shape_of(value), dtype_of(value))
    layout = Layout(result.shape, dense_strides(result.shape), result.dtype)
    return Plan(device.type, tuple(layouts), 0, 0, (Output(result, layout),))


def _agrees(plan: Plan, choice: Any, device: torch.device) -> bool:
    choices = {plan.outputs[0].value: choice}
    kernel = Executable(plan, lambda p, sizes, to, _: lower(p, sizes, choices, to), lambda _: None)
    draws = -(-_ROWS // plan.inputs[0].shape[0])
    try:
        for seed in range(min(draws, 32)):
            args = samples.random_inputs(plan, Hints(()), device, seed)
            if problem := samples.difference(kernel.run(args), reference.run(plan, args)):
                log.debug("%s with %s is not ATen's: %s", plan.outputs[0].value, choice, problem)
                return False
    except Exception:
        log.debug("the probe of %s failed", plan.outputs[0].value, exc_info=True)
        return False
    return True
