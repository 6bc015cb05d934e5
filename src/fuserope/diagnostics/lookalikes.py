"""Finds code that has the form of a rotation, with an op inside that the proof cannot read.

    x * c + unknown(x) * s              unknown(x[..., :h], x[..., h:]) * phase

That is a guess, so its remark is advisory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from torch import fx, nn

from fuserope.diagnostics.near_miss import (
    ancestors,
    explain,
    factors_of,
    main_ancestors,
    moves_channels,
    untraceable_sums,
)
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import missed, target_name
from fuserope.graph.trace import is_unpacking
from fuserope.ir.remarks import Missed, Reason
from fuserope.patterns.rope.rotations import LINEAR, Rejection

_PRODUCTS = {"mm", "addmm", "bmm", "convolution"}
_ADVICE = "If it is RoPE, spell this step with slices, negation, cat, stack, flip or roll."


def near_misses(info: GraphInfo, rejections: Iterable[Rejection]) -> list[Missed]:
    """One remark for each of the `rejections` that has an explanation, and for untraceable sums."""
    misses = (
        explain(info, rejection) or _explain_lookalike(info, rejection) for rejection in rejections
    )
    return [*filter(None, misses), *untraceable_sums(info)]


def _explain_lookalike(info: GraphInfo, rejection: Rejection) -> Missed | None:
    steps = _complex_steps if example(rejection.seed).is_complex() else _real_steps
    for between in () if rejection.refutation else steps(info, rejection.seed):
        for node in sorted(between, reverse=True):
            about = info.of(node)
            why = about.problem
            if about.kind & ~LINEAR:
                why = "only moves, casts and products can be inside one"
            elif about.ops & {"index_put", "index_copy"}:
                why = "it assigns at positions that are known only at run time"
            if why and not is_unpacking(node):
                detail = f"this looks like a rotation, but `{target_name(node)}` hides it: {why}"
                return missed(node, Reason.LEFT_OUTSIDE, detail, _ADVICE, rejection.seed)
    return None


def _real_steps(info: GraphInfo, seed: fx.Node) -> Iterator[set[fx.Node]]:
    """The nodes between the tensor that both products read and the products."""
    operands = info.sources(seed)
    if "addcmul" in info.of(seed).ops:
        products = [factors_of(info, operands[0]), operands[1:]]
    else:
        products = [factors_of(info, operand) for operand in operands]
    if list(map(len, products)) != [2, 2]:
        return
    for (x, a), (y, b) in itertools.product(*map(itertools.permutations, products)):
        tables = _is_table(info, a, x) and _is_table(info, b, y)
        if tables and a is not b and x is not y and _shape(a) == _shape(b):
            first, second = _path(info, x), _path(info, y)
            source = max(first & second, default=None)
            behind = {*_path(info, a), *_path(info, b), *info.sources(a), *info.sources(b)}
            if source and source not in behind:
                yield {
                    node for node in first ^ second if node > source and node.op != "placeholder"
                }


def _complex_steps(info: GraphInfo, seed: fx.Node) -> Iterator[set[fx.Node]]:
    """The nodes that make complex numbers of two parts of a real tensor."""
    for x, table in itertools.permutations(info.sources(seed), 2):
        path = main_ancestors(info, x)
        cuts = [node for node in path if moves_channels(info, node)]
        transformed = any("fft" in op for node in path for op in info.of(node).ops)
        if cuts and not transformed and _is_table(info, table, x):
            yield {node for node in path if node > cuts[0]}


def _path(info: GraphInfo, end: fx.Node) -> set[fx.Node]:
    """The main ancestors of `end`, also through a product with a constant square matrix."""
    operands = info.sources(end)
    if info.of(end).ops & _PRODUCTS and len(operands) == 2:
        x, matrix = operands
        if _shape(x) == _shape(end) and not _is_learned(info, matrix):
            return {end, *main_ancestors(info, x)}
    filled = [w for s in storages(end) for w in info.flow.writers.get(s, ())[:1] if w > end]
    return {node for start in (end, *filled) for node in main_ancestors(info, start)}


def _is_table(info: GraphInfo, node: fx.Node, x: fx.Node) -> bool:
    """Whether `node` has a row for each token and, unlike a gate, depends on no weights."""
    shape = _shape(node)
    rows = len(shape) > 1 and shape[-1] > 1 and numel(node) <= numel(x)
    return rows and not _is_learned(info, node)


def _is_learned(info: GraphInfo, node: fx.Node) -> bool:
    nearby = ancestors(info, node, 8)
    if any(info.of(n).ops & {"cos", "sin", "polar"} for n in nearby):
        return False
    weights = any(isinstance(example(n), nn.Parameter) for n in nearby)
    return weights or any(info.of(n).ops & _PRODUCTS for n in nearby)


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(n for tensor in tensors_of(node) for n in concrete(tensor.shape))
