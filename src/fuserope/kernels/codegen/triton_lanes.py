"""Prints the terms that move numbers between the lanes of a tile, of which statistics are made."""

from __future__ import annotations

import itertools

import torch

from fuserope.ir.expr import Expr
from fuserope.kernels.codegen.triton_accesses import AccessPrinter
from fuserope.kernels.codegen.triton_arithmetic import TritonArithmetic, type_name
from fuserope.kernels.schedule.threads import Shuffle


class LanePrinter:
    """Has a method for each op of `LANE_OPS`, which takes the term and its tile."""

    def __init__(self, memory: AccessPrinter, arithmetic: TritonArithmetic) -> None:
        self.memory, self.code, self.arithmetic = memory, memory.code, arithmetic

    def text(self, term: Expr, tiles: list[str]) -> str:
        full = (self.memory.broadcast(tile, term.attrs.width) for tile in tiles)
        return str(getattr(self, f"_{term.op}")(term, *full))

    def _fold(self, term: Expr, tile: str) -> str:
        """The tile keeps its shape, and so its layout. Given a single column to broadcast, Triton
        may lay a whole row into each thread.
        """
        signs = " * (1 - 2 * tl.arange(0, 2))[None, None, :, None]" if term.attrs.subtracts else ""
        return self._over_pairs("tl.sum", tile, term.attrs, signs)

    def _side(self, term: Expr, tile: str) -> str:
        dtype, (width, _, distance, upper, _) = term.dtype, term.attrs
        bits = self.code.let("v", _bits(tile, dtype))
        both = self._over_pairs("tl.xor_sum", bits, term.attrs)
        partner = self.code.let("v", f"({both} ^ {bits}).to({type_name(dtype)}, bitcast=True)")
        is_upper = self.code.let("lane", f"({self.memory.columns(width)} & {distance}) != 0")
        return "tl.where({}, {}, {})".format(is_upper, *(tile, partner)[:: 1 if upper else -1])

    def _joined(self, term: Expr, tile: str) -> str:
        height, half, distance = self.memory.height, term.attrs.result_width, term.attrs.distance
        pairs = f"tl.reshape({tile}, ({height}, {half // distance}, 2, {distance}))"
        return f"tl.reshape(tl.sum({pairs}, 2), ({height}, {half}))"

    def _transpose(self, term: Expr, tile: str) -> str:
        return f"tl.reshape({self.memory.live_rows(tile)}, (1, {term.attrs.result_width}))"

    def _half(self, term: Expr, tile: str) -> str:
        height, half = self.memory.height, term.attrs.result_width
        beside = f"tl.permute(tl.reshape({tile}, ({height}, 2, {half})), (0, 2, 1))"
        return self.memory.pick(self.code.let("v", beside), half, 2, term.attrs.part)

    def _pick(self, term: Expr, tile: str) -> str:
        picked = term.attrs.result_width
        return self.memory.pick(tile, picked, term.attrs.width // picked, term.attrs.part)

    def _single(self, term: Expr, tile: str) -> str:
        """The number that all lanes hold, as an integer maximum: one instruction for a warp."""
        back = f".to({type_name(term.dtype)}, bitcast=True)"
        return self._maximum(_bits(tile, term.dtype), back, term.dtype)

    def _largest(self, term: Expr, tile: str) -> str:
        return self._maximum(tile, "", term.dtype)

    def _maximum(self, tile: str, cast: str, dtype: torch.dtype) -> str:
        """Each row's maximum. For one row it is a scalar, which forces no layout on other tiles."""
        if self.memory.height > 1:
            return f"tl.max({tile}, 1){cast}[:, None]"
        return f"tl.full((1, 1), tl.max(tl.max({tile}, 1), 0){cast}, {type_name(dtype)})"

    def _by_lane(self, term: Expr) -> str:
        dtype, (width, _, mask, numbers) = term.dtype, term.attrs
        lane = self.code.let("lane", f"{self.memory.columns(width)} & {mask}")
        distinct = (n for n in range(width) if n & mask == n)
        runs = [
            (next(run), number) for number, run in itertools.groupby(distinct, numbers.__getitem__)
        ]
        text = self.arithmetic.number(runs[0][1], dtype)
        for first, number in runs[1:]:
            text = f"tl.where({lane} < {first}, {text}, {self.arithmetic.number(number, dtype)})"
        return text

    def _over_pairs(self, function: str, tile: str, pairs: Shuffle, factor: str = "") -> str:
        height, width, distance = self.memory.height, pairs.width, pairs.distance
        shape = (height, width // (2 * distance), 2, distance)
        reduced = f"{function}(tl.reshape({tile}, {shape}){factor}, 2, keep_dims=True)"
        return f"tl.reshape(tl.broadcast_to({reduced}, {shape}), ({height}, {width}))"


def _bits(tile: str, dtype: torch.dtype) -> str:
    return f"{tile}.to(tl.int{8 * dtype.itemsize}, bitcast=True)"
