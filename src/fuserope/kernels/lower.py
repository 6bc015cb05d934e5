"""Lowers a plan to the launches that compute it. Nearly always that is one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from fuserope.ir import values
from fuserope.ir.plan import GLUE, Layout, Output, Plan
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, Size, dense_strides, product
from fuserope.ir.values import Unsupported, Value, in_order
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.codegen.cpp import emit_cpp
from fuserope.kernels.codegen.triton_kernel import emit
from fuserope.kernels.schedule.pieces import MAX_LANES, Store
from fuserope.kernels.schedule.sections import Section, schedule, updates_in_place
from fuserope.kernels.schedule.tiling import launches
from fuserope.kernels.target import Target

BY_ATEN = "by ATen"
BY_TABLE = "by a table"
"""For a function of one 16-bit tensor: ATen computes it once, for every bit pattern."""
TABLE_SHAPE = (2**16,)
Choices = Mapping[Value, Any]
"""For each library op, the `choice` to expand it with, `BY_ATEN` or `BY_TABLE`."""
_MOVEMENT = ("input", "permute", "slice", "reshape", "expand", "cast", "put", "nothing", "add")


@dataclass(frozen=True)
class Lowered:
    """Buffers are numbered: the inputs, `by_aten`'s results, the tables, the `allocations`."""

    by_aten: Plan | None
    """Runs first, as PyTorch ops."""
    tables: tuple[Value, ...]
    """The library ops that are read from a table."""
    allocations: tuple[Layout, ...]
    """The outputs, then the scratch buffers."""
    programs: tuple[Program, ...]
    assumptions: tuple[Size, ...]
    """It is valid for the sizes that make all of these positive."""

    @property
    def source(self) -> str:
        return "\n\n".join(program.source for program in self.programs)


lowerings: LruCache[Lowered] = LruCache(128)


def lower(plan: Plan, sizes: Sequence[int], choices: Choices, target: Target) -> Lowered:
    """Raises `Unsupported`, naming a value of `plan` if it can."""
    key = plan, tuple(sizes), tuple(choices.items()), target
    return lowerings.get_or_make(key, lambda: _lower(plan, sizes, choices, target))


def _lower(plan: Plan, sizes: Sequence[int], choices: Choices, target: Target) -> Lowered:
    delegated = [value for value in plan.values if choices.get(value) == BY_ATEN]
    tables = tuple(value for value in plan.values if choices.get(value) == BY_TABLE)
    originals: dict[Value, Value] = {}
    by_aten: list[Output] = []

    def substitute(old: Value, new: Value) -> Value:
        if old in delegated:
            slot = len(plan.inputs) + delegated.index(old)
            by_aten.append(Output(old, _dense(old.shape, old.dtype)))
            return values.tensor_input(slot, old.shape, old.dtype)
        if old in tables:
            slot = len(plan.inputs) + len(delegated) + tables.index(old)
            new = values.make("lookup", new.args[:1], (slot,), old.shape, old.dtype)
        new = formulas.expand(new, choices.get(old))
        originals.update({part: old for part in in_order([new]) if part not in originals})
        return new

    expanded = plan.rewritten(substitute)
    first = replace(plan, outputs=tuple(by_aten), writes=()) if by_aten else None
    stages = partial(_Stages, expanded, first, tables, target)
    try:
        try:
            return stages(Hints(sizes), partial_sums=True).lower()
        except Unsupported:
            if not any(value.op == "total" for value in expanded.values):
                raise
            return stages(Hints(sizes), partial_sums=False).lower()
    except Unsupported as problem:
        problem.value = problem.value and originals.get(problem.value)
        raise


def _dense(shape: Shape, dtype: Any) -> Layout:
    return Layout(shape, dense_strides(shape), dtype)


class _Stages:
    """A second launch finishes sums over rows, and writes that cannot be done in place."""

    def __init__(
        self,
        plan: Plan,
        by_aten: Plan | None,
        tables: tuple[Value, ...],
        target: Target,
        hints: Hints,
        partial_sums: bool,
    ) -> None:
        self.plan, self.by_aten, self.hints, self.target = plan, by_aten, hints, target
        self.tables, self.partial_sums = tables, partial_sums
        self.layouts = [*plan.inputs, *(o.layout for o in (by_aten.outputs if by_aten else ()))]
        self.layouts += [_dense(TABLE_SHAPE, value.dtype) for value in tables]
        self.given = len(self.layouts)

    def lower(self) -> Lowered:
        stores = [Store(self._buffer(output.layout), output.value) for output in self.plan.outputs]
        stores += [Store(write.target, write.value) for write in self.plan.writes]
        programs = []
        while stores:
            stage, stores = self._stage(stores)
            programs += stage
        allocations, assumptions = tuple(self.layouts[self.given :]), tuple(self.hints.assumptions)
        return Lowered(self.by_aten, self.tables, allocations, tuple(programs), assumptions)

    def _buffer(self, layout: Layout) -> Value:
        self.layouts.append(layout)
        return values.tensor_input(len(self.layouts) - 1, layout.shape, layout.dtype)

    def _stage(self, stores: list[Store]) -> tuple[list[Program], list[Store]]:
        """The launches that need not wait for one another, and the stores that are left."""
        pending = {v for v in in_order(s.value for s in stores) if self._needs_launch(v)}
        later = [store for store in stores if pending.intersection(in_order([store.value]))]
        now = [store for store in stores if store not in later]
        prepared: dict[Value, Store] = {}
        for total in in_order(store.value for store in later):
            if total in pending and not pending.intersection(in_order(total.args)):
                prepared[total] = self._prepare(total)

        sections = self._schedule(now + list(prepared.values()))
        if unsafe := self._unsafe_writes(now, sections):
            copies = [self._buffer(_dense(s.value.shape, s.value.dtype)) for s in unsafe]
            now = [s for s in now if s not in unsafe]
            now += [Store(copy, store.value) for copy, store in zip(copies, unsafe)]
            later += [replace(store, value=copy) for copy, store in zip(copies, unsafe)]
            sections = self._schedule(now + list(prepared.values()))
        if not sections:
            return [], later
        if self.target.backend == "cpp":
            return [emit_cpp(sections, self.layouts, self.plan.kind)], later
        programs, partial_rows = [], dict[int, int]()
        divisible = self.plan.kind == GLUE and not self.plan.writes
        for part in launches(sections) if divisible else [sections]:
            program, rows = emit(part, self.layouts, self.hints, self.target, self.plan.kind)
            programs.append(program)
            partial_rows |= rows
        finished = {t: self._finish(t, store, partial_rows) for t, store in prepared.items()}
        new = values.rewrite((s.value for s in later), lambda old, v: finished.get(old, v))
        return programs, [replace(store, value=new[store.value]) for store in later]

    def _schedule(self, stores: list[Store]) -> list[Section]:
        tiled = self.target.backend != "cpp"
        sections = schedule(stores, self.layouts, self.hints, self.plan, tiled)
        for section in sections:
            for slot in {a.place.attrs[0] for a in section.assignments if a.summed}:
                parts = [a.lanes.extents for a in section.assignments if a.place.attrs[0] == slot]
                places = {a.place for a in section.assignments if a.place.attrs[0] == slot}
                columns = sum(map(math.prod, parts))
                if len(places) < len(parts) or columns != product(self.layouts[slot].shape):
                    raise Unsupported("a section covers only part of a sum over rows")
        return sections

    def _unsafe_writes(self, stores: list[Store], sections: list[Section]) -> list[Store]:
        read = {term.attrs[0] for s in sections for term in s.terms if term.op == "load"}
        return [s for s in stores if s.slot in read and not updates_in_place(sections, s.slot)]

    def _sums_in_registers(self, total: Value) -> bool:
        kept = product(total.shape)
        leading = all(size == 1 for size in total.shape[: max(total.attrs)])
        return self.partial_sums and leading and isinstance(kept, int) and kept <= MAX_LANES

    def _needs_launch(self, value: Value) -> bool:
        """A loop in the kernel that uses it sums a `total` only if its terms are plain loads."""
        if value.op != "total":
            return False
        parts = in_order(value.args)
        if all(part.op != "input" or part.attrs[0] >= self.given for part in parts):
            return False
        return self._sums_in_registers(value) or any(part.op not in _MOVEMENT for part in parts)

    def _prepare(self, total: Value) -> Store:
        (terms,) = total.args
        if not self._sums_in_registers(total):
            return Store(self._buffer(_dense(terms.shape, terms.dtype)), terms)
        row = self._buffer(_dense(total.shape, total.dtype))
        return Store(values.expand(row, terms.shape), terms, summed=True)

    def _finish(self, total: Value, store: Store, partial_rows: dict[int, int]) -> Value:
        if not store.summed:
            return total.with_args([store.target])
        shape = (partial_rows[store.slot], product(total.shape))
        self.layouts[store.slot] = _dense(shape, total.dtype)
        partial = values.tensor_input(store.slot, shape, total.dtype)
        return values.reshape(values.total(partial, (0,)), total.shape)
