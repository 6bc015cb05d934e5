"""The PTX of a warp that fills a ring in shared memory, and multiplies what lies in it.

Triton cannot keep loads in flight across the wait for another kernel, so this part of a product is
inline assembly. Its operands are the address of the warps' memory, the number of rows of the left
factor, and for each chain, the pointers to its operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fuserope.ir.attributes import WARP
from fuserope.kernels.schedule.rings import PANEL, Ring

Lines = Iterator[str]


class RingCode:
    """`first` is the warp of the ring's first chain, and `kind` is `bf16` or `f16`."""

    def __init__(self, ring: Ring, first: int, kind: str) -> None:
        self.ring, self.first, self.kind = ring, first, kind
        self.operands = ring.chains[0].operands
        self.weights = range(len(ring.chains[0].weights))
        self.columns = sum(self.operands[n].walk.tile for n in self.weights)

    def fill(self, which: Sequence[int]) -> list[str]:
        """Starts the copies of these operands into every stage."""
        loop = ["FILL:", *self._fetch(which), "cp.async.commit_group;", *self._next_stage()]
        return self._block([*loop, "setp.ne.u32 p, stage, 0;", "@p bra.uni FILL;"])

    def multiply(self) -> list[str]:
        """Sums the chunks first to last, refills each stage, and stores the sums."""
        ring, filled = self.ring, self.ring.depth * self.ring.chunk
        panels = self.columns // PANEL, -(-ring.height // PANEL)
        sums = [(a, b) for a in range(0, panels[0], 2) for b in range(panels[1])]
        lines = [f".reg .f32 c{a}_{b}_<4>;" for a, b in sums]
        lines += [f"mov.f32 c{a}_{b}_{n}, 0f00000000;" for a, b in sums for n in range(4)]
        lines += [f"add.s64 from{n}, from{n}, {2 * filled};" for n in range(len(self.operands))]
        lines += [f"sub.s32 left, left, {filled};", *self._readers(), "mov.u32 step, 0;", "SUM:"]
        lines += [f"cp.async.wait_group {ring.depth - 1};", "bar.warp.sync -1;"]
        lines += self._chunk(*panels)
        if ring.depth < ring.steps:
            lines += [f"setp.ge.u32 p, step, {ring.steps - ring.depth};", "@p bra.uni FULL;"]
            lines += ["bar.warp.sync -1;", *self._fetch(range(len(self.operands))), "FULL:"]
        lines += ["cp.async.commit_group;", *self._next_stage(), "add.u32 step, step, 1;"]
        lines += [f"add.u32 factor, factor, {2 * ring.chunk};"] * bool(ring.held_pitch)
        lines += [f"setp.lt.u32 p, step, {ring.steps};", "@p bra.uni SUM;"]
        return self._block([*lines, *self._store(sums, panels[0])])

    def _block(self, body: Sequence[str]) -> list[str]:
        """A lane copies one vector of `row`, from `from` to `to`, while `left` is positive."""
        ring, count, vectors = self.ring, len(self.operands), self.ring.chunk // PANEL
        lines = [
            ".reg .pred p;",
            ".reg .b32 lane, warp, memory, stage, step, row, to, left, size;",
            ".reg .b32 pair, lone, factor, t, u, v;",
            f".reg .b64 first<{count}>, from<{count}>;",
            *("mov.u32 t, %tid.x;", "and.b32 lane, t, 31;", "shr.u32 warp, t, 5;"),
            *("shfl.sync.idx.b32 warp, warp, 0, 31, -1;", f"sub.u32 warp, warp, {self.first};"),
            *(f"setp.ge.u32 p, warp, {len(ring.chains)};", "@p bra.uni END;"),
        ]
        for number, chain in enumerate(ring.chains):
            lines += [f"setp.eq.u32 p, warp, {number};"] * bool(number)
            moves = [f"mov.u64 first{n}, ${3 + number * count + n};" for n in range(count)]
            lines += ["@p " * bool(number) + x for x in (*moves, f"mov.s32 left, {chain.length};")]
        lines += [f"mad.lo.u32 memory, warp, {ring.warp_bytes}, $1;", "mov.u32 stage, 0;"]
        lines += [
            f"shr.u32 row, lane, {vectors.bit_length() - 1};",
            f"and.b32 t, lane, {vectors - 1};",
        ]
        lines += [f"mad.lo.s32 left, t, -{PANEL}, left;", "mad.lo.u32 to, t, 16, memory;"]
        lines += [f"mad.lo.u32 to, row, {ring.pitch}, to;"]
        for n, rows in enumerate(self.operands):
            lines += [f"mad.wide.u32 from{n}, t, 16, first{n};"]
            lines += [f"mad.wide.s32 from{n}, row, {2 * rows.stride}, from{n};"]
        return ["{", *lines, *body, "END:", "mov.u32 $0, 0;", "}"]

    def _fetch(self, which: Sequence[int]) -> Lines:
        """What lies beyond a slice's end, or below the last row, becomes zero."""
        ring, together = self.ring, WARP * PANEL // self.ring.chunk
        yield from ("add.u32 t, to, stage;", "setp.gt.s32 p, left, 0;", "selp.u32 size, 16, 0, p;")
        for n in which:
            rows, above = self.operands[n], sum(x.walk.tile for x in self.operands[:n])
            for row in range(0, rows.walk.tile, together):
                if rows.walk.is_ragged:
                    yield from (f"add.u32 u, row, {row};", "setp.ge.u32 p, u, $2;")
                    yield "@p mov.u32 size, 0;"
                places = f"[t+{(above + row) * ring.pitch}], [from{n}+{2 * row * rows.stride}]"
                yield f"cp.async.cg.shared.global {places}, 16, size;"
            yield f"add.s64 from{n}, from{n}, {2 * ring.chunk};"
        yield f"sub.s32 left, left, {ring.chunk};"

    def _next_stage(self) -> Lines:
        yield f"add.u32 stage, stage, {self.ring.stage_bytes};"
        yield f"setp.eq.u32 p, stage, {self.ring.depth * self.ring.stage_bytes};"
        yield "@p mov.u32 stage, 0;"

    def _readers(self) -> Lines:
        """The addresses that a lane gives to `ldmatrix`. Fewer rows than it reads are repeated."""
        ring = self.ring
        yield from ("shr.u32 u, lane, 4;", "mad.lo.u32 u, u, 16, memory;")
        for name, rows in (("pair", 2 * PANEL), ("lone", PANEL)):
            yield from (f"and.b32 t, lane, {rows - 1};", f"mad.lo.u32 {name}, t, {ring.pitch}, u;")
        yield from ("shr.u32 u, lane, 3;", "mad.lo.u32 u, u, 16, memory;")
        yield f"and.b32 t, lane, {min(ring.height, PANEL) - 1};"
        yield f"mad.lo.u32 u, t, {ring.held_pitch or ring.pitch}, u;"
        start = ring.depth * ring.stage_bytes if ring.held_pitch else self.columns * ring.pitch
        yield f"add.u32 factor, u, {start};"

    def _chunk(self, weights: int, factors: int) -> Lines:
        """An `mma` takes two panels of weights, one of the left factor, and 16 of their columns."""
        ring, kind = self.ring, self.kind
        load = "ldmatrix.sync.aligned.m8n8.x4.shared.b16"
        product = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
        yield ".reg .b32 w_<4>, " + ", ".join(f"x{b}_<4>" for b in range(factors)) + ";"
        yield from ("add.u32 t, pair, stage;", "add.u32 v, lone, stage;")
        yield "mov.u32 u, factor;" if ring.held_pitch else "add.u32 u, factor, stage;"
        for start in range(0, ring.chunk, 2 * PANEL):
            k = start // PANEL % 4
            for b in () if k else range(factors):
                offset = b * PANEL * (ring.held_pitch or ring.pitch) + 2 * start
                yield f"{load} {_four(f'x{b}')}, [u+{offset}];"
            for a in range(0, weights, 2):
                base = "t" if a + 1 < weights else "v"
                yield f"{load} {_four('w')}, [{base}+{a * PANEL * ring.pitch + 2 * start}];"
                for b, total in ((b, _four(f"c{a}_{b}")) for b in range(factors)):
                    yield f"{product} {total}, {_four('w')}, {{x{b}_{k}, x{b}_{k + 1}}}, {total};"

    def _store(self, sums: Sequence[tuple[int, int]], weights: int) -> Lines:
        """As `[row, column]`. A lane has two neighbouring rows of a column in each panel."""
        ring = self.ring
        yield from ("and.b32 row, lane, 3;", "shl.b32 row, row, 1;", "shr.u32 t, lane, 2;")
        yield from (f"mad.lo.u32 t, row, {self.columns}, t;", "mad.lo.u32 t, t, 4, memory;")
        for (a, b), n in ((pair, n) for pair in sums for n in range(4)):
            panel, row = a + n // 2, b * PANEL + n % 2
            if panel < weights and row < ring.height:
                offset = ring.sums_start + 4 * (row * self.columns + panel * PANEL)
                yield f"setp.lt.u32 p, row, {ring.height - row};"
                yield f"@p st.shared.f32 [t+{offset}], c{a}_{b}_{n};"


def _four(name: str) -> str:
    return f"{{{', '.join(f'{name}_{n}' for n in range(4))}}}"
