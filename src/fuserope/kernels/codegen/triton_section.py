"""Prints the code of one section: its rows, its arithmetic and its reductions."""

from __future__ import annotations

from collections.abc import Sequence

from fuserope.ir import sizes
from fuserope.ir.expr import Expr
from fuserope.ir.index import Var
from fuserope.ir.plan import Layout
from fuserope.ir.primitives.entry import Helper
from fuserope.ir.sizes import Hints, product
from fuserope.ir.values import toposort
from fuserope.kernels.codegen.code import Code
from fuserope.kernels.codegen.triton_accesses import AccessPrinter
from fuserope.kernels.codegen.triton_arithmetic import TritonArithmetic, type_name
from fuserope.kernels.codegen.triton_lanes import LanePrinter
from fuserope.kernels.schedule.lanes import lanes_of
from fuserope.kernels.schedule.sections import Assignment, Section
from fuserope.kernels.schedule.threads import LANE_OPS
from fuserope.kernels.target import Target

_MAX_PREFETCH = 2**15
PREFETCH_PTX = (
    "{ .reg .pred p; .reg .b32 t, u; cvt.u32.u64 t, $1; and.b32 t, t, 15; mov.u32 u, %tid.x; "
    "or.b32 t, t, u; setp.eq.u32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; "
    "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }"
)
"""The first thread asks for `$2` bytes at `$1` to be in the L2 cache, if those are aligned."""
_PREFETCH = Helper(
    "prefetch({}, {})",
    f'''
@triton.jit
def prefetch(pointer, size):
    """By every 64th program."""
    size = tl.where(tl.program_id(0) % 64 == 0, size, 0)
    tl.inline_asm_elementwise("{PREFETCH_PTX}", "=&r,l,r", [pointer, size], tl.int32, False, 1)
''',
)


def lane_width(term: Expr) -> int:
    """The width of the lanes that `term` varies along. 0 if there are none."""
    return max((lanes.width for lanes in map(lanes_of, term.vars) if lanes), default=0)


def _streamed(section: Section, loads: list[Expr]) -> tuple[list[Expr], list[list[Assignment]]]:
    """The loads to begin with, and the stores in two stages, for rows that fill the registers.

    What every row reads, such as a weight, comes from the cache, and is loaded where it is used.
    What needs no statistic, such as a residual, is stored before the statistics begin.
    """
    rows, stored = set(section.rows), {a.lanes for a in section.assignments}
    first = [
        x
        for x in loads
        if rows <= x.vars and stored.issuperset(filter(None, map(lanes_of, x.vars)))
    ]
    late = [a for a in section.assignments if any(t.op in LANE_OPS for t in toposort([a.value]))]
    return first, [[a for a in section.assignments if a not in late], late]


class SectionPrinter:
    def __init__(
        self, layouts: Sequence[Layout], hints: Hints, target: Target, int64_offsets: bool
    ) -> None:
        self.code, self.arithmetic = Code(), TritonArithmetic(target)
        self.memory = AccessPrinter(
            self.code, layouts, hints, int64_offsets, self.arithmetic.interpreted, self.term
        )
        self.lanes = LanePrinter(self.memory, self.arithmetic)
        self.stored: set[Expr] = set()
        self.copies: dict[Expr, int] = {}

    def section(self, section: Section, height: int, program: str, together: int = 1) -> None:
        """Print `section`, which a multiple of `together` programs will run."""
        self.memory.height, self.memory.row_masks = height, []
        self.stored = {assignment.value for assignment in section.assignments}
        self._walk(section.rows, f"{program} * {height}", height, together)
        self._body(section)
        self.memory.assert_indices()

    def wait(self, prefetched: Sequence[Section], then_start: bool = False) -> None:
        """For the kernel ahead; see `early_launches`.

        The vectors of some sections, such as a norm's weight, are first asked into the L2 cache.
        That sees every write, so it needs no wait.
        """
        if not self.arithmetic.target.launches_early:
            return
        slots = {x.attrs.slot for section in prefetched for x in section.terms if x.op == "load"}
        for slot, layout in ((slot, self.memory.layouts[slot]) for slot in sorted(slots)):
            size = sizes.span(layout.shape, layout.strides) * layout.dtype.itemsize
            if len(layout.shape) == 1 and isinstance(size, int) and 16 <= size <= _MAX_PREFETCH:
                operands = self.code.buffer(slot), str(size // 16 * 16)
                self.code.line(self.arithmetic.use(_PREFETCH, *operands))
        self.code.line("tl.extra.cuda.gdc_wait()  # for the kernel before; see `early_launches`")
        if then_start:
            self.start_next()

    def start_next(self) -> None:
        if self.arithmetic.target.launches_early:
            self.code.line("tl.extra.cuda.gdc_launch_dependents()")

    def _body(self, section: Section) -> None:
        # All loads come first: the compiler cannot move one above a store that might alias it.
        loads = [term for term in section.terms if term.op == "load"]
        in_place = {x.attrs.slot for x in loads} & {a.place.attrs.slot for a in section.assignments}
        stages = [section.assignments]
        if section.shape and section.shape.streams and not in_place:
            loads, stages = _streamed(section, loads)
        for load in loads:
            self.term(load)
        for stage in stages:
            stores = [(a.place, a.lanes, self._operand(a.value, a.lanes.width)) for a in stage]
            if in_place:  # another thread may yet read what this one writes
                self.code.line("tl.debug_barrier()")
            self.memory.store(stores)

    def _walk(self, variables: Sequence[Var], first: str, height: int, together: int) -> None:
        """Give the variables the values that the rows from `first` on stand for."""
        code, count = self.code, product(var.extent for var in variables)
        rest = code.let("row", f"{first} + {self._steps(height)}")
        if sizes.quotient(count, height * together) is None:
            self.memory.row_masks = [code.let("live", f"{rest} < {code.size(count)}")]
        self._digits(variables, rest)

    def _steps(self, height: int) -> str:
        return f"tl.arange(0, {height})[:, None]" + (
            ".to(tl.int64)" if self.memory.int64_offsets else ""
        )

    def _digits(self, variables: Sequence[Var], rest: str) -> None:
        code = self.code
        for var in reversed(variables[1:]):
            self.memory.coordinates[var] = code.let("i", f"{rest} % {code.size(var.extent)}")
            rest = code.let("i", f"{rest} // {code.size(var.extent)}")
        self.memory.coordinates |= dict.fromkeys(variables[:1], rest)

    def term(self, term: Expr) -> str:
        """The variable that holds `term`, a tile or something that broadcasts to one."""
        known = self.code.known
        for part in toposort([term], lambda x: () if x in known else x.args):
            if part not in known:
                known[part] = self.code.let("v", self._text(part))
                self._note_copies(part)
        return known[term]

    def _text(self, term: Expr) -> str:
        op, dtype, arithmetic = term.op, term.dtype, self.arithmetic
        if op == "load":
            return self.memory.load(term)
        if op in ("number", "nothing"):
            return arithmetic.number(term.attrs.number if term.attrs else 0.0, dtype)
        if op == "argument":
            return f"tl.full((1, 1), {self.code.number(term.attrs.slot)}, tl.float64)"
        if op == "position":
            return self.memory.position(term.attrs.at)
        if op in LANE_OPS:
            return self.lanes.text(term, [self._operand(x, term.attrs.width) for x in term.args])
        if op == "live_lanes":
            tile = self._operand(term.args[0], term.attrs.lanes.width)
            return f"tl.where({' & '.join(self.memory.live(term.attrs.lanes))}, {tile}, 0.0)"
        args = [self._operand(arg, lane_width(term) or self._most(term)) for arg in term.args]
        if op == "lookup":
            position = f"{args[0]}.to(tl.uint16, bitcast=True).to(tl.int32)"
            return f"tl.load({self.code.buffer(term.attrs.slot)} + {position})"
        if op == "cast":
            convert = arithmetic.cast if term in self.stored else arithmetic.rounded
            return convert(args[0], term.args[0].dtype, dtype)
        return arithmetic.operation(op, args, dtype)

    def _note_copies(self, term: Expr) -> None:
        """Record how many lanes hold a value that has no lanes of its own. Folds make it over 1."""
        if term.op in LANE_OPS:
            self.copies[term] = term.attrs.result_width
        else:
            lost = term.op == "load" or lane_width(term)
            self.copies[term] = 1 if lost else self._most(term)

    def _most(self, term: Expr) -> int:
        return max((self.copies[arg] for arg in term.args), default=1)

    def _operand(self, term: Expr, width: int) -> str:
        """The code of `term`, in a shape that broadcasts to a tile of `width` lanes."""
        tile, copies, height = self.term(term), self.copies[term], self.memory.height
        if copies > width:
            one = f"tl.max(tl.reshape({tile}, ({height}, {width}, {copies // width})), 2)"
            return self.code.let("v", f"{one}.to({type_name(term.dtype)})")  # `max` widens
        while 1 < copies < width:
            copies *= 2
            tile = self.code.let("v", f"tl.reshape(tl.join({tile}, {tile}), ({height}, {copies}))")
        return tile
