"""Prints a section whose products run through rings, and hands values between them and Triton."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fuserope.ir.expr import Expr
from fuserope.ir.primitives.entry import Helper
from fuserope.ir.values import toposort
from fuserope.kernels.codegen.ring_ptx import RingCode
from fuserope.kernels.codegen.triton_section import SectionPrinter
from fuserope.kernels.codegen.triton_walks import WalkPrinter
from fuserope.kernels.schedule.products import WEIGHT
from fuserope.kernels.schedule.rings import PANEL, Chain, Ring, Rows, shared_bytes
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.schedule.walks import ALONG
from fuserope.kernels.target import TYPE_NAMES

_MEMORY = Helper(
    "ring_memory({})",
    '''
@triton.jit
def ring_memory(size):
    """The address of the last bytes of shared memory, which the launch adds to Triton's own.

    Those follow the static ones, for which this is the only declaration.
    """
    return tl.inline_asm_elementwise(
        """{ .shared .align 128 .b8 anchor[128]; .reg .b32 start, end; mov.u32 start, anchor;
        mov.u32 end, %dynamic_smem_size; add.u32 end, end, start; add.u32 end, end, 128;
        sub.u32 $0, end, $1; }""", "=r,r", [size], tl.int32, False, 1
    )
''',
)
_HOLD = Helper(
    "hold({}, {}, {}, {})",
    '''
@triton.jit
def hold(x, start, pitch, length):
    """Stores the first `length` columns of `x` to shared memory, eight at a time."""
    x = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 2, 2, 2))
    even, odd = tl.split(x)
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    x0, x4 = tl.split(x04)
    x2, x6 = tl.split(x26)
    x1, x5 = tl.split(x15)
    x3, x7 = tl.split(x37)
    column = 8 * tl.arange(0, x.shape[1])[None, :]
    address = start + tl.arange(0, x.shape[0])[:, None] * pitch + 2 * column
    tl.inline_asm_elementwise(
        """{ .reg .pred p; .reg .b32 a, b, c, d; setp.gt.s32 p, $2, 0; mov.u32 $0, 0;
        mov.b32 a, {$3, $4}; mov.b32 b, {$5, $6}; mov.b32 c, {$7, $8}; mov.b32 d, {$9, $10};
        @p st.shared.v4.b32 [$1], {a, b, c, d}; }""", "=&r,r,r,h,h,h,h,h,h,h,h",
        [address, length - column, x0, x1, x2, x3, x4, x5, x6, x7], tl.int32, False, 1
    )
''',
)
_START = "rings"
_READ = 'tl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=r,r", [{}], tl.float32, False, 1)'
_WRITE = (
    'tl.inline_asm_elementwise("st.shared.f32 [$1], $2; mov.u32 $0, 0;", "=&r,r,r", [{}, {}], '
    "tl.int32, False, 1)"
)


def reserve_rings(printer: SectionPrinter, sections: Sequence[Section]) -> None:
    """Prints the address of the memory that the rings of each section take in turn."""
    if size := max(shared_bytes(section.rings) for section in sections):
        printer.code.shared = size
        printer.code.line(f"{_START} = {printer.arithmetic.use(_MEMORY, str(size))}")


class RingPrinter(WalkPrinter):
    def begin(self, section: Section) -> None:
        self.memory.pads_with_zeros, self.rings, self.summed = True, section.rings, False
        self.statistics = 0
        for ring, start, code in self._placed():
            self._run(ring, start, code.fill(code.weights))
            self.code.early.update(rows.slot for chain in ring.chains for rows in chain.weights)
        self.wait([section], then_start=True)
        for ring, start, code in self._placed():
            if ring.chains[0].streamed:
                self._run(ring, start, code.fill([len(code.weights)]))

    def _placed(self) -> Iterator[tuple[Ring, int, RingCode]]:
        """Each ring, with the offset of its memory."""
        for number, ring in enumerate(self.rings):
            before, kind = self.rings[:number], TYPE_NAMES[ring.chains[0].dots[0].args[2].dtype]
            warp = sum(len(x.chains) for x in before)
            yield ring, shared_bytes(before), RingCode(ring, warp, kind.replace("fp", "f"))

    def _chains(self) -> Iterator[tuple[Ring, Chain, int]]:
        for ring, start, _ in self._placed():
            yield from ((ring, x, start + n * ring.warp_bytes) for n, x in enumerate(ring.chains))

    def _run(self, ring: Ring, start: int, lines: Sequence[str]) -> None:
        """Prints a block of PTX. With scalar operands, every thread runs it."""
        pointers = [self._pointer(rows) for chain in ring.chains for rows in chain.operands]
        streamed = ring.chains[0].streamed
        rows = f"tl.cast({self.code.size(streamed.walk.end) if streamed else 0}, tl.int32)"
        self.code.line('tl.inline_asm_elementwise("""')
        for line in lines:
            self.code.line(f"    {line}")
        operands = ", ".join([f"{_START} + {start}", rows, *pointers])
        self.code.line(f'""", "=r,r,r{",l" * len(pointers)}", [{operands}], tl.int32, False, 1)')

    def _pointer(self, rows: Rows) -> str:
        """Of the program's first row. It has all rows of the left factor."""
        columns = replace(rows.walk, role=ALONG)
        first = self.memory.firsts.get(columns, 0) if rows.walk.role == WEIGHT else 0
        offset = f"{first} * {rows.stride} + {self.memory.size(rows.start)}"
        return self.code.let("at", f"{self.code.buffer(rows.slot)} + ({offset})")

    def _needs(self, term: Expr) -> Any:
        return () if term.op == "dot" else super()._needs(term)

    def _text(self, term: Expr) -> str:
        if term.op in ("single", "largest") and term.dtype == torch.float32:
            return self._without_layout(super()._text(term))
        if term.op != "dot":
            return super()._text(term)
        if not self.summed:
            self._sum_up()
        ring, chain, start = next(x for x in self._chains() if term in x[1].dots)
        width = term.attrs.columns.tile
        start += ring.sums_start + 4 * width * chain.dots.index(term)
        rows = f"tl.arange(0, {ring.height})[:, None] * {4 * width * len(chain.dots)}"
        return _READ.format(f"{_START} + {start} + {rows} + tl.arange(0, {width})[None, :] * 4")

    def _without_layout(self, statistic: str) -> str:
        """Passes a statistic of several rows through the memory that will hold the sums.

        Every thread has all of it. No store gives the left factor a layout, so Triton would take
        that one, and lay the whole factor into each thread.
        """
        ring, height = self.rings[0], self.memory.height
        if height == 1 or self.summed or self.statistics == PANEL:
            return statistic
        start = ring.sums_start + 4 * height * self.statistics
        places = self.code.let("at", f"{_START} + {start} + tl.arange(0, {height})[:, None] * 4")
        self.code.line(_WRITE.format(places, statistic))
        self.code.line("tl.debug_barrier()")
        self.statistics += 1
        return _READ.format(places)

    def _sum_up(self) -> None:
        held = [x for x in self._chains() if not x[1].streamed]
        factors = [chain.dots[0].args[1] for _, chain, _ in held]
        for load in (x for x in toposort(factors, self._needs) if x.op == "load"):
            self.term(load)  # before a statistic, so that they wait for memory together
        for (ring, chain, start), factor in zip(held, factors):
            shape = ring.height, chain.walk.tile
            tile = self.code.let("v", f"tl.broadcast_to({self.term(factor)}, {shape})")
            place = f"{_START} + {start + ring.depth * ring.stage_bytes}"
            sizes = map(str, (ring.held_pitch, ring.steps * ring.chunk))
            self.code.line(self.arithmetic.use(_HOLD, tile, place, *sizes))
        if held or self.statistics:
            self.code.line("tl.debug_barrier()")
        self.summed = True
        for ring, start, code in self._placed():
            self._run(ring, start, code.multiply())
        self.code.line("tl.debug_barrier()")
