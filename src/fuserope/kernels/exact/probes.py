"""Finds out which formula has the bits of this build of ATen on this device.

A probe runs one library op alone, in the dtypes of the model, since ATen may pick its kernel by
them. A 16-bit result hides nearly every wrong last bit of a sum, so the rows of a reduction are
first moved to where its result is about to round the other way. A function of one 16-bit tensor is
tried on every input that there is.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off, uses_own_depthwise_kernel
from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.plan_text import digest
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, dense_strides, product
from fuserope.ir.values import SCALARS, Unsupported, Value
from fuserope.kernels import reference
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.orders import ROW_COUNTS, aten_order, columns
from fuserope.kernels.exact.verdicts import Verdict
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.launch.tables import every_pattern, fits_a_table
from fuserope.kernels.lower import BY_TABLE, Lowered, lower
from fuserope.kernels.target import Target

log = logging.getLogger("fuserope.kernels")

_ROWS = 128
_POINTWISE_ROWS = 4096
_KNOBS = 4
"""Each 16-bit element can bring a result about 2⁸ times closer to a tie."""
# Its reciprocal differs between float32 and float64 arithmetic.
_ANY_NUMBER = 0.013
_verdicts: LruCache[bool] = LruCache(512)


def row_count(value: Value, hints: Hints) -> int:
    return hints.of(product(value.shape[:-1])) // columns(value)


def candidates(value: Value, rows: int) -> list[Any]:
    """The choices of formula that might be ATen's."""
    if value.op in formulas.REDUCTIONS:
        return list(filter(None, [aten_order(value, rows)]))
    return list(range(formulas.ENTRIES[value.op].variants))


def _tried(value: Value, rows: int) -> list[Any]:
    return [*candidates(value, rows), *[BY_TABLE] * fits_a_table(value)]


class _Probe(NamedTuple):
    plan: Plan
    choice: Any
    device: torch.device

    @property
    def key(self) -> tuple[Hashable, ...]:
        return digest(self.plan), self.choice

    def known(self) -> bool | None:
        held = _verdicts.get((*self.key, self.device))
        return Verdict(self.device, *self.key).stored() if held is None else held

    def passes(self) -> bool:
        known = self.known()
        return _verdicts.put((*self.key, self.device), _agrees(self) if known is None else known)

    def lower(self, plan: Plan, sizes: Sequence[int], target: Target, *_: Any) -> Lowered:
        return lower(plan, sizes, {self.plan.outputs[0].value: self.choice}, target)


def _probes(plan: Plan, hints: Hints, device: torch.device) -> Iterator[tuple[Value, list[_Probe]]]:
    """Each library op with its choices, for every row count that it may meet."""
    smallest = Hints([min(size, 2) for size in hints.values])
    for value in filter(formulas.is_library, plan.values):
        if value.op == "depthwise" and not _is_atens_own(value, hints, device):
            continue
        counts = {row_count(value, hints)}
        if not isinstance(product(value.shape[:-1]), int):
            fewest = max(row_count(value, smallest), 1)
            counts |= {max(fewest, rows) for rows in ROW_COUNTS}
        for rows in sorted(counts):
            yield value, [_probe(value, rows, choice, device) for choice in _tried(value, rows)]


def _is_atens_own(convolution: Value, hints: Hints, device: torch.device) -> bool:
    """cuDNN picks its kernel by shape, so a probe at another shape would prove nothing."""
    x, weight = (
        torch.empty_strided(
            *map(hints.of_all, (arg.shape, strides)), dtype=arg.dtype, device=device
        )
        for arg, strides in zip(convolution.args[:2], convolution.attrs)
    )
    return uses_own_depthwise_kernel(x, weight, *(arg.attrs[0] for arg in convolution.args[3:]))


def _probe(value: Value, rows: int, choice: Any, device: torch.device) -> _Probe:
    varies = value.op in formulas.REDUCTIONS and choice != aten_order(value, _ROWS)
    return _Probe(_alone(value, rows if varies else _ROWS, device), choice, device)


def confirmed(
    plan: Plan, hints: Hints, device: torch.device, hopeful: bool = False
) -> set[tuple[Value, Any]]:
    """Each library op of `plan` with the choices that pass. If `hopeful`, no probe is run."""
    found = set()
    for value, probes in _probes(plan, hints, device):
        passing = (x for x in probes if (x.known() is not False if hopeful else x.passes()))
        found |= {(value, probe.choice) for probe in itertools.islice(passing, 1)}
    return found


def programs_needed(plan: Plan, hints: Hints, device: torch.device) -> Iterator[Program]:
    """Of the probes that have not run yet."""
    for _, probes in _probes(plan, hints, device):
        for probe in itertools.takewhile(lambda x: not x.known(), probes):
            with suppress(Unsupported):
                if probe.known() is None and probe.choice != BY_TABLE:
                    yield from probe.lower(probe.plan, (), Target.of(device)).programs


def _alone(value: Value, rows: int, device: torch.device) -> Plan:
    layouts: list[Layout] = []
    reduction = value.op in formulas.REDUCTIONS

    def shape_of(x: Value) -> Shape:
        if (width := columns(value)) > 1:
            return rows, width, x.shape[-1]
        if value.op == "depthwise":
            outer = (_POINTWISE_ROWS, 64) if x in (value, value.args[0]) else (64, 1)
            return (*outer, x.shape[2]) if len(x.shape) == 3 else (64,)
        if reduction:
            return (rows, x.shape[-1]) if x in (value, value.args[0]) else x.shape
        return (_POINTWISE_ROWS, 64, 2)

    def stand_in(arg: Value) -> Value:
        if arg.op in SCALARS:
            number = _ANY_NUMBER if value.dtype.is_floating_point else 1
            return arg if arg.op == "number" else values.number(number)
        order = (0, 2, 1) if columns(value) > 1 else None
        layouts.append(Layout(shape_of(arg), dense_strides(shape_of(arg), order), arg.dtype))
        return values.tensor_input(len(layouts) - 1, shape_of(arg), arg.dtype)

    args = [stand_in(arg) for arg in value.args]
    strides = [layout.strides for layout in layouts[: len(value.attrs)]]
    result = values.make(value.op, args, strides, shape_of(value), value.dtype)
    layout = Layout(result.shape, dense_strides(result.shape), result.dtype)
    return Plan(device.type, tuple(layouts), 0, 0, (Output(result, layout),))


def _agrees(probe: _Probe) -> bool:
    plan, value = probe.plan, probe.plan.outputs[0].value
    try:
        with autocast_off():
            problem = _difference(plan, Executable(plan, probe.lower, lambda _: None), probe.device)
    except Exception:
        log.debug("the probe of %s failed", value, exc_info=True)
        return False
    if problem:
        log.debug("%s with %s is not ATen's: %s", value, probe.choice, problem)
    Verdict(probe.device, *probe.key).store(not problem)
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
