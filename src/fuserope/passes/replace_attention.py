"""Gives the attention of a decode step to our kernel, which skips the cache's hidden tiles.

Before:  y = scaled_dot_product_attention(q, keys, values, mask)
After:   y = torch.ops.fuserope.decode_attention(q, keys, values, mask, ...)
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from fuserope.compat.dispatch import real_execution
from fuserope.conditions import settings
from fuserope.graph.attention import arguments_of, attention_calls, masked_score
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Flow, can_reorder, picks_attention_kernel, storages
from fuserope.graph.operands import concrete, free_symbols, real_zeros
from fuserope.graph.source_lines import location, module_path, target_name
from fuserope.graph.trace import fingerprint
from fuserope.ir.printer import tensor_type
from fuserope.ir.remarks import Glued, Outside
from fuserope.kernels.custom_ops.decode_attention import decode_attention, kernel_source
from fuserope.kernels.custom_ops.library import short_name
from fuserope.kernels.exact.attention import checked
from fuserope.kernels.launch.attention import MAX_QUERIES
from fuserope.kernels.target import runs_kernels
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.patterns.glue.costs import byte_count

HEAD_SIZES = range(64, 257, 16)
MIN_KEYS = 64
"""With fewer, the build of a kernel would not pay."""


def replace_attention(flow: Flow, context: Context) -> None:
    if not can_reorder(flow) or picks_attention_kernel(flow):
        return
    problems: dict[Hashable, str] = {}
    for call in (call for call in attention_calls(flow) if _decodes(flow, call)):
        given, trace = arguments_of(call), flow.facts[call].trace
        assert trace
        operands = [given.get(name) for name in ("query", "key", "value", "attn_mask")]
        fakes: list[Any] = [x and example(x) for x in operands]
        scale = 1 / math.sqrt(fakes[0].shape[-1]) if given.get("scale") is None else given["scale"]
        numbers = float(scale), masked_score(trace) or -math.inf
        if not (why := _why_not(flow, call, given)):
            if (key := (fingerprint(fakes), numbers)) not in problems:
                problems[key] = _problem(fakes, numbers)
            why = problems[key]
        place = location(call), module_path(call)
        if why:
            read = sum(byte_count(x) for x in (call, *filter(None, operands)))
            context.remarks.append(Outside(*place, target_name(call), 1, read, why))
            continue
        state = zlib.crc32(repr(settings(fakes[0].device)).encode())
        arguments = *operands, *numbers, state
        new = Editor(flow).insert(call, decode_attention, arguments, value=example(call))
        stored = tensor_type(fakes[0].dtype, tuple(fakes[0].shape))
        words, names = (stored, "", target_name(call)), ((call.name,), new.name)
        context.remarks.append(
            Glued(*place, short_name(decode_attention), *words, True, kernel_source(), *names)
        )
        call.replace_all_uses_with(new)
        flow.erase(call)
        flow.refresh(new)


def _decodes(flow: Flow, call: fx.Node) -> bool:
    """Whether it has few queries for many keys, on a GPU, and needs no gradient."""
    given, facts = arguments_of(call), flow.facts[call]
    q, k = example(given["query"]), example(given["key"])
    if not (facts.trace and facts.pure and _is_on_gpu(q) and q.dim() == k.dim() == 4):
        return False
    fixed = not free_symbols(*q.shape[1:], k.shape[1]) and q.shape[3] in HEAD_SIZES
    few = fixed and 0 < q.shape[2] <= MAX_QUERIES and concrete(k.shape[2]) >= MIN_KEYS
    return few and bool(concrete(q.numel())) and not (flow.is_tracked(call) or facts.mode.tangents)


def _is_on_gpu(x: torch.Tensor) -> bool:
    return x.is_cuda and runs_kernels(x.device)


def _why_not(flow: Flow, call: fx.Node, given: dict[str, Any]) -> str:
    q, k = example(given["query"]), example(given["key"])
    if q.shape[1] != k.shape[1] and not given.get("enable_gqa"):
        return "its heads broadcast, for which ATen picks another kernel than for groups"
    dtypes = {x.dtype for x in tensors_of(call, *call.all_input_nodes)} - {torch.bool}
    if len(dtypes) > 1 or given.get("is_causal") or isinstance(given.get("scale"), fx.Node):
        return "it casts its operands, is causal, or has a scale that varies"
    if _is_resized(flow, given["key"]) or (q.shape[2] == 1 and _is_appended_to(given["key"])):
        return "its cache grows, and each length would need a check"
    return ""


def _is_resized(flow: Flow, keys: fx.Node) -> bool:
    """Whether their number is dynamic, and is not that of an input whose memory they share."""
    owners = [x for x in flow.graph.find_nodes(op="placeholder") if storages(x) & storages(keys)]
    sizes = (size for x in tensors_of(*owners) for size in x.shape)
    return not free_symbols(example(keys).shape[2]) <= free_symbols(*sizes)


def _is_appended_to(keys: fx.Node) -> bool:
    """Whether they are a `cat` along the tokens, or a copy of one. Its first trace is static."""
    tokens, channels = concrete(example(keys).shape[-2:])
    while keys.all_input_nodes and isinstance(x := example(keys.all_input_nodes[0]), torch.Tensor):
        if (before := concrete(x.shape[-2:])) != (tokens, channels):
            return keys.target in (torch.cat, torch.concat) and before[-1:] == (channels,)
        keys = keys.all_input_nodes[0]
    return False


def _problem(fakes: list[Any], numbers: tuple[float, float]) -> str:
    with real_execution(), suppress(torch.OutOfMemoryError):
        q, k, v, mask = (None if x is None else real_zeros(x) for x in fakes)
        return checked(q, k, v, mask, *numbers)[1]  # type: ignore[arg-type]
    return "the GPU has no memory left for a check"
