"""Prints the loads and stores of a tile, as wide and as few as the addresses allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import sympy

from fuserope.ir import index
from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine, Var
from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, Size, span
from fuserope.kernels.codegen.code import Code
from fuserope.kernels.schedule.lanes import Lanes, lanes_of
from fuserope.kernels.schedule.pieces import INTERLEAVINGS

_OUT_OF_RANGE = "index out of bounds"


@dataclass(frozen=True)
class Access:
    slot: int
    address: Affine
    lanes: Lanes
    interleaving: int = 1
    """Each lane stands for this many neighbouring elements."""


@dataclass
class AccessPrinter:
    code: Code
    layouts: Sequence[Layout]
    hints: Hints
    int64_offsets: bool
    interpreted: bool
    term: Callable[[Expr], str]
    """Prints an index that is loaded at run time."""
    coordinates: dict[Var, str] = field(default_factory=dict)
    """The code for each row variable."""
    height: int = 1
    row_masks: list[str] = field(default_factory=list)
    _in_range: dict[str, None] = field(default_factory=dict)

    def load(self, element: Expr) -> str:
        access = self._access(element, None)
        run, phase = self._as_run(access)
        if run.interleaving > 1 and not self._in_bounds(run):
            run, phase = access, 0
        tile = self.code.let("x", f"tl.load({self._operands(run)})")
        return self.pick(tile, run.lanes.width, run.interleaving, phase)

    def store(self, stores: Sequence[tuple[Expr, Lanes, str]]) -> None:
        """Print the stores, each given as its place, its lanes and the code of its value."""
        runs: dict[Access, dict[int, tuple[Access, str]]] = defaultdict(dict)
        for place, lanes, value in stores:
            access = self._access(place, lanes)
            run, phase = self._as_run(access)
            runs[run][phase] = access, value
        for run, phases in runs.items():
            parts = list(phases.values())
            if len(phases) == run.interleaving > 1:
                parts = [
                    (run, self._interleaved([phases[i][1] for i in sorted(phases)], run.lanes))
                ]
            for access, value in parts:
                self.code.line(f"tl.store({self._operands(access, value)})")

    def assert_indices(self) -> None:
        """Print assertions that the indices read so far were in range, as ATen has them."""
        for condition in self._in_range:
            self.code.known[condition, "asserted"] = condition
            if self.interpreted:  # it skips `device_assert`
                self.code.line(f'assert tl.min(({condition}).to(tl.int32)), "{_OUT_OF_RANGE}"')
            else:
                self.code.line(f'tl.device_assert({condition}, "{_OUT_OF_RANGE}")')
        self._in_range.clear()

    def position(self, coordinate: Affine) -> str:
        """The value of an index."""
        return f"({self._offset(Access(0, coordinate, _lanes(coordinate)))[0]}).to(tl.int64)"

    def live(self, lanes: Lanes, interleaving: int = 1) -> list[str]:
        """Conditions that exclude the padding."""
        conditions = []
        for position, extent in enumerate(lanes.extents):
            inner, outer = lanes.place(position)
            if extent * inner < outer:
                column = self.columns(lanes.width * interleaving)
                column += f" % {outer * interleaving}" if position else ""
                conditions.append(
                    self.code.let("live", f"{column} < {extent * inner * interleaving}")
                )
        return conditions

    def live_rows(self, tile: str) -> str:
        """`tile` with zeros in the rows that are padding."""
        return f"tl.where({' & '.join(self.row_masks)}, {tile}, 0.0)" if self.row_masks else tile

    def broadcast(self, tile: str, width: int) -> str:
        return f"tl.broadcast_to({tile}, ({self.height}, {width}))"

    def _access(self, element: Expr, lanes: Lanes | None) -> Access:
        slot, at = element.attrs
        address = index.dot(at, self.layouts[slot].strides)
        # An index that is read at run time is checked even if its stride is 0.
        steps = {var: 0 for c in at for var, _ in c.terms if var.source} | dict(address.terms)
        address = Affine(address.constant, frozenset(steps.items()))
        return Access(slot, address, lanes or _lanes(address))

    def _as_run(self, access: Access) -> tuple[Access, int]:
        """The contiguous run that a strided access is part of, and its place in each group."""
        steps, lanes = dict(access.address.terms), access.lanes
        step = steps.get(lanes.vars[-1]) if lanes.extents else None
        gathered = any(var.source and any(map(lanes_of, var.source.vars)) for var in steps)
        if step not in INTERLEAVINGS or gathered:
            return access, 0
        phase = int(sympy.sympify(access.address.constant).as_coeff_Add()[0]) % step
        return Access(access.slot, access.address + -phase, lanes, step), phase

    def _in_bounds(self, run: Access) -> bool:
        layout, (low, high) = self.layouts[run.slot], run.address.bounds(self.hints)
        end = span(layout.shape, layout.strides)
        return not self.hints.less(low, 0) and self.hints.less(high + run.interleaving - 1, end)

    def columns(self, width: int) -> str:
        columns = f"tl.arange(0, {width})[None, :]"
        return self.code.let("lane", columns + (".to(tl.int64)" if self.int64_offsets else ""))

    def _operands(self, access: Access, value: str | None = None) -> str:
        """The pointers, the value if any, and the mask."""
        code, width = self.code, access.lanes.width * access.interleaving
        masks = self.row_masks + self.live(access.lanes, access.interleaving)
        offset, checks = self._offset(access)
        # The tile's full shape makes Triton give all the loads one layout.
        pointers = f"{code.buffer(access.slot)} + {self.broadcast(offset, width)}"
        mask = [code.let("mask", " & ".join(masks + checks))] if masks or checks else []
        return ", ".join([pointers, *([value] if value else []), *mask])

    def _offset(self, access: Access) -> tuple[str, list[str]]:
        """The code of the offset, and the conditions that its run-time indices are in range."""
        code, offsets, masks = self.code, [], []
        for var, step in sorted(access.address.terms, key=self._printing_order):
            if var.source:
                position, inside = self.read_index(var)
                offsets.append(times(position, code.size(step)))
                masks.append(inside)
            elif not lanes_of(var):
                offsets.append(times(self.coordinates[var], code.size(step)))
        parts = [code.let("at", " + ".join(offsets))] if offsets else []
        parts += [code.size(access.address.constant)] if access.address.constant != 0 else []
        return " + ".join(parts + (self._lane_offsets(access) or [self.columns(1)])), masks

    def _printing_order(self, term: tuple[Var, Size]) -> tuple[int, str]:
        return -abs(self.hints.of(term[1])), self.coordinates.get(term[0], "")

    def _lane_offsets(self, access: Access) -> list[str]:
        lanes, steps, factor = access.lanes, dict(access.address.terms), access.interleaving
        # Digits of the column number, innermost first: [lowest column, end, step in memory].
        digits = [[1, factor, 1]] if factor > 1 else []
        for position in reversed(range(len(lanes.extents))):
            inner, outer = (count * factor for count in lanes.place(position))
            step = steps.get(lanes.vars[position], 0)
            if (
                digits
                and digits[-1][1] == inner
                and step == digits[-1][2] * (inner // digits[-1][0])
            ):
                digits[-1][1] = outer
            elif step != 0:
                digits.append([inner, outer, step])
        width, offsets = lanes.width * factor, []
        for inner, outer, step in digits:
            digit = self.columns(width) + (f" % {outer}" if outer < width else "")
            digit += f" // {inner}" if inner > 1 else ""
            offsets.append(times(self.code.let("lane", digit), self.code.size(step)))
        return offsets

    def read_index(self, var: Var) -> tuple[str, str]:
        """A run-time index, and whether it is in range. Nothing is accessed where it is not."""
        position, extent = f"{self.term(var.source)}.to(tl.int64)", self.code.size(var.extent)
        position = self.code.let("index", position)
        if var.name == ("read", True):
            wrapped = f"tl.where({position} < 0, {position} + {extent}, {position})"
            position = self.code.let("index", wrapped)
        inside = self.code.let("live", f"({position} >= 0) & ({position} < {extent})")
        padding = [f"~{mask}" for mask in self._padding(var.source)]  # has no index
        if (condition := " | ".join([inside, *padding]), "asserted") not in self.code.known:
            self._in_range[condition] = None
        return position, inside

    def _padding(self, index: Expr) -> list[str]:
        """The conditions that hold outside the padding of the tile that holds `index`."""
        return [*self.row_masks, *self.live(_lanes(index))]

    def pick(self, tile: str, width: int, interleaving: int, phase: int) -> str:
        while interleaving > 1:
            interleaving //= 2
            halves = f"tl.split(tl.reshape({tile}, ({self.height}, {width * interleaving}, 2)))"
            if halves not in self.code.known:
                self.code.known[halves] = f"{self.code.name('x')}, {self.code.name('x')}"
                self.code.line(f"{self.code.known[halves]} = {halves}")
            tile, phase = self.code.known[halves].split(", ")[phase % 2], phase // 2
        return tile

    def _interleaved(self, tiles: list[str], lanes: Lanes) -> str:
        if len(tiles) == 1:
            return self.broadcast(tiles[0], lanes.width)
        even, odd = (self._interleaved(tiles[i::2], lanes) for i in (0, 1))
        shape = f"({self.height}, {lanes.width * len(tiles)})"
        return self.code.let("y", f"tl.reshape(tl.join({even}, {odd}), {shape})")


def times(factor: str, step: str) -> str:
    return factor if step == "1" else f"{factor} * {step}"


def _lanes(x: Affine | Expr) -> Lanes:
    """The lanes that `x` varies along, or else a single column."""
    return next(filter(None, map(lanes_of, x.vars)), Lanes((), 1))
