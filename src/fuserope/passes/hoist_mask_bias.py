"""Converts a boolean attention mask to a bias once, where ATen would do it in every layer.

Before:  attention(q, k, v, mask); attention(q, k, v, mask)
After:   bias = where(mask, 0, -inf); attention(q, k, v, bias); attention(q, k, v, bias)
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import fx

from fuserope.graph.attention import (
    PARAMETERS,
    arguments_of,
    attention_calls,
    kernel_of,
    masked_score,
)
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, can_reorder, picks_attention_kernel, storages
from fuserope.graph.operands import free_symbols
from fuserope.graph.source_lines import hoisted
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor

aten = torch.ops.aten


def hoist_mask_bias(flow: Flow, context: Context) -> None:
    """Convert each shared mask once, unless the graph picks the kernel, which the bias suits."""
    if not can_reorder(flow) or picks_attention_kernel(flow):
        return
    users: dict[tuple[fx.Node, torch.dtype, float], list[fx.Node]] = defaultdict(list)
    for call in attention_calls(flow):
        mask, trace = arguments_of(call).get("attn_mask"), flow.facts[call].trace
        if not (mask and trace and example(mask).dtype == torch.bool):
            continue
        # Another size may get another kernel, and only infinity is common to them.
        fixed = not free_symbols(*(size for x in trace.tensors for size in x.shape))
        if (score := masked_score(trace)) and (fixed or math.isinf(score)):
            users[mask, example(call).dtype, score].append(call)
    for (mask, dtype, score), (first, *later) in users.items():
        if not later or any(flow.writes_between(s, first, later[-1]) for s in storages(mask)):
            continue
        options = {"dtype": dtype, "device": example(mask).device}
        scores = [
            Editor(flow).insert(first, aten.scalar_tensor.default, (x,), options)
            for x in (0.0, score)
        ]
        bias = Editor(flow).insert(first, aten.where.self, (mask, *scores))
        for call in (first, *later):
            _replace_mask(flow, call, bias)
        context.remarks.append(hoisted(first, "mask (as a bias)", len(later)))


def _replace_mask(flow: Flow, call: fx.Node, bias: fx.Node) -> None:
    """Pass `bias` as the mask of `call`, unless ATen would then pick another kernel."""
    old, kernel = (call.args, call.kwargs), kernel_of(flow.facts[call].trace)
    given = arguments_of(call) | {"attn_mask": bias}
    call.args, call.kwargs = tuple(given.pop(name) for name in PARAMETERS[:3]), given
    trace = flow.tracer.trace(call, flow.facts[call].mode)
    if trace and kernel_of(trace) == kernel:
        flow.refresh(call)
    else:
        call.args, call.kwargs = old
