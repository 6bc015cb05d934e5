"""Prints a section whose tile lies on walks, with the loops of its statistics and stores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fuserope.ir.expr import Expr
from fuserope.ir.index import Affine
from fuserope.ir.sizes import Size, floor_divide, normal, product, quotient
from fuserope.ir.values import toposort
from fuserope.kernels.codegen.triton_accesses import Access, AccessPrinter, times
from fuserope.kernels.codegen.triton_lanes import LanePrinter
from fuserope.kernels.codegen.triton_section import SectionPrinter
from fuserope.kernels.schedule.lanes import Lanes
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.schedule.walks import ALONG, Walk, index_terms, walks_of

_VECTOR = 8


class _WalkAccesses(AccessPrinter):
    """An access has only the axes that it varies along, so a row's operands are loaded once."""

    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        self.firsts: dict[Walk, str] = {}
        """How far the current tile lies from the start of each walk that has several."""
        self.pads_with_zeros = False

    def size(self, size: Size) -> str:
        """The code of `size`, assumed to stay a multiple of 8 if it is, so that loads vectorise."""
        if isinstance(size, int) or quotient(size, _VECTOR) is not None:
            return self.code.size(size)
        rounded = normal(_VECTOR * floor_divide(size, _VECTOR))
        return self.code.size(size if self.hints.less(rounded, size) else rounded)

    def positions(self, walk: Walk, first: int = 0, step: int = 1, lanes: int = 0) -> str:
        steps = f"tl.arange(0, {lanes or walk.tile})" + (
            "[None, :]" if walk.role == ALONG else "[:, None]"
        )
        steps += ".to(tl.int64)" * self.int64_offsets
        parts = (
            self.firsts.get(walk, "0"),
            self._bound(walk.start),
            str(first),
            times(steps, str(step)),
        )
        return self.code.let("i", " + ".join(part for part in parts if part != "0"))

    def inside(self, walk: Walk, *lanes: int) -> str:
        positions = self.positions(walk, *lanes)
        above = f" & ({positions} >= 0)" * isinstance(walk.start, Expr)
        return self.code.let("live", f"({positions} < {self._bound(walk.end)}){above}")

    def _bound(self, bound: Any) -> str:
        return self.term(bound) if isinstance(bound, Expr) else self.size(bound)

    def _padding(self, of: Expr | Affine) -> list[str]:
        walks = sorted(walks_of(of.vars), key=lambda walk: walk.role)
        return [self.inside(walk) for walk in walks if walk.is_ragged]

    def _operands(self, access: Access, value: str | None = None) -> str:
        offset, checks = self._offset(access)
        masks = self._padding(access.address) + checks
        mask = [self.code.let("mask", " & ".join(masks))] if masks else []
        mask += ["0"] * bool(mask and self.pads_with_zeros and not value)
        return ", ".join(
            [f"{self.code.buffer(access.slot)} + {offset}", *filter(None, [value]), *mask]
        )

    def offset(self, address: Affine) -> str:
        return self._offset(Access(0, address, Lanes((), 1)))[0]

    def _offset(self, access: Access) -> tuple[str, list[str]]:
        steps, parts, checks = dict(access.address.terms), [], []
        for var, step in steps.items():
            if var.source:
                position, inside = self.read_index(var)
                parts.append(times(position, self.size(step)))
                checks.append(inside)
        for walk in sorted(walks_of(var for var in steps if not var.source), key=lambda x: x.role):
            parts += self._digits(walk, [steps.get(var, 0) for var in walk.vars])
        parts += [self.size(access.address.constant)] * (access.address.constant != 0)
        tile = [] if steps else [self.columns(1)]
        return self.code.let("at", " + ".join(sorted(parts) + tile)), sorted(checks)

    def _digits(self, walk: Walk, steps: list[Size]) -> Iterator[str]:
        """The terms of an offset along `walk`. Variables that are contiguous share one."""
        end = len(steps)
        for start in reversed(range(end)):
            if start and normal(steps[start] * walk.extents[start] - steps[start - 1]) == 0:
                continue
            if steps[end - 1] != 0:
                inner, own = product(walk.extents[end:]), product(walk.extents[start:end])
                digit = self.positions(walk) + f" // {self.size(inner)}" * (inner != 1)
                digit += f" % {self.size(own)}" if start else ""
                yield times(self.code.let("i", digit), self.size(steps[end - 1]))
            end = start


class WalkPrinter(SectionPrinter):
    """Writes into the code of another printer, since the two kinds of section share launches."""

    def __init__(self, other: SectionPrinter) -> None:
        self.code, self.arithmetic, memory = other.code, other.arithmetic, other.memory
        settings = memory.layouts, memory.hints, memory.int64_offsets, memory.interpreted
        self.memory: _WalkAccesses = _WalkAccesses(self.code, *settings, self.term)
        self.lanes, self.stages = LanePrinter(self.memory, self.arithmetic), 1

    def section(self, section: Section, height: int, program: str, together: int = 1) -> None:
        assert section.tile
        code, memory = self.code, self.memory
        memory.height, self.stages = section.tile.height, section.tile.stages
        self.stored = {assignment.value for assignment in section.assignments}
        shared = [walk for walk in section.grid if walk.tiles != 1]
        for walk in reversed(shared):
            digit = program if walk is shared[0] else f"{program} % {code.size(walk.tiles)}"
            memory.firsts[walk] = code.let("first", times(digit, str(walk.tile)))
            program = f"{program} // {code.size(walk.tiles)}"
        self.begin(section)
        once = []
        for store in section.assignments:
            if walks := [
                x for x in walks_of(store.place.vars) if x not in section.grid and x.tiles != 1
            ]:
                with self._loop(walks[:1], [store.value, store.place]):
                    self._store([store], barrier=False)
            else:
                once.append(store)
        # Several threads may load an element for a statistic, and a store may overwrite it.
        places = {store.place.attrs.slot for store in once}
        risks = (
            x.op == "single" or (x.op == "load" and x.attrs.slot in places) for x in section.terms
        )
        self._store(once, barrier=any(risks))
        memory.assert_indices()

    def begin(self, section: Section) -> None:
        """Prints what comes before the section's first load."""

    def _store(self, stores: list[Any], barrier: bool) -> None:
        for load in (x for x in toposort((x.value for x in stores), self._needs) if x.op == "load"):
            self.term(load)
        tiles = [(store.place, store.lanes, self.term(store.value)) for store in stores]
        if barrier and stores:
            self.code.line("tl.debug_barrier()")
        self.memory.store(tiles)

    @contextmanager
    def _loop(self, walks: list[Walk], terms: list[Expr]) -> Iterator[None]:
        """Open one loop over all `walks`, after printing the loop-invariant parts of `terms`."""
        code, memory, walk = self.code, self.memory, walks[0]

        def varies(term: Expr) -> bool:
            return any(not term.vars.isdisjoint(x.vars) for x in walks)

        needed = toposort(terms, lambda x: self._needs(x) if varies(x) else ())
        for term in (*needed, *(x for x in (walk.start, walk.end) if isinstance(x, Expr))):
            if not varies(term):
                self.term(term)
        memory.assert_indices()
        memory.firsts |= dict.fromkeys(walks, first := code.name("first"))
        end, stages = (
            code.size(normal(walk.tiles * walk.tile)),
            f", num_stages={self.stages}" * (self.stages > 1),
        )
        if memory.interpreted and not end.isdigit():  # Triton 3.6 cannot count to an argument
            end = f"{end}.handle.data.item()"
        with code.block(f"for {first} in tl.range(0, {end}, {walk.tile}{stages}):"):
            yield
            memory.assert_indices()

    def _needs(self, term: Expr) -> Any:
        """The terms that are printed before `term`, outside any loop of its own."""
        if term in self.code.known or term.op in ("loop", "inside", "carried"):
            return ()
        return [*term.args, *index_terms(term)]

    def term(self, term: Expr) -> str:
        known = self.code.known
        for part in toposort([term], self._needs):
            if part not in known:
                known[part] = (
                    self._text(part) if part.op == "loop" else self.code.let("v", self._text(part))
                )
        return known[term]

    def _text(self, term: Expr) -> str:
        if term.op == "inside":
            return self.memory.inside(*term.attrs)
        if term.op == "result":
            return self.term(term.args[0]).split(", ")[term.attrs.number]
        return self._looped(term) if term.op == "loop" else super()._text(term)

    def _looped(self, loop: Expr) -> str:
        """The names of its states."""
        code, (walk, carried, lanes) = self.code, loop.attrs
        names = ", ".join(code.name("state") for _ in carried)

        def assign(terms: Any) -> None:
            tiles = (self.memory.broadcast(self.term(term), lanes) for term in terms)
            code.line(f"{names} = {', '.join(tiles)}")

        assign(loop.args[: len(carried)])
        with self._loop([walk], list(following := loop.args[len(carried) :])):
            code.known.update(zip(carried, names.split(", ")))
            assign(following)
        return names

    def _operand(self, term: Expr, width: int) -> str:
        return self.term(term)

    def _most(self, term: Expr) -> int:
        return 1
