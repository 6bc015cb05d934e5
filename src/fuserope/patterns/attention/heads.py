"""Finds the tensor whose heads K or V only repeats, however that is spelled.

k[:, :, None].expand(b, h, g, s, d).reshape(b, h * g, s, d)       k.repeat_interleave(g, 1)
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor, fx

from fuserope.graph.examples import example
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import Kind
from fuserope.graph.trace import fingerprint
from fuserope.graph.translate import Translator
from fuserope.ir import values
from fuserope.ir.elements import Evaluator
from fuserope.ir.index import Box
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Unsupported
from fuserope.patterns.tables import is_integral

MAX_STEPS = 12
_MOVES = Kind.VIEW | Kind.COPY | Kind.JOIN


class Unrepeated(NamedTuple):
    source: fx.Node
    order: tuple[int, ...]
    """`source.permute(order)` is [batch, heads, tokens, channels]."""
    groups: int


def unrepeated(info: GraphInfo, operand: fx.Node, call: fx.Node) -> Unrepeated | None:
    chain: list[fx.Node] = []
    node = operand
    while len(chain) < MAX_STEPS and info.supported(node) and not info.of(node).kind & ~_MOVES:
        floats = [x for x in info.sources(node) if not is_integral(x)]
        if len(floats) != 1 or any(info.flow.writes_between(s, node, call) for s in storages(node)):
            return None
        chain.append(node)
        (node,) = floats
        if any(info.flow.writes_between(s, chain[-1], call) for s in storages(node)):
            return None
        if not isinstance(fake := example(node), Tensor):
            return None
        if fake.dim() == 4 and numel(node) < numel(operand):
            return _checked(info, node, chain[::-1])
    return None


def _checked(info: GraphInfo, source: fx.Node, chain: list[fx.Node]) -> Unrepeated | None:
    fake, groups = example(chain[-1]), numel(chain[-1]) // numel(source)
    batch, heads, tokens, channels = concrete(fake.shape)
    shape = (batch, heads // groups, tokens, channels)
    if heads % groups:
        return None
    translator, evaluator = Translator(info.flow, None), Evaluator(Hints(()), "cuda")
    box = Box.whole("at", (*shape[:2], groups, *shape[2:]))
    try:
        x = translator.value(source)
        for node in chain:
            translator.run(node)
        repeated = values.reshape(translator.value(chain[-1]), (*shape[:2], groups, *shape[2:]))
        pieces = evaluator.pieces(repeated, box)
    except Unsupported:
        return None
    for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
        compact, sizes = values.permute(x, order), example(source).shape
        kept = all(fingerprint(sizes[order[d]]) == fingerprint(fake.shape[d]) for d in (0, 2, 3))
        if (
            kept
            and compact.shape == shape
            and all(
                term is evaluator.element(compact, (*part.index[:2], *part.index[3:]))
                for part, term in pieces
            )
        ):
            return Unrepeated(source, order, groups)
    return None
