"""The schedule of a product whose weights are loaded before the wait for the kernel ahead.

Each slice of the sum has a warp of its own, with a ring of the weights' rows in shared memory.
Small weights fit whole.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fuserope.ir import index
from fuserope.ir.expr import Expr
from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, Size, quotient
from fuserope.ir.values import Unsupported, Value
from fuserope.kernels.schedule.products import column_count, height_of, weight_count
from fuserope.kernels.schedule.tiles import TileShape
from fuserope.kernels.schedule.walks import DOWN, Walk, nested, walks_of

PANEL = 8
"""The rows that `ldmatrix` reads at once, and the elements that it and `cp.async` take of each."""
MAX_WARPS = 8
_MULTIPROCESSORS = 132
_CHUNKS = 256, 128, 64
"""Shorter runs of a row are read more slowly, so the chunk counts before the depth."""
_SMALL = 2**23
"""So many weights fit into the GPU's shared memory, beside most of those of the next launch."""
_SMALL_SHARE, _LARGE_SHARE = 0.6, 0.95
"""Of a multiprocessor's. With over a half, programs that start early cannot crowd on one."""
_HELD = 2**14
"""The most elements of a left factor that a program holds whole."""


class Rows(NamedTuple):
    """Rows of adjacent elements in a buffer. Each program has its own, along `walk`."""

    slot: int
    start: Size
    stride: int
    walk: Walk


class Chain(NamedTuple):
    """The dots of one warp, which have one left factor."""

    dots: tuple[Expr, ...]
    weights: tuple[Rows, ...]
    streamed: Rows | None
    """The left factor, if it passes through the ring too. Otherwise all warps compute it first."""

    @property
    def walk(self) -> Walk:
        return self.dots[0].attrs.walk  # type: ignore[no-any-return]

    @property
    def length(self) -> int:
        return int(self.walk.end - self.walk.start)

    @property
    def operands(self) -> tuple[Rows, ...]:
        return *self.weights, *filter(None, [self.streamed])


class Ring(NamedTuple):
    """For `chains` that differ only in their addresses and lengths, and so share their code."""

    chains: tuple[Chain, ...]
    height: int
    chunk: int
    """The elements of a row in one stage."""
    depth: int

    @property
    def steps(self) -> int:
        return -(-max(chain.length for chain in self.chains) // self.chunk)

    @property
    def pitch(self) -> int:
        """The bytes of a row in a stage. Its padding spreads a panel over all banks."""
        return 2 * (self.chunk + PANEL)

    @property
    def stage_bytes(self) -> int:
        return self.pitch * sum(rows.walk.tile for rows in self.chains[0].operands)

    @property
    def held_pitch(self) -> int:
        return 0 if self.chains[0].streamed else 2 * (self.steps * self.chunk + PANEL)

    @property
    def sums_start(self) -> int:
        """A warp's memory has its stages, then the left factor if that is held, then its sums."""
        return self.depth * self.stage_bytes + self.height * self.held_pitch

    @property
    def warp_bytes(self) -> int:
        columns = sum(rows.walk.tile for rows in self.chains[0].weights)
        return self.sums_start + 4 * self.height * columns


def shared_bytes(rings: Sequence[Ring]) -> int:
    return sum(len(ring.chains) * ring.warp_bytes for ring in rings)


def ring_tile(products: Sequence[Value], launch: Sequence[Value], hints: Hints) -> TileShape:
    """For the `products` of one section, among those of its `launch`."""
    height, width = height_of(products, hints), PANEL
    columns = _columns(products, launch, hints)
    widest = math.gcd(32, *(hints.of(column_count(x)) for x in products))
    # Each program reads all of the left factor, so fewer are better if that has many rows.
    most = _MULTIPROCESSORS * (3 / 4 if height >= PANEL else 1)
    while width < widest and columns > width * most:
        width *= 2
    return TileShape(height, width, 2)


def _columns(products: Sequence[Value], launch: Sequence[Value], hints: Hints) -> int:
    """Of the launch's results, if its other sections combine as many products as this one."""
    return hints.of(sum(map(column_count, launch))) // len(products)


def rings_of(
    dots: Sequence[Expr],
    tile: TileShape,
    products: Sequence[Value],
    launch: Sequence[Value],
    layouts: Sequence[Layout],
    hints: Hints,
    shared_memory: int,
) -> tuple[Ring, ...]:
    """The deepest rings that fit. Raises `Unsupported` for what `tl.dot` must do."""
    by_factor: dict[tuple[Expr, Walk], list[Expr]] = defaultdict(list)
    for dot in dots:
        by_factor[dot.args[1], dot.attrs.walk].append(dot)
    if len(by_factor) > MAX_WARPS:
        raise Unsupported("it has more slices than a program has warps")
    alike: dict[object, list[Chain]] = defaultdict(list)
    for chain in (_chain(group, tile, layouts) for group in by_factor.values()):
        kind = [x.stride for x in chain.operands], bool(chain.streamed), chain.walk.tile
        alike[repr(kind)].append(chain)
    resident = -(-_columns(products, launch, hints) // (tile.width * _MULTIPROCESSORS))
    resident, small = min(resident, 2), weight_count(launch, hints) <= _SMALL
    room = shared_memory * (_SMALL_SHARE if small else _LARGE_SHARE)
    choices = [
        tuple(_ring(chains, tile.height, chunk, depth) for chains in alike.values())
        for chunk in _CHUNKS
        for depth in range(16, 2, -1)
    ]
    rings = next((x for x in choices if shared_bytes(x) * resident <= room), choices[-1])
    if shared_bytes(rings) > room:
        raise Unsupported("its rings do not fit into shared memory")
    return rings


def _ring(chains: Sequence[Chain], height: int, chunk: int, depth: int) -> Ring:
    ring = Ring(tuple(chains), height, min(chunk, chains[0].walk.tile), depth)
    return ring._replace(depth=min(depth, ring.steps))


def _chain(dots: Sequence[Expr], tile: TileShape, layouts: Sequence[Layout]) -> Chain:
    (walk, columns, _), x = dots[0].attrs, dots[0].args[1]
    weights = [_rows(dot.args[2], walk, columns, layouts) for dot in dots]
    if columns.is_ragged or not all(weights):
        raise Unsupported("a weight is computed, or does not lie in aligned rows")
    down = next((x for x in walks_of(x.vars) if x.role == DOWN and x.tile >= PANEL), None)
    streamed = _rows(x, walk, down, layouts) if down else None
    if not streamed and tile.height * walk.tile > _HELD:
        raise Unsupported("its left factor is too large to hold")
    return Chain(tuple(dots), tuple(filter(None, weights)), streamed)


def _rows(term: Expr, along: Walk, down: Walk, layouts: Sequence[Layout]) -> Rows | None:
    """If `term` is a load of whole vectors, whose rows lie at even distances."""
    if term.op != "load" or not (along.vars and down.vars):
        return None
    address = index.dot(term.attrs.at, layouts[term.attrs.slot].strides)
    steps, start = dict(address.terms), address.constant + along.start
    stride = steps.get(down.vars[-1])
    if set(steps) != {*along.vars, *down.vars} or not isinstance(stride, int):
        return None
    even = all(nested(walk.vars, [address]) == walk.vars for walk in (along, down))
    whole = all(quotient(n, PANEL) is not None for n in (start, stride, along.end))
    dense = even and whole and steps[along.vars[-1]] == 1
    return Rows(term.attrs.slot, start, stride, down) if dense else None
