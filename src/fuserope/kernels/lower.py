"""Lowers a plan to the launches that compute it. Mostly that is one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fuserope.ir import values
from fuserope.ir.attributes import Parameter
from fuserope.ir.plan import Layout, Output, Plan, Write
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, Size, dense_strides, product
from fuserope.ir.structure import Structure, structure_of
from fuserope.ir.values import Unsupported, Value, toposort
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.codegen.cpp import emit_cpp
from fuserope.kernels.codegen.triton_kernel import emit
from fuserope.kernels.schedule.sections import Section, schedule, updates_in_place
from fuserope.kernels.schedule.stages import stages
from fuserope.kernels.schedule.tiling import launches
from fuserope.kernels.target import Target

BY_ATEN = "by ATen"
BY_TABLE = "by a table"
"""For a function of one 16-bit tensor: ATen computes it once, for every bit pattern."""
TABLE_SHAPE = (2**16,)
Choices = Mapping[Value, Any]
"""For each library op, the `choice` to expand it with, `BY_ATEN` or `BY_TABLE`."""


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
    borrowed: tuple[tuple[int, int], ...] = ()
    """Places in `allocations`: of a scratch buffer, and of the output whose memory it uses."""

    @property
    def source(self) -> str:
        return "\n\n".join(program.source for program in self.programs)


lowerings: LruCache[Lowered] = LruCache(128)


def lower(plan: Plan, sizes: Sequence[int], choices: Choices, target: Target) -> Lowered:
    """Lower `plan`, with a cache. Raises `Unsupported`, naming a value of `plan` if it can."""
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
            new = values.make("lookup", new.args[:1], Parameter(slot), old.shape, old.dtype)
        new = formulas.expand(new, choices.get(old))
        originals.update({part: old for part in toposort([new]) if part not in originals})
        return new

    expanded = plan.rewritten(substitute)
    first = replace(plan, outputs=tuple(by_aten), writes=()) if by_aten else None
    layouts = [*plan.inputs, *(output.layout for output in by_aten)]
    layouts += (_dense(TABLE_SHAPE, value.dtype) for value in tables)
    try:
        structure = structure_of(plan, Hints(sizes))
        return _Launches(expanded, layouts, target, Hints(sizes), structure).lower(first, tables)
    except Unsupported as problem:
        problem.value = problem.value and originals.get(problem.value)
        raise


def _dense(shape: Shape, dtype: Any) -> Layout:
    return Layout(shape, dense_strides(shape), dtype)


class _Launches:
    """A write that cannot be done in place goes to a scratch buffer, for a second launch."""

    def __init__(
        self, plan: Plan, layouts: list[Layout], target: Target, hints: Hints, structure: Structure
    ) -> None:
        self.plan, self.layouts, self.hints = plan, layouts, hints
        self.target, self.structure = target, structure

    def lower(self, by_aten: Plan | None, tables: tuple[Value, ...]) -> Lowered:
        given, plan = len(self.layouts), self.plan
        stores = [Write(self._buffer(output.layout), output.value) for output in plan.outputs]
        *first, stores = stages(
            [*stores, *plan.writes], given, self.layouts, self._scratch, self.hints
        )
        parts = [*map(self._schedule, first), *self._in_place(stores)]
        programs = tuple(x for part in parts if part for x in self._emit(part))
        allocations, assumptions = tuple(self.layouts[given:]), tuple(self.hints.assumptions)
        borrowed = _borrowed(parts, range(given, given + len(plan.outputs)), self.layouts)
        return Lowered(by_aten, tables, allocations, programs, assumptions, borrowed)

    def _in_place(self, stores: list[Write]) -> list[list[Section]]:
        """The last launch, and the one that copies what it could not write in place."""
        sections = self._schedule(stores)
        read = _read_slots(sections)
        unsafe = [x for x in stores if x.slot in read and not updates_in_place(sections, x.slot)]
        if not unsafe:
            return [sections]
        scratch = [Write(self._scratch(store.value), store.value) for store in unsafe]
        copies = [Write(store.target, x.target) for x, store in zip(scratch, unsafe)]
        safe = [store for store in stores if store not in unsafe]
        return [self._schedule(safe + scratch), self._schedule(copies)]

    def _scratch(self, value: Value) -> Value:
        return self._buffer(_dense(value.shape, value.dtype))

    def _buffer(self, layout: Layout) -> Value:
        self.layouts.append(layout)
        return values.tensor_input(len(self.layouts) - 1, layout.shape, layout.dtype)

    def _schedule(self, stores: list[Write]) -> list[Section]:
        device = self.plan.device
        return schedule(stores, self.layouts, self.hints, device, self.structure, self.target)

    def _emit(self, sections: list[Section]) -> list[Program]:
        if self.target.backend == "cpp":
            return [emit_cpp(sections, self.layouts, self.plan.kind)]
        parts = [sections] if self.plan.writes else launches(sections)
        return [emit(x, self.layouts, self.hints, self.target, self.plan.kind) for x in parts]


def _read_slots(sections: Sequence[Section]) -> set[int]:
    return {term.attrs.slot for x in sections for term in x.terms if term.op == "load"}


def _borrowed(
    parts: list[list[Section]], outputs: range, layouts: Sequence[Layout]
) -> tuple[tuple[int, int], ...]:
    """Finds the scratch buffers that are read for the last time before an output is written."""
    stored = [{a.place.attrs.slot for x in part for a in x.assignments} for part in parts]
    free, pairs = set(outputs).difference(*stored[:-1]), []
    kinds = [(layout.dtype, product(layout.shape)) for layout in layouts]
    for slot in sorted(
        set(range(outputs.stop, len(layouts))) - _read_slots(parts[-1]) - stored[-1]
    ):
        if output := next((x for x in sorted(free) if kinds[x] == kinds[slot]), None):
            free.remove(output)
            pairs.append((slot - outputs.start, output - outputs.start))
    return tuple(pairs)
