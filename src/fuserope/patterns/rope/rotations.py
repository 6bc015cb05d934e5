"""Finds the rotations in a graph, in one sweep over the nodes that could end one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import sympy
from torch import Tensor, fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import Kind
from fuserope.graph.translate import Translator
from fuserope.graph.walk import reached
from fuserope.ir.values import Unsupported
from fuserope.patterns.rope.proof import Proof, Refutation, prove
from fuserope.regions.region import Region, Seed

MAX_CONE = 64
"""How many nodes before a sum are searched for the tensor that it rotates."""
MAX_CANDIDATES = 6
LINEAR = Kind.VIEW | Kind.BLANK | Kind.COPY | Kind.JOIN | Kind.CAST | Kind.SCALE


@dataclass(frozen=True)
class Rotation(Seed):
    """It ends in a sum, or in the two sums of a two-line form. Its core follows the source."""

    proof: Proof

    @property
    def channel_symbols(self) -> set[sympy.Symbol]:
        shape, dim = example(self.source).shape, self.proof.dim
        halves = concrete(shape[dim]) == 2 and dim == len(shape) - 2
        return free_symbols(*shape[dim : dim + 1 + halves])


@dataclass(frozen=True)
class Rejection:
    """A sum that is no rotation. If `source` is set, both of its products read that."""

    seed: fx.Node
    cone: frozenset[fx.Node]
    source: fx.Node | None = None
    refutation: Refutation | None = None


def rotations_of(region: Region) -> list[Rotation]:
    return [seed for seed in region.seeds if isinstance(seed, Rotation)]


def find_rotations(info: GraphInfo) -> tuple[list[Rotation], list[Rejection]]:
    rotations: list[Rotation] = []
    rejections: list[Rejection] = []
    halves: dict[object, Rotation] = {}
    for node in info.flow.graph.nodes:
        if not _is_seed(info, node):
            continue
        found = _examine(info, node)
        if isinstance(found, Rejection):
            rejections.append(found)
        elif found.proof.gives_both:
            rotations.append(found)
        elif first := halves.pop(key := (found.source, found.proof.pairs), None):
            rotations.append(replace(first, ends=(*first.ends, node), core=first.core | found.core))
        else:
            halves[key] = found
    alone = Refutation("it gives one result of each pair of channels, and no sum gives the other")
    rejections += [
        Rejection(half.ends[0], half.core, half.source, alone) for half in halves.values()
    ]
    return rotations, rejections


def examine_again(info: GraphInfo, rotation: Seed) -> Rotation | None:
    """The rotation that ends in the same sums, in the graph as it is now."""
    found = [_examine(info, seed) for seed in rotation.ends if seed in info.flow.facts]
    parts = [part for part in found if isinstance(part, Rotation)]
    if len(parts) < len(rotation.ends):
        return None
    return replace(parts[0], ends=rotation.ends, core=parts[0].core | parts[-1].core)


def _is_seed(info: GraphInfo, node: fx.Node) -> bool:
    if not isinstance(result := example(node), Tensor) or not info.flow.facts[node].trace:
        return False
    about = info.of(node)
    if result.is_complex():
        return not about.problem and "mul" in about.ops and _returns_to_reals(info, node)
    return bool(about.kind & Kind.COMBINE)


def _returns_to_reals(info: GraphInfo, node: fx.Node) -> bool:
    """Whether it is viewed as real again. Otherwise it is a Fourier filter, or the like."""
    holders = (holder for storage in storages(node) for holder in info.holders(storage))
    return any(x.is_floating_point() for holder in holders for x in tensors_of(holder))


def _upstream(info: GraphInfo, starts: Iterable[fx.Node]) -> dict[fx.Node, bool]:
    """The nodes that reach `starts` by moving and scaling alone, and whether each does only so."""
    found: dict[fx.Node, bool] = {}
    pending = list(starts)
    for node in pending:
        if node not in found:
            about = info.of(node)
            allowed = LINEAR | Kind.COMBINE if info.flow.facts[node].writes else LINEAR
            linear = not about.kind & ~allowed or _adds_zeros(info, node)
            readable = not about.problem or _is_window(info, node)
            found[node] = linear and readable and len(found) < MAX_CONE
            pending += info.producers(node) if found[node] else ()
    return found


def _adds_zeros(info: GraphInfo, node: fx.Node) -> bool:
    """Whether it may only add zeros, as `0 - x`, padded halves and `a + 1j * b` do."""
    about, sources, trace = info.of(node), info.sources(node), info.flow.facts[node].trace
    if not (trace and about.ops and about.ops <= {"add", "sub", "rsub"}):
        return False
    scalars = (trace.steps[0].arguments[name] for name in ("self", "other"))
    return (
        any(isinstance(x, (int, float)) and x == 0 for x in scalars)
        or any("constant_pad_nd" in info.of(x).ops for x in sources)
        or len({example(x).is_complex() for x in sources}) > 1
    )


def _examine(info: GraphInfo, seed: fx.Node) -> Rotation | Rejection:
    earlier = _upstream(info, info.producers(seed))
    cone = frozenset(node for node, inside in earlier.items() if inside)
    least = numel(seed) * (2 if example(seed).is_complex() else 1)
    tensors = [n for n in earlier if isinstance(x := example(n), Tensor) and x.is_floating_point()]
    # Latest first, but a table of both cos and sin must not be taken for the rotated tensor.
    candidates = sorted(tensors, key=lambda node: (numel(node) >= least, node), reverse=True)
    if info.of(seed).ops & {"add", "sub", "addcmul"}:
        sides = [_reaching(info, operand, cone) for operand in info.sources(seed)]
        candidates = [x for x in candidates if sum(x in side for side in sides) >= 2]
    else:
        candidates = [x for x in candidates if numel(x) >= least]
    rejection = Rejection(seed, cone)
    for source in candidates[:MAX_CANDIDATES]:
        core = _between(info, source, cone) | {seed}
        verdict = _verdict(info, source, core, seed)
        if isinstance(verdict, Proof) and _is_own_factor(info, source, core, verdict):
            return Rejection(seed, core)
        if isinstance(verdict, Proof):
            return Rotation((seed,), source, _after_windows(info, core), verdict)
        if verdict and not rejection.refutation:
            rejection = Rejection(seed, core, source, verdict)
    return rejection


def _is_window(info: GraphInfo, node: fx.Node) -> bool:
    """An `as_strided` that amounts to a slice."""
    return info.of(node).kind == Kind.VIEW and "as_strided" in info.of(node).ops


def _after_windows(info: GraphInfo, core: frozenset[fx.Node]) -> frozenset[fx.Node]:
    """`core` after its `as_strided`s. Their offsets are unguarded, so they become inputs."""
    windows = [node for node in core if _is_window(info, node)]
    return core - set(reached(windows, lambda n: (x for x in info.sources(n) if x in core)))


def _is_own_factor(
    info: GraphInfo, source: fx.Node, core: frozenset[fx.Node], proof: Proof
) -> bool:
    """Whether a factor comes from `source` too, as a 2×2 block does in a triangular solve."""

    def origin(node: fx.Node) -> fx.Node:
        while info.supported(node) and not info.of(node).kind & ~(Kind.VIEW | Kind.COPY):
            if len(sources := info.sources(node)) != 1:
                break
            (node,) = sources
        return node

    if proof.pairs is None or len(proof.pairs) > 1:
        return False
    factors = {x for node in core for x in info.sources(node)} - core - {source}
    return origin(source) in map(origin, factors)


def _reaching(info: GraphInfo, end: fx.Node, cone: frozenset[fx.Node]) -> set[fx.Node]:
    writers = [node for node in cone if info.flow.facts[node].writes & storages(end)]
    return set(reached([end, *writers], lambda n: info.producers(n) if n in cone else ()))


def _between(info: GraphInfo, source: fx.Node, cone: frozenset[fx.Node]) -> frozenset[fx.Node]:
    """The nodes of `cone` that depend on `source`, with the views that they write through."""
    found: set[fx.Node] = set()
    for node in sorted(cone):
        if any(p is source or p in found for p in info.producers(node)) and node > source:
            found.add(node)
    written = {storage for node in found for storage in info.flow.facts[node].writes}
    views = {n for n in cone if info.is_view(n) and storages(n) & (written - storages(source))}
    return frozenset(found | views)


def _verdict(
    info: GraphInfo, source: fx.Node, core: frozenset[fx.Node], seed: fx.Node
) -> Proof | Refutation | None:
    translator = Translator(info.flow, None)
    try:
        x = translator.value(source)
        for node in sorted(core):
            translator.run(node)
        return prove(translator.value(seed), x)
    except Unsupported:
        return None
