"""Prints one section as C++ loops: its rows outside, and its lanes inside."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fuserope.ir import index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Var
from fuserope.ir.plan import Layout
from fuserope.ir.values import Unsupported
from fuserope.kernels.codegen.cpp_code import (
    OPERATIONS,
    CppCode,
    literal,
    narrowed,
    widened,
)
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.sections import Section


def summed(term: Expr) -> list[Var]:
    """The variables of a `lane_sum`, outermost first."""
    return sorted(term.binds or term.args[0].binds, key=lambda var: var.name[1])  # type: ignore[index]


def held_as(dtype: torch.dtype) -> str:
    return "double" if dtype == torch.float64 else "float"


class Loops:
    def __init__(self, layouts: Sequence[Layout]) -> None:
        self.code, self.layouts = CppCode(), layouts
        self.coordinates: dict[Var, str] = {}
        self.halves: dict[Expr, tuple[Expr, str]] = {}

    @contextmanager
    def _loops(self, variables: Sequence[Var], outermost: str, innermost: str) -> Iterator[None]:
        """The last two arguments are pragmas."""
        with ExitStack() as stack:
            for var in variables:
                for pragma, owner in ((outermost, variables[0]), (innermost, variables[-1])):
                    if pragma and var == owner:
                        self.code.line(f"#pragma omp {pragma}")
                i = self.coordinates.setdefault(var, self.code.name("i"))
                loop = f"for (int64_t {i} = 0; {i} < {self.code.size(var.extent)}; {i}++)"
                stack.enter_context(self.code.braces(loop))
            yield

    def section(self, section: Section) -> None:
        places = {assignment.place.attrs.slot for assignment in section.assignments}
        if any(term.op == "load" and term.attrs.slot in places for term in section.terms):
            raise Unsupported("these loops would overwrite what they still read")
        by_lanes = defaultdict(list)
        for assignment in section.assignments:
            by_lanes[assignment.lanes].append(assignment)
        self.halves = {}
        for low, high in self._pairs(term for term in section.terms if term.op == "load").items():
            self.halves |= {low: (low, "<< 16"), high: (low, "& 0xFFFF0000")}
        rows = section.rows or (Var("row", 1),)
        with self._loops(rows, f"for collapse({len(rows)}) nowait", ""):
            for term in section.terms:
                if not any(map(lanes_of, term.vars)):
                    self._term(term)
            for lanes, assignments in by_lanes.items():
                with self._loops(lanes.vars, "", "simd"):
                    self._store({a.place: self._term(a.value) for a in assignments})

    def _store(self, values: dict[Expr, str]) -> None:
        for low, high in self._pairs(values).items():
            word = f"bits({values.pop(low)}) >> 16 | (bits({values.pop(high)}) & 0xFFFF0000)"
            self.code.line(f"*(Pair*)&{self._element(low)} = {word};")
        for place, value in values.items():
            self.code.line(f"{self._element(place)} = {narrowed(value, place.dtype)};")

    def _pairs(self, accesses: Iterable[Expr]) -> dict[Expr, Expr]:
        """Neighbours in bfloat16 are one 32-bit word, which needs no shuffle to take apart."""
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
        return index.dot(at, self.layouts[slot].strides)

    def _element(self, load: Expr) -> str:
        code, slot, address = self.code, load.attrs.slot, self._address(load)
        steps = [f"{self.coordinates[var]} * {code.size(step)}" for var, step in address.terms]
        return f"{code.buffer(slot)}[{' + '.join([*sorted(steps), code.size(address.constant)])}]"

    def _term(self, term: Expr) -> str:
        if term not in self.code.known:
            text = self._text(term)
            self.code.known[term] = name = self.code.name("v")
            self.code.line(f"const {held_as(term.dtype)} {name} = {text};")
        return self.code.known[term]

    def _text(self, term: Expr) -> str:
        narrow = term.dtype == torch.bfloat16
        if term in self.halves:
            first, selection = self.halves[term]
            return f"number(*(Pair*)&{self._element(first)} {selection})"
        if term.op == "load":
            return widened(self._element(term), term.dtype)
        if term.op in ("number", "nothing"):
            return literal(float(term.attrs.number if term.attrs else 0))
        if term.op == "argument":
            return self.code.number(term.attrs.slot)
        if term.op == "lane_sum":
            return self._sum(term)
        if term.op in ("live_lanes", "turned"):
            return self._term(term.args[0])
        if term.op not in OPERATIONS:
            raise Unsupported(f"C++ loops have no {term.op}")
        text = OPERATIONS[term.op].format(*map(self._term, term.args))
        return f"to_bf16({text})" if narrow and term.op != "neg" else text

    def _sum(self, term: Expr) -> str:
        total = self.code.name("sum")
        self.code.line(f"{held_as(term.dtype)} {total} = 0;")
        with self._loops(summed(term), "", f"simd reduction(+:{total})"):
            self.code.line(f"{total} += {self._term(term.args[0])};")
        return total
