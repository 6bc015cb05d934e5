"""Reads a call of attention: its operands by name, and what ATen does with them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fuserope.graph.flow import Flow
from fuserope.graph.rules import op_name
from fuserope.graph.trace import Trace

_TARGETS = F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default
PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


def attention_calls(flow: Flow) -> list[fx.Node]:
    return [node for node in flow.graph.nodes if node.target in _TARGETS]


def arguments_of(call: fx.Node) -> dict[str, Any]:
    return {**dict(zip(PARAMETERS, call.args)), **call.kwargs}


def kernel_of(trace: Trace | None) -> str | None:
    """The fused kernel that ATen picks. None if it would use plain matrix products."""
    names = (op_name(step.op) for step in (trace.steps if trace else ()))
    return next((name for name in names if "_scaled_dot" in name and "math" not in name), None)


def masked_score(trace: Trace) -> float | None:
    """What ATen adds to the scores that a boolean mask hides."""
    scalars = [step.arguments["s"] for step in trace.steps if op_name(step.op) == "scalar_tensor"]
    return next((float(x) for x in scalars if isinstance(x, (int, float)) and x < 0), None)
