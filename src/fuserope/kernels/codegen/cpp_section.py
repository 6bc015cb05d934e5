"""Prints one section as C++ loops: its rows outside, and its lanes inside.

Each row first computes what does not vary along the lanes, such as its sums, and then stores. With
a `column`, a row is a whole matrix, which stays in the cache. What varies along the column is then
kept in vectors, and what varies along both axes is computed again wherever it is needed.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from fuserope.ir import index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Var
from fuserope.ir.plan import Layout
from fuserope.ir.values import Unsupported, toposort
from fuserope.kernels.codegen.cpp_code import HELD, NARROW, OPERATIONS, CppCode, literal
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.sections import Assignment, Section

MAX_COLUMNS = 4096
MAX_STEP = 16
"""A vector loop with a longer step reads a cache line for each element, and loses to ATen."""


def _has_lanes(term: Expr) -> bool:
    return any(map(lanes_of, term.vars))


def _converted(step: str, text: str, dtype: torch.dtype) -> str:
    return f"{step}_{NARROW[dtype]}({text})" if dtype in NARROW else text


def _check_reads(group: Sequence[Assignment], written: set[int]) -> None:
    """Raises `Unsupported` if a loop reads other elements of a tensor than those it stores."""
    terms = toposort((a.value for a in group), lambda x: x.args if _has_lanes(x) else ())
    loads = {x for x in terms if x.op == "load" and x.attrs.slot in written and _has_lanes(x)}
    if not loads <= {assignment.place for assignment in group}:
        raise Unsupported("these loops would overwrite what they still read")


class LoopPrinter:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.code, self.layouts = CppCode(), layouts
        self.coordinates: dict[Var, str] = {}
        self.halves: dict[Expr, tuple[Expr, str]] = {}
        self.column: list[Var] = []

    def section(self, section: Section) -> None:
        terms, written = section.terms, {a.place.attrs.slot for a in section.assignments}
        if unknown := {x.dtype for x in terms} - HELD.keys():
            raise Unsupported(f"C++ loops have no {unknown.pop()}")
        if section.column and section.column.extent > MAX_COLUMNS:
            raise Unsupported("its vectors would not fit on the stack")
        self.column, self.halves = [section.column] if section.column else [], {}
        loads = [term for term in terms if term.op == "load"]
        for low, high in self._pairs(loads).items():
            self.halves |= {low: (low, "<< 16"), high: (low, "& 0xFFFF0000")}
        groups = defaultdict(list)
        for assignment in section.assignments:
            groups[assignment.lanes].append(assignment)
        rows = [var for var in section.rows if var not in self.column]
        alone = len(groups) == 1 and written.isdisjoint(x.attrs.slot for x in loads)
        if alone and not (self.column or any(term.binds for term in terms)):
            ((lanes, group),) = groups.items()
            self._pointwise([*rows, *lanes.vars], group)
            return
        with self._shared_loops(rows):
            for term in (x for x in terms if not _has_lanes(x)):
                self._keep(term)
            for lanes, group in groups.items():
                _check_reads(group, written)
                steps = dict(self._address(group[0].place).terms)
                inner = sorted([*lanes.vars, *self.column], key=lambda var: steps.get(var) == 1)
                with self._vectorised(inner, [a.value for a in group]):
                    self._store(group)

    def _pointwise(self, variables: Sequence[Var], group: Sequence[Assignment]) -> None:
        """Print plain loops. The last is the vector loop, even if it is dynamic or the only one."""
        with ExitStack() as stack:
            if len(variables) == 1:
                stack.enter_context(self._loops(variables, "for simd nowait"))
            else:
                stack.enter_context(self._shared_loops(variables[:-1]))
                stack.enter_context(self._vectorised(variables[-1:], [a.value for a in group]))
            self._store(group)

    def _shared_loops(self, rows: Sequence[Var]) -> AbstractContextManager[None]:
        """Open loops whose iterations are divided among the threads."""
        return self._loops(rows or [Var("row", 1)], f"for collapse({len(rows) or 1}) nowait")

    @contextmanager
    def _loops(self, variables: Sequence[Var], pragma: str = "") -> Iterator[None]:
        if pragma and variables:
            self.code.line(f"#pragma omp {pragma}")
        with ExitStack() as stack:
            for var in variables:
                i = self._coordinate(var)
                loop = f"for (int64_t {i} = 0; {i} < {self.code.size(var.extent)}; {i}++)"
                stack.enter_context(self.code.braces(loop))
            yield

    @contextmanager
    def _vectorised(self, variables: Sequence[Var], needed: Sequence[Expr]) -> Iterator[None]:
        """Open loops whose last is a vector loop, and hoist what does not vary in it."""
        with self._loops(variables[:-1]):
            for term in self._unknown(needed):
                if term.vars.isdisjoint(variables[-1:]):
                    self._term(term)
                elif term.op == "load":
                    step = dict(self._address(term).terms).get(variables[-1], 0)
                    if not isinstance(step, int) or abs(step) > MAX_STEP:
                        raise Unsupported("C++ loops would transpose without tiles")
            with self._loops(variables[-1:], "simd"):
                yield

    def _coordinate(self, var: Var) -> str:
        return self.coordinates.setdefault(var, f"i{len(self.coordinates)}")

    def _keep(self, term: Expr) -> None:
        """Computes a number, or a vector along the column."""
        if term.vars.isdisjoint(self.column):
            self._term(term)
            return
        (column,), name = self.column, self.code.name("v")
        element = f"{name}[{self._coordinate(column)}]"
        self.code.line(f"{HELD[term.dtype]} {name}[{column.extent}];")
        text = self._column_sum(term, self.column) if term.op == "column_sum" else None
        with self._loops(self.column, "" if term.op == "row_sum" else "simd"):
            self.code.line(f"{element} = {text or self._text(term)};")
        self.code.known[term] = element

    def _row_sum(self, term: Expr) -> str:
        """Puts the row into an array, piece by piece, and adds that up."""
        (width, order, boxes), row = term.attrs, self.code.name("row")
        self.code.line(f"{HELD[term.dtype]} {row}[{width}];")
        for box, part in zip(boxes, term.args):
            with self._vectorised(box.vars, [part]):
                self.code.line(f"{row}[{self._offset(box.index[0])}] = {self._term(part)};")
        return f"row_sum<{order.lanes}>({row})"

    def _column_sum(self, term: Expr, column: Sequence[Var]) -> str:
        """Adds up one column of a matrix, or all of them side by side."""
        (box,), (part,), sums = term.attrs.boxes, term.args, self.code.name("sums")
        count, at = (column[0].extent, self._coordinate(column[0])) if column else (1, "0")
        self.code.line(f"Cascade<{HELD[term.dtype]}, {count}> {sums};")
        with self._loops(box.vars):
            with self._vectorised(column, [part]):
                self.code.line(f"{sums}.low[{at}] += {self._term(part)};")
            self.code.line(f"{sums}.carry({self._offset(box.index[0])} + 1);")
        return f"{sums}.total({at})"

    def _store(self, group: Sequence[Assignment]) -> None:
        values = {assignment.place: self._term(assignment.value) for assignment in group}
        for low, high in self._pairs(values).items():
            word = f"bits({values.pop(low)}) >> 16 | (bits({values.pop(high)}) & 0xFFFF0000)"
            self.code.line(f"*(Pair*)&{self._element(low)} = {word};")
        for place, value in values.items():
            self.code.line(f"{self._element(place)} = {_converted('store', value, place.dtype)};")

    def _pairs(self, accesses: Iterable[Expr]) -> dict[Expr, Expr]:
        """Pair up neighbours in bfloat16: as one 32-bit word, they come apart with no shuffle."""
        narrow = [x for x in accesses if x.dtype == torch.bfloat16 and sys.byteorder == "little"]
        free, pairs = {(x.attrs.slot, self._address(x)): x for x in narrow}, {}
        for slot, address in list(free):
            both = (slot, address), (slot, address + 1)
            interleaved = any(lanes_of(var) and step == 2 for var, step in address.terms)
            if interleaved and all(key in free for key in both):
                low, high = map(free.pop, both)
                pairs[low] = high
        return pairs

    def _address(self, load: Expr) -> Affine:
        slot, at = load.attrs
        if any(var.source for coordinate in at for var, _ in coordinate.terms):
            raise Unsupported("C++ loops read no indices")
        return index.dot(at, self.layouts[slot].strides)

    def _offset(self, at: Affine) -> str:
        terms = sorted((self.coordinates[var], step) for var, step in at.terms)
        steps = [f"{i} * {self.code.size(step)}" for i, step in terms]
        return " + ".join([*steps, self.code.size(at.constant)])

    def _element(self, load: Expr) -> str:
        return f"{self.code.buffer(load.attrs.slot)}[{self._offset(self._address(load))}]"

    def _unknown(self, roots: Sequence[Expr]) -> list[Expr]:
        """The terms that `roots` still need, each after its arguments. A sum prints its own."""
        known = self.code.known
        found = toposort(roots, lambda x: () if x in known or x.binds else x.args)
        return [term for term in found if term not in known]

    def _term(self, term: Expr) -> str:
        for part in self._unknown([term]):
            text = self._text(part)
            self.code.known[part] = name = self.code.name("v")
            self.code.line(f"const {HELD[part.dtype]} {name} = {text};")
        return self.code.known[term]

    def _text(self, term: Expr) -> str:
        if term in self.halves:
            first, selection = self.halves[term]
            return f"number(*(Pair*)&{self._element(first)} {selection})"
        if term.op == "load":
            return _converted("load", self._element(term), term.dtype)
        if term.op in ("number", "nothing"):
            return literal(float(term.attrs.number if term.attrs else 0))
        if term.op == "argument":
            return self.code.number(term.attrs.slot)
        if term.op == "row_sum":
            return self._row_sum(term)
        if term.op == "column_sum":
            return self._column_sum(term, ())
        if term.op not in OPERATIONS:
            raise Unsupported(f"C++ loops have no {term.op}")
        text = OPERATIONS[term.op].format(*map(self._term, term.args))
        if term.op == "mul" and term.dtype not in NARROW:
            return f"opaque({text}, zero)"
        return text if term.op in ("neg", "select") else _converted("round", text, term.dtype)
