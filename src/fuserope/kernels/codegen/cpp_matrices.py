"""Prints the section of a gated-delta step as C++ loops.

Inductor makes three passes over all the states, and writes the new ones twice. These loops finish
one head while its state is in the cache. They keep only vectors, and compute a matrix again
wherever it is needed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fuserope.ir.expr import Expr
from fuserope.ir.index import Var
from fuserope.ir.values import Unsupported, in_order
from fuserope.kernels.codegen.cpp_section import Loops, held_as, summed
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.sections import Assignment, Section


def _has_lanes(term: Expr) -> bool:
    return any(map(lanes_of, term.vars))


class MatrixLoops(Loops):
    def section(self, section: Section) -> None:
        if not (column := section.column):
            return super().section(section)
        self.column, self.halves = column, {}
        matrices = [a for a in section.assignments if a.lanes.extents]
        # A sum along the keys takes a pass over the matrix. Each term waits for so many of them.
        waits: dict[Expr, int] = {}
        sums = defaultdict(list)
        for term in section.terms:
            waits[term] = max((waits[arg] for arg in term.args), default=0)
            if term.op == "lane_sum" and column in term.vars:
                sums[waits[term]].append(term)
                waits[term] += 1
        last = max([0, *sums, *(waits[a.value] for a in matrices)])
        _check_reads(section, matrices)
        heads = section.rows[:-1] or (Var("row", 1),)
        with self._loops(heads, f"for collapse({len(heads)}) nowait", ""):
            for done in range(last + 2):
                for term in (x for x in section.terms if waits[x] == done and not _has_lanes(x)):
                    self._keep(term)
                self._pass(sums[done], matrices if done == last else ())
            with self._loops([column], "", "simd"):
                vectors = (a for a in section.assignments if a not in matrices)
                self._store({a.place: self._term(a.value) for a in vectors})

    def _keep(self, term: Expr) -> None:
        """Computes a number, or a vector along the columns."""
        if term.op == "turned" or term in self.code.known:
            return
        if self.column not in term.vars:
            self._term(term)
            return
        element = self._vector(term)
        with self._loops([self.column], "", "simd"):
            self.code.line(f"{element} = {self._text(term)};")
        self.code.known[term] = element

    def _vector(self, term: Expr) -> str:
        """Declares one of zeros, and returns its element."""
        name, at = self.code.name("v"), self.coordinates.setdefault(self.column, "column")
        self.code.line(f"{held_as(term.dtype)} {name}[{self.column.extent}] = {{}};")
        return f"{name}[{at}]"

    def _pass(self, sums: Sequence[Expr], stores: Iterable[Assignment]) -> None:
        totals = {term: self._vector(term) for term in sums}
        keys = {tuple(summed(term)) for term in sums} | {a.lanes.vars for a in stores}
        if len(keys) > 1:
            raise Unsupported("its matrices are cut in different places")
        for lanes in keys:
            with self._loops(lanes, "", ""):
                roots = [*(term.args[0] for term in sums), *(a.value for a in stores)]
                for term in in_order(roots, lambda x: () if x in self.code.known else x.args):
                    if self.column not in term.vars:
                        self._term(term)
                with self._loops([self.column], "", "simd"):
                    for term, total in totals.items():
                        self.code.line(f"{total} += {self._term(term.args[0])};")
                    self._store({a.place: self._term(a.value) for a in stores})
        for term, total in totals.items():
            self.code.known[term] = total


def _check_reads(section: Section, matrices: Sequence[Assignment]) -> None:
    """The last pass overwrites each element as soon as it has read it."""
    places = {assignment.place for assignment in matrices}
    slots = {place.attrs.slot for place in places}
    loads = {x for x in section.terms if x.op == "load" and x.attrs.slot in slots and _has_lanes(x)}
    if not loads <= places:
        raise Unsupported("these loops would overwrite what they still read")
