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
from fuserope.ir.attributes import Order, Slices
from fuserope.ir.plan import Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.primitives import formulas, images
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.alone import alone
from fuserope.kernels.exact.cpu_formulas import cpu_candidates
from fuserope.kernels.exact.orders import FULL_GRID, aten_order, columns
from fuserope.kernels.exact.products import cublas_order
from fuserope.kernels.exact.verify import known_verdict, verify
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.launch.tables import every_pattern, fits_a_table
from fuserope.kernels.lower import BY_TABLE, Lowered, lower
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import Target

log = logging.getLogger("fuserope.kernels")

_ROWS = 128
_KNOBS = 4
"""Each 16-bit element can bring a result about 2⁸ times closer to a tie."""


def row_count(value: Value, hints: Hints) -> int:
    return hints.of(product(value.shape[:-1])) // columns(value, hints)


def _orders(value: Value, rows: int, hints: Hints) -> list[Any]:
    """ATen's order for a reduction, paired with each variant if it has several."""
    if value.op == "argmax":  # any order will do
        return [0]
    order, variants = aten_order(value, rows, hints), formulas.ENTRIES[value.op].variants
    return [(order, n) if variants > 1 else order for n in range(variants if order else 0)]


def candidates(value: Value, hints: Hints, device: torch.device | None = None) -> list[Any]:
    """The choices of formula that might be ATen's at these sizes, on `device` if one is given."""
    if device and device.type == "cpu":
        return cpu_candidates(value, hints)
    if value.op in formulas.REDUCTIONS:
        return _orders(value, row_count(value, hints), hints)
    if value.op in formulas.PRODUCTS:
        order = cublas_order(value, hints, device) if device else Slices(1, value.dtype)
        return [order] * bool(order)
    if device and value.op == "depthwise" and not _is_atens_own(value, hints, device):
        return []
    return [*range(formulas.ENTRIES[value.op].variants), *[BY_TABLE] * fits_a_table(value)]


class Probe:
    """Runs `value` alone with one `choice` of formula, at a row count that gets that choice."""

    def __init__(self, value: Value, choice: Any, hints: Hints, device: torch.device) -> None:
        varies = isinstance(choice, Order) and choice != aten_order(value, _ROWS, hints)
        rows = min(row_count(value, hints), FULL_GRID + 1) if varies else _ROWS
        rows *= 8 if value.op in images.GROUP_NORMS else 1  # each gives one scale and one shift
        self.plan = alone(value, rows, hints, device)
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
        many = self.plan if rows >= _ROWS else alone(value, _ROWS, Hints(()), self.device)
        first, *rest = samples.random_inputs(many, Hints(()), self.device)
        if value.op not in formulas.REDUCTIONS and not rest and first.is_floating_point():
            _spread_out(first.as_strided([first.numel()], [1]))
        if value.op in ("amax", "argmax"):
            _tie(first[::2])
        if value.op in images.GROUP_NORMS:
            first += 1.5  # so that the mean matters
        if value.op == "batch_norm":
            rest[1].abs_()  # the variance
        batches = list(first.split(rows))[:32]
        if value.op in formulas.REDUCTIONS and value.dtype.itemsize == 2 and value.op != "amax":
            batches += _near_ties(many, first, rest).split(rows)
        return [*rest, *(batch.clone() for batch in batches if len(batch) == rows)]  # all aligned

    def _in_batches(self, run: Callable[..., Any], given: list[Tensor]) -> list[Tensor]:
        others = len(self.plan.inputs) - 1
        return [torch.cat([run(batch, *given[:others])[0] for batch in given[others:]])]


def _is_atens_own(convolution: Value, hints: Hints, device: torch.device) -> bool:
    """Whether ATen runs it itself. cuDNN picks its kernel by shape, so no probe could tell."""
    x, weight = (
        torch.empty_strided(
            *map(hints.of_all, (arg.shape, strides)), dtype=arg.dtype, device=device
        )
        for arg, strides in zip(convolution.args[:2], convolution.attrs)
    )
    return uses_own_depthwise_kernel(x, weight, *(arg.attrs.number for arg in convolution.args[3:]))


def _tie(rows: Tensor) -> None:
    """Make zeros of both signs the largest numbers of `rows`, and give a few rows a NaN."""
    rows.copy_(torch.where(rows.abs() > 0.5, rows * 0, -1))
    rows[::8, -1] = torch.nan


def _spread_out(x: Tensor) -> None:
    """Puts all 16-bit numbers, and random ones of every magnitude, among normal ones."""
    parts = x.view(8, -1)
    parts[0], parts[1] = (every_pattern(dtype, x.device) for dtype in (torch.bfloat16, torch.half))
    parts[2] *= every_pattern(torch.bfloat16, x.device)
    parts[3:6] *= 4


def _near_ties(plan: Plan, rows: Tensor, rest: Sequence[Tensor]) -> Tensor:
    """Increase a few elements of each row, as far as ATen's first result for it stays equal."""
    rows = rows.clone()
    first = rows if rows.dim() == 2 else rows[:, 0]
    knobs = first.view(torch.int16)[:, 1 : 1 + _KNOBS].zero_()

    def results() -> Tensor:
        return Reference(plan)(rows, *rest)[0].flatten(1)[:, 0]

    before = results()
    for knob in knobs.unbind(1):
        for bit in reversed(range(15)):  # a search by halves, among the positive numbers
            knob += 1 << bit
            knob -= (results() != before).short() << bit
    return rows
