"""Prints a section with matrix products: the prefetch of its weights, and the loop of its dots."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from fuserope.ir import index
from fuserope.ir.attributes import WARP
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine
from fuserope.ir.sizes import quotient
from fuserope.ir.values import toposort
from fuserope.kernels.codegen.triton_arithmetic import type_name
from fuserope.kernels.codegen.triton_section import SectionPrinter
from fuserope.kernels.codegen.triton_walks import WalkPrinter
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.schedule.walks import ALONG, nested, walks_of

_VECTOR = 16
_PREFETCH = (
    'tl.inline_asm_elementwise("cp.async.bulk.prefetch.L2.global [$1], {}; // $0", "=r,l", [{}], '
    "tl.int32, False, 1)"
)


class ProductPrinter(WalkPrinter):
    def __init__(self, other: SectionPrinter) -> None:
        super().__init__(other)
        self.memory.pads_with_zeros = True
        self.loops: dict[object, list[Expr]] = defaultdict(list)
        """The dots that share a loop, by its turns."""
        self.sums: dict[Expr, str] = {}

    def begin(self, section: Section) -> None:
        """A prefetch only fills the L2 cache, which sees every write. So it needs no wait."""
        assert section.tile
        for dot in section.dots:
            self.loops[dot.attrs.walk.tiles].append(dot)
            if first := self.memory.firsts.get(replace(dot.attrs.columns, role=ALONG)):
                self.memory.firsts[dot.attrs.columns] = first
            if dot.attrs.prefetched and self.arithmetic.target.launches_early:
                self._prefetch(dot, WARP * section.tile.warps)
        self.wait([section], then_start=True)

    def _prefetch(self, dot: Expr, threads: int) -> None:
        """Each thread asks for one part of a row, if those are whole, aligned vectors."""
        (walk, columns, _), weight, memory = dot.attrs, dot.args[2], self.memory
        if weight.op != "load" or columns.is_ragged or not isinstance(walk.end, int):
            return
        address = index.dot(weight.attrs.at, memory.layouts[weight.attrs.slot].strides)
        start = address.substitute(dict.fromkeys(walk.vars, Affine())) + walk.start
        parts, vector = threads // columns.tile, _VECTOR // weight.dtype.itemsize
        length = quotient(walk.end - walk.start, parts * vector)
        aligned = all(
            quotient(n, vector) is not None for n in (start.constant, *dict(start.terms).values())
        )
        dense = (
            dict(address.terms).get(walk.vars[-1]) == 1
            and nested(walk.vars, [address]) == walk.vars
        )
        if length and aligned and dense and not any(var.source for var, _ in address.terms):
            offsets = f"{memory.offset(start)} + tl.arange(0, {parts})[None, :] * {length * vector}"
            pointers = f"{self.code.buffer(weight.attrs.slot)} + {offsets}"
            self.code.line(_PREFETCH.format(length * _VECTOR, pointers))

    def _needs(self, term: Expr) -> Any:
        return () if term.op == "dot" else super()._needs(term)

    def _text(self, term: Expr) -> str:
        if term.op != "dot":
            return super()._text(term)
        if term not in self.sums:
            self._sum_up(self.loops[term.attrs.walk.tiles])
        # Without a loop, Triton would start the sum from whatever is added to it next.
        looped = term.attrs.walk.tiles != 1 or self.arithmetic.interpreted
        return f"tl.trans({self.sums[term] if looped else _opaque(self.sums[term], term.dtype)})"

    def _sum_up(self, dots: list[Expr]) -> None:
        """The weight is the left operand: Triton would not pipeline a single row there."""
        code, height, (walk, columns, _) = self.code, self.memory.height, dots[0].attrs
        for dot in dots:
            self.sums[dot] = code.name("sum")
            code.line(f"{self.sums[dot]} = tl.zeros(({columns.tile}, {height}), tl.float32)")
        walks = list(dict.fromkeys(dot.attrs.walk for dot in dots))
        factors = [factor for dot in dots for factor in dot.args[1:]]
        read = (
            var for x in toposort(factors) for at in x.index for var, _ in at.terms if var.source
        )
        for var in read:
            if not walks_of(var.source.vars).intersection(walks):  # such as a row's expert
                self.memory.read_index(var)
        with self._loop(walks, factors):
            for dot in dots:
                x = self._factor(dot.args[1], height, walk.tile)
                weight, total = self._factor(dot.args[2], columns.tile, walk.tile), self.sums[dot]
                code.line(f"{total} = tl.dot({weight}, tl.trans({x}), {total})")

    def _factor(self, term: Expr, rows: int, columns: int) -> str:
        tile = self.term(term)
        if self.arithmetic.interpreted:  # it cannot multiply bfloat16
            tile = self.arithmetic.cast(tile, term.dtype, torch.float32)
        elif any(x.op == "load" and x.dtype.itemsize == 1 for x in toposort([term])):
            tile = _opaque(tile, term.dtype)  # Triton reorders a dot that depends on bytes
        return self.code.let("v", f"tl.broadcast_to({tile}, ({rows}, {columns}))")


def _opaque(tile: str, dtype: torch.dtype) -> str:
    """A copy of `tile` whose origin the compiler cannot see."""
    move = '"mov.b16 $0, $1;", "=h,h"' if dtype.itemsize == 2 else '"mov.b32 $0, $1;", "=r,r"'
    return f"tl.inline_asm_elementwise({move}, [{tile}], {type_name(dtype)}, False, 1)"
