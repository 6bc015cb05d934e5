"""Spells out the transpositions and the bias of a convolution, so that the glue around takes them.

Before:  y = conv2d(x, w, b)
After:   y = (convolution(channels_last(x), channels_last(w)) + b[:, None, None]).contiguous()

Every other node keeps the layout that it has in eager.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.dispatch import real_execution
from fuserope.compat.tracing import pytree, without_guards
from fuserope.compat.value_guards import is_capturing
from fuserope.graph.examples import example, set_example
from fuserope.graph.flow import Flow, can_reorder
from fuserope.graph.operands import concrete, free_symbols, real_zeros
from fuserope.graph.trace import Step, tensor_arguments
from fuserope.kernels.custom_ops.convolution import (
    CHANNELS_LAST,
    channels_last,
    checked_convolution,
    keeps_its_bits,
)
from fuserope.kernels.target import runs_kernels
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor

MIN_ELEMENTS = 2**16
"""Of a result. With fewer, launches cost more than passes over memory."""
_SETTINGS = "stride", "padding", "dilation", "transposed", "output_padding", "groups"


def split_convolutions(flow: Flow, context: Context, saved: bool = False) -> None:
    """Split each convolution that keeps its bits. A `saved` graph checks that at run time."""
    for node in list(flow.graph.nodes) if can_reorder(flow) and not is_capturing() else ():
        if not (step := _convolution(flow, node)):
            continue
        settings = [step.arguments[name] for name in _SETTINGS]
        fakes, y = [example(x) for x in tensor_arguments(node)], example(node)
        later = saved or bool(free_symbols(*fakes[0].shape))
        if later and step.arguments["groups"] != 1:  # whether cuDNN runs it depends on the size
            continue
        with real_execution():
            operands = [real_zeros(x, y.dtype) for x in fakes]
        if _gains_from_channels_last(y, *fakes[:2]) and keeps_its_bits(operands, settings, True):
            op = checked_convolution if later else torch.convolution
            _split(Editor(flow), node, op, settings, True)
        elif fakes[2:] and keeps_its_bits(operands, settings, False):
            _split(Editor(flow), node, torch.convolution, settings, False)


def _convolution(flow: Flow, node: fx.Node) -> Step | None:
    """The one op of `node` besides autocast's casts, if that is a convolution worth splitting."""
    facts, y = flow.facts[node], example(node)
    if [op for op in facts.ops if op not in ("_to_copy", "empty")] != ["convolution"]:
        return None
    step, sources = facts.steps[facts.ops.index("convolution")], tensor_arguments(node)
    if flow.is_tracked(node) or facts.mode.tangents or not runs_kernels(y.device):
        return None
    settings = pytree.tree_leaves([step.arguments[name] for name in _SETTINGS])
    plain = list(node.args[:2]) == sources[:2] and len(sources) == 2 + bool(step.arguments["bias"])
    fixed = plain and not free_symbols(*settings, *example(sources[1]).shape)
    return step if fixed and y.is_floating_point() and concrete(y.numel()) >= MIN_ELEMENTS else None


def _gains_from_channels_last(y: Tensor, x: Tensor, weight: Tensor) -> bool:
    """Whether cuDNN would transpose. Without a window it is a matrix product, which needs none."""
    contiguous = all(concrete(z.stride(-1)) == 1 for z in (y, x, weight))
    return y.dim() in CHANNELS_LAST and contiguous and max(weight.shape[2:]) > 1


def _split(editor: Editor, node: fx.Node, op: Any, settings: list[Any], relaid: bool) -> None:
    insert, want = partial(editor.insert, node), example(node)
    x, weight, *bias = (
        y if example(y).dtype == want.dtype else insert("to", (y, want.dtype))
        for y in tensor_arguments(node)
    )
    if relaid:
        last = {"memory_format": CHANNELS_LAST[want.dim()]}
        x, weight = (insert("contiguous", (y,), last) for y in (x, weight))
    with without_guards(want.fake_mode):  # the fake kernel does not always know cuDNN's layout
        fake = channels_last(torch.empty_like(want)) if relaid else torch.empty_like(want)
    result = insert(op, (x, weight, None, *concrete(settings)), value=fake)
    if bias:
        column = insert("view", (*bias, (-1, *(1 for _ in want.shape[2:]))))
        result = insert(torch.add, (result, column))
    if relaid:
        result = insert("clone", (result,), {"memory_format": torch.contiguous_format})
    if concrete(example(result).stride()) != concrete(want.stride()):
        return editor.erase_dead([result])
    node.replace_all_uses_with(set_example(result, want))  # so its views and writes stay valid
    editor.flow.erase(node)
    editor.flow.refresh(result)
