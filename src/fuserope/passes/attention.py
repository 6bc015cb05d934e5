"""Gives attention cheaper operands.

Before, in every layer::

    attention(q, repeat(k), repeat(v), mask)        ATen turns the mask into a bias each time

After::

    bias = where(mask, 0, -inf)                     once
    attention(q, k, v, bias, enable_gqa=True)

The bias is the one that ATen would make. All else can change bits, and is left out under `exact`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow, storages
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.operands import free_symbols
from fuserope.graph.source_lines import location, module_path
from fuserope.ir.remarks import Hoisted
from fuserope.kernels.attention.op import attend_one_token, takes
from fuserope.passes.context import Context
from fuserope.passes.merge_equal import can_reorder, erase_idle, insert, replace_value
from fuserope.patterns.attention import masks
from fuserope.patterns.attention.calls import arguments_of, attention_calls, hidden_score, kernel_of
from fuserope.patterns.attention.heads import unrepeated

aten = torch.ops.aten
_OPERANDS = "query", "key", "value"


def cheapen_attention(flow: Flow, context: Context) -> None:
    if not (calls := attention_calls(flow)) or not can_reorder(flow):
        return
    if context.inductor and not context.options.exact:
        info, causal = GraphInfo(flow), dict[fx.Node, bool]()
        before = {x for call in calls for x in call.all_input_nodes}
        for call in calls:
            _drop_causal_mask(flow, call, causal)
            _drop_copies(info, call)
        erase_idle(EqualValues(flow), before)
    context.remarks += _convert_masks_once(flow)


def _call_with(flow: Flow, call: fx.Node, **changes: Any) -> bool:
    """Changes the arguments of `call`, unless ATen would then lose its fused kernel."""
    old, kernel = (call.args, call.kwargs), kernel_of(flow.facts[call].trace)
    given = arguments_of(call) | changes
    call.args, call.kwargs = tuple(given.pop(name) for name in _OPERANDS), given
    trace = flow.tracer.trace(call, flow.facts[call].mode)
    if not trace or (kernel and not kernel_of(trace)):
        call.args, call.kwargs = old
        return False
    flow.refresh(call)
    return True


def _drop_causal_mask(flow: Flow, call: fx.Node, known: dict[fx.Node, bool]) -> None:
    given = arguments_of(call)
    if (mask := given["attn_mask"]) is None or given["is_causal"]:
        return
    if mask not in known:
        known[mask] = masks.is_causal(flow, mask, given["query"], given["key"])
    lengths = tuple(example(given[name]).shape[-2] for name in ("query", "key"))
    if known[mask] and not free_symbols(*lengths) and example(mask).shape[-2:] == lengths:
        _call_with(flow, call, attn_mask=None, is_causal=True)


def _drop_copies(info: GraphInfo, call: fx.Node) -> None:
    flow, given = info.flow, arguments_of(call)
    if any(example(given[name]).dim() != 4 for name in _OPERANDS):
        return
    k, v = (unrepeated(info, given[name], call) for name in ("key", "value"))
    if k and v and k.groups == v.groups:
        given["key"], given["value"] = (
            insert(flow, call, "call_method", "permute", (x.source, x.order)) for x in (k, v)
        )
    operands = [given[name] for name in (*_OPERANDS, "attn_mask")]
    plain = not (given["dropout_p"] or given["is_causal"] or flow.is_tracked(call))
    plain &= not isinstance(given["scale"], fx.Node) and not flow.facts[call].mode.autocast
    if plain and given["attn_mask"] and takes(*map(example, operands)):
        _swap(flow, call, "call_function", attend_one_token, (*operands, given["scale"]))
    elif k and v and k.groups == v.groups:
        changes = {name: given[name] for name in ("key", "value")}
        if not _call_with(flow, call, **changes, enable_gqa=True):
            _pack(flow, call, given, k.groups)


def _pack(flow: Flow, call: fx.Node, given: dict[str, Any], groups: int) -> None:
    """For a kernel that knows no groups: at one token, a group's heads become its queries."""
    query, mask = given["query"], given["attn_mask"]
    shared = mask is None or all(type(n) is int and n == 1 for n in example(mask).shape[-3:-1])
    if not (shared and type(example(query).shape[2]) is int and example(query).shape[2] == 1):
        return
    if given["is_causal"]:
        return
    heads = insert(flow, call, "call_method", "squeeze", (query, 2))
    given["query"] = insert(flow, call, "call_method", "unflatten", (heads, 1, (-1, groups)))
    operands = tuple(given.pop(name) for name in _OPERANDS)
    packed = insert(flow, call, "call_function", call.target, operands, given)
    heads = insert(flow, call, "call_method", "flatten", (packed, 1, 2))
    _swap(flow, call, "call_method", "unsqueeze", (heads, 2))


def _swap(flow: Flow, call: fx.Node, op: str, target: Any, args: tuple[Any, ...]) -> None:
    replace_value(flow, call, insert(flow, call, op, target, args))
    flow.erase(call)


def _convert_masks_once(flow: Flow) -> list[Hoisted]:
    users: dict[tuple[fx.Node, torch.dtype, float], list[fx.Node]] = defaultdict(list)
    for call in attention_calls(flow):
        mask, trace = arguments_of(call)["attn_mask"], flow.facts[call].trace
        if not (mask and trace and example(mask).dtype == torch.bool):
            continue
        # Another size may get another kernel, and only infinity is common to them.
        fixed = not free_symbols(*(size for x in trace.tensors for size in x.shape))
        if (score := hidden_score(trace)) and (fixed or math.isinf(score)):
            users[mask, example(call).dtype, score].append(call)
    remarks = []
    for (mask, dtype, score), (first, *later) in users.items():
        if not later or any(flow.writes_between(s, first, later[-1]) for s in storages(mask)):
            continue
        options = {"dtype": dtype, "device": example(mask).device}
        scores = [
            insert(flow, first, "call_function", aten.scalar_tensor.default, (x,), options)
            for x in (0.0, score)
        ]
        bias = insert(flow, first, "call_function", aten.where.self, (mask, *scores))
        for call in (first, *later):
            kernel = kernel_of(flow.facts[call].trace)
            if (
                _call_with(flow, call, attn_mask=bias)
                and kernel_of(flow.facts[call].trace) != kernel
            ):
                _call_with(flow, call, attn_mask=mask)
        remarks.append(Hoisted(location(first), module_path(first), "mask (as a bias)", len(later)))
    return remarks
