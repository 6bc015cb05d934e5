"""Prints sections as C++ loops, for large regions on the CPU.

Inductor turns a swap of channels into scalar gathers or masks. In a section, each channel's partner
is a plain strided load, which the C++ compiler vectorises.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fuserope.ir import index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Var
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints, product
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.codegen.cpp_code import (
    OPERATIONS,
    STORED,
    CppCode,
    literal,
    narrowed,
    widened,
)
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.sections import Section

MIN_ELEMENTS = 2**16
"""Below this, a call from Inductor's code costs more than it saves."""


def is_worthwhile(plan: Plan, hints: Hints) -> bool:
    """Plans with indices, writes or float16 are left to Inductor."""
    dtypes = {value.dtype for value in plan.values}
    size = sum(hints.of(product(output.layout.shape)) for output in plan.outputs)
    gathers = any(value.op == "take" for value in plan.values)
    return dtypes <= STORED.keys() and not (plan.writes or gathers) and size >= MIN_ELEMENTS


def emit_cpp(sections: Sequence[Section], layouts: Sequence[Layout], stem: str) -> Program:
    printer = _CppPrinter(layouts)
    code = printer.code
    code.line("#pragma omp parallel num_threads(threads)")
    with code.braces(""):
        for section in sections:
            printer.section(section)
    typed = tuple((slot, layouts[slot].dtype) for slot in sorted(code.buffers))
    numbers = tuple(sorted(code.numbers))
    parameters = [
        "int threads",
        *(f"{STORED[dtype]}* __restrict {code.buffer(slot)}" for slot, dtype in typed),
        *(f"double {code.number(slot)}" for slot in numbers),
        *(f"int64_t {name}" for name in code.sizes.values()),
    ]
    name, source = code.function(stem, parameters)
    return Program(name, source, typed, numbers, tuple(code.sizes), "1", 0, True)


def _held_as(dtype: torch.dtype) -> str:
    return "double" if dtype == torch.float64 else "float"


class _CppPrinter:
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
                i = self.coordinates[var] = self.code.name("i")
                loop = f"for (int64_t {i} = 0; {i} < {self.code.size(var.extent)}; {i}++)"
                stack.enter_context(self.code.braces(loop))
            yield

    def section(self, section: Section) -> None:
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
        free, pairs = {(x.attrs[0], self._address(x)): x for x in narrow}, {}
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
        code, slot, address = self.code, load.attrs[0], self._address(load)
        steps = [f"{self.coordinates[var]} * {code.size(step)}" for var, step in address.terms]
        return f"{code.buffer(slot)}[{' + '.join([*sorted(steps), code.size(address.constant)])}]"

    def _term(self, term: Expr) -> str:
        if term not in self.code.known:
            text = self._text(term)
            self.code.known[term] = name = self.code.name("v")
            self.code.line(f"const {_held_as(term.dtype)} {name} = {text};")
        return self.code.known[term]

    def _text(self, term: Expr) -> str:
        narrow = term.dtype == torch.bfloat16
        if term in self.halves:
            first, selection = self.halves[term]
            return f"number(*(Pair*)&{self._element(first)} {selection})"
        if term.op == "load":
            return widened(self._element(term), term.dtype)
        if term.op in ("number", "nothing"):
            return literal(float(term.attrs[0] if term.attrs else 0))
        if term.op == "argument":
            return self.code.number(term.attrs[0])
        if term.op == "lane_sum":
            return self._sum(term)
        if term.op == "live_lanes":
            return self._term(term.args[0])
        text = OPERATIONS[term.op].format(*map(self._term, term.args))
        return f"to_bf16({text})" if narrow and term.op != "neg" else text

    def _sum(self, term: Expr) -> str:
        total = self.code.name("sum")
        self.code.line(f"{_held_as(term.dtype)} {total} = 0;")
        lanes = sorted(term.binds, key=lambda var: var.name[1])  # type: ignore[index]
        with self._loops(lanes, "", f"simd reduction(+:{total})"):
            self.code.line(f"{total} += {self._term(term.args[0])};")
        return total
