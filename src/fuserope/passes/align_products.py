"""Pads a large product whose rows are not multiples of 16 bytes, where that keeps its bits.

Before:  y = linear(x, w)          After:  y = linear(pad(x), pad(w))[..., :3420].contiguous()

cuBLAS takes three times as long on such rows. Its kernels differ in their tiles, but most of them
add a row's terms in the same order. The padding of `x` and the copy of `y` end up in the glue.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, can_reorder
from fuserope.graph.operands import free_symbols, real_zeros
from fuserope.graph.trace import fingerprint
from fuserope.kernels.exact.samples import noise_like
from fuserope.kernels.exact.verify import verify
from fuserope.kernels.target import runs_kernels
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor

MIN_SIZE = 1024
"""Of each dimension. A smaller product is bound by memory, and the copies would cost more."""
_MULTIPLE = 8


def align_products(flow: Flow, context: Context) -> None:
    if is_capturing() or not can_reorder(flow):
        return
    for node in list(flow.graph.find_nodes(op="call_function", target=F.linear)):
        operands = [example(x) for x in node.all_input_nodes]
        if _is_misaligned(flow, node, operands) and _keeps_its_bits(operands):
            _pad(Editor(flow), node)


def _is_misaligned(flow: Flow, node: fx.Node, operands: Sequence[Tensor]) -> bool:
    facts = flow.facts[node]
    if not facts.trace or facts.mode.autocast or flow.is_tracked(node):
        return False
    positional = not node.kwargs and list(filter(None, node.args)) == node.all_input_nodes
    if not positional or [x.dim() for x in operands[1:]] not in ([2], [2, 1]):
        return False
    x, weight = operands[:2]
    if any(free_symbols(*t.shape) or not t.is_contiguous() or t.itemsize != 2 for t in operands):
        return False
    large = min(math.prod(x.shape[:-1]), *weight.shape) >= MIN_SIZE
    return large and runs_kernels(x.device) and any(n % _MULTIPLE for n in weight.shape)


def _paddings(weight: Tensor) -> list[tuple[int, ...]]:
    """The arguments of `F.pad` for the input, the weight and the bias."""
    rows, columns = (-size % _MULTIPLE for size in weight.shape)
    return [(0, columns), (0, columns, 0, rows), (0, rows)]


def _keeps_its_bits(fakes: Sequence[Tensor]) -> bool:
    """Whether the padded product has the bits of the plain one, on random operands."""
    device, paddings, columns = fakes[0].device, _paddings(fakes[1]), len(fakes[1])

    return not verify(
        Conditions.now(("padded linear", fingerprint(fakes)), device),
        lambda given: [F.linear(*map(F.pad, given, paddings))[..., :columns].flatten()],
        lambda given: [F.linear(*given).flatten()],
        lambda seed: noise_like(list(map(real_zeros, fakes)), seed),
    )


def _pad(editor: Editor, node: fx.Node) -> None:
    weight = example(node.all_input_nodes[1])
    padded = [
        editor.insert(node, F.pad, (x, padding)) if any(padding) else x
        for x, padding in zip(node.all_input_nodes, _paddings(weight))
    ]
    result = editor.insert(node, F.linear, padded)
    if len(weight) % _MULTIPLE:
        result = editor.insert(node, "narrow", (result, -1, 0, len(weight)))
        result = editor.insert(node, "contiguous", (result,))
    editor.replace(node, result)
    editor.erase_dead([node])
