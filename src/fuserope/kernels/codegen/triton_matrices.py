"""Prints the section of a gated-delta step, whose tile is a block of one head's matrix.

Triton gives each tile a layout, and passes it on to the tiles that it meets. Moving a matrix to
the layout of a vector would cost more than the step, so vectors and numbers are kept from that.
"""

from __future__ import annotations

from fuserope.ir.expr import Expr
from fuserope.ir.index import Var
from fuserope.kernels.codegen.triton_arithmetic import type_name
from fuserope.kernels.codegen.triton_section import SectionPrinter, lane_width
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.target import triton_version


class MatrixPrinter(SectionPrinter):
    column: Var | None = None

    def section(self, section: Section, height: int, program: str, together: int = 1) -> None:
        """Print the section in an order that hides latency, which bounds a small batch.

        First all loads, then what can be computed while the state is on its way, then the new
        state and its store, and last the output.
        """
        self.column = column = section.column
        if not column:
            return super().section(section, height, program, together)
        code, memory = self.code, self.memory
        memory.height, memory.row_masks = height, []
        self.stored = {assignment.value for assignment in section.assignments}
        blocks = -(-column.extent // memory.height)
        self._digits(section.rows[:-1], code.let("row", f"{program} // {blocks}"))
        first = f"{program} % {blocks} * {memory.height}"
        memory.coordinates[column] = at = code.let("i", f"{first} + {self._steps(memory.height)}")
        if column.extent % memory.height:
            memory.row_masks = [code.let("live", f"{at} < {column.extent}")]
        late: set[Expr] = set()
        for term in section.terms:
            if (column in term.vars and lane_width(term)) or not late.isdisjoint(term.args):
                late.add(term)
        loads = [term for term in section.terms if term.op == "load"]
        # Where layouts meet, Triton 3.9 takes that of the last load. Loading the matrix last costs
        # a batch of one 7% of its time, so older versions keep the order.
        for term in sorted(loads, key=late.__contains__) if triton_version() >= (3, 9) else loads:
            self.term(term)
        code.line("tl.debug_barrier()")  # it also keeps the loads from sinking to their first use
        for term in (term for term in section.terms if term not in late):
            self.term(term)
        for a in sorted(section.assignments, key=lambda a: -a.lanes.width):
            tile = self._operand(a.value, a.lanes.width)
            # A whole matrix fills the registers. Triton 3.9 spills without this, and 3.6 with it.
            if blocks == 1 and a.lanes.width > 1 and triton_version() >= (3, 9):
                code.line("tl.debug_barrier()")
            memory.store([(a.place, a.lanes, tile)])
        memory.assert_indices()

    def _text(self, term: Expr) -> str:
        """The code of `term`. One that all columns share is a tile of one row."""
        memory = self.memory
        if not self.column or self.column in term.vars | term.binds:
            return super()._text(term)
        before, memory.height, memory.row_masks = (memory.height, memory.row_masks), 1, []
        if term.op == "joined" and (width := term.attrs.width) == 2:
            row = f"tl.reshape({memory.broadcast(self.term(term.args[0]), width)}, ({width},))"
            text = f"tl.full((1, 1), tl.sum({row}, 0), {type_name(term.dtype)})"
        else:
            text = super()._text(term)
        memory.height, memory.row_masks = before
        return text

    def _operand(self, term: Expr, width: int) -> str:
        """`term` for an op on a matrix. A vector is flattened first, and so loses its layout."""
        if not self.column:
            return super()._operand(term, width)
        tile, height = self.term(term), self.memory.height
        rows = height if self.column in term.vars else 1
        lanes = max(lane_width(term), self.copies[term])
        if (rows, lanes) in ((height, width), (1, 1)) or min(rows, lanes) > 1:
            return tile
        flat = f"tl.reshape(tl.broadcast_to({tile}, ({rows}, {lanes})), ({rows * lanes},))"
        return self.code.let("v", flat + ("[:, None]" if rows > 1 else "[None, :]"))
