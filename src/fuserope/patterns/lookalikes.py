"""Finds what has the shape of a rotation, though no name shows it and the proof cannot read it.

    x * c + unknown(x) * s              (x[..., :h] + 1j * x[..., h:]) * phase

That is a guess, so its remark is advisory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from torch import fx, nn

from fuserope.ir.remarks import Missed, Reason
from fuserope.patterns.flow import storages
from fuserope.patterns.meaning import Meanings, numel
from fuserope.patterns.near_miss import activations, ancestors, factors_of, moves_channels
from fuserope.patterns.operands import concrete
from fuserope.patterns.rotation import LINEAR, Doubt
from fuserope.patterns.source import missed, target_name
from fuserope.patterns.trace import example, is_unpacking, tensors_in

_PRODUCTS = {"mm", "addmm", "bmm", "convolution"}
_ADVICE = "If it is RoPE, spell this step with slices, negation, cat, stack, flip or roll."


def explain_lookalike(meanings: Meanings, doubt: Doubt) -> Missed | None:
    steps = _complex_steps if example(doubt.seed).is_complex() else _real_steps
    for between in () if doubt.refutation else steps(meanings, doubt.seed):
        for node in sorted(between, reverse=True):
            meaning = meanings.of(node)
            why = meaning.problem
            if meaning.kind & ~LINEAR:
                why = "only moves, casts and products can be inside one"
            elif meaning.ops & {"index_put", "index_copy"}:
                why = "it assigns through an index tensor"
            if why and not is_unpacking(node):
                detail = f"this looks like a rotation, but `{target_name(node)}` hides it: {why}"
                return missed(node, Reason.LEFT_OUTSIDE, detail, _ADVICE, doubt.seed)
    return None


def _real_steps(meanings: Meanings, seed: fx.Node) -> Iterator[set[fx.Node]]:
    """The nodes between the tensor that both products read and the products."""
    operands = meanings.sources(seed)
    if "addcmul" in meanings.of(seed).ops:
        products = [factors_of(meanings, operands[0]), operands[1:]]
    else:
        products = [factors_of(meanings, operand) for operand in operands]
    if list(map(len, products)) != [2, 2]:
        return
    for (x, a), (y, b) in itertools.product(*map(itertools.permutations, products)):
        tables = _is_table(meanings, a, x) and _is_table(meanings, b, y)
        if tables and a is not b and x is not y and _shape(a) == _shape(b):
            first, second = _path(meanings, x), _path(meanings, y)
            source = max(first & second, default=None)
            if source and source not in _path(meanings, a) | _path(meanings, b):
                yield {
                    node for node in first ^ second if node > source and node.op != "placeholder"
                }


def _complex_steps(meanings: Meanings, seed: fx.Node) -> Iterator[set[fx.Node]]:
    """The nodes that make complex numbers of two parts of a real tensor."""
    for x, table in itertools.permutations(meanings.sources(seed), 2):
        path = activations(meanings, x)
        cuts = [node for node in path if moves_channels(meanings, node)]
        transformed = any("fft" in op for node in path for op in meanings.of(node).ops)
        if cuts and not transformed and _is_table(meanings, table, x):
            yield {node for node in path if node > cuts[0]}


def _path(meanings: Meanings, end: fx.Node) -> set[fx.Node]:
    """Also through one product with a square matrix that is not learned."""
    operands = meanings.sources(end)
    if meanings.of(end).ops & _PRODUCTS and len(operands) == 2:
        x, matrix = operands
        if _shape(x) == _shape(end) and not _is_learned(meanings, matrix):
            return {end, *activations(meanings, x)}
    filled = [w for s in storages(end) for w in meanings.flow.writers.get(s, ())[:1] if w > end]
    return {node for start in (end, *filled) for node in activations(meanings, start)}


def _is_table(meanings: Meanings, node: fx.Node, x: fx.Node) -> bool:
    """Unlike a gate or a layer scale, it has a row for each token and no weights behind it."""
    shape = _shape(node)
    rows = len(shape) > 1 and shape[-1] > 1 and numel(node) <= numel(x)
    return rows and not _is_learned(meanings, node)


def _is_learned(meanings: Meanings, node: fx.Node) -> bool:
    nearby = ancestors(meanings, node, 8)
    if any(meanings.of(n).ops & {"cos", "sin", "polar"} for n in nearby):
        return False
    weights = any(isinstance(example(n), nn.Parameter) for n in nearby)
    return weights or any(meanings.of(n).ops & _PRODUCTS for n in nearby)


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(n for tensor in tensors_in(example(node)) for n in concrete(tensor.shape))
