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
_DEFAULTS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}


def attention_calls(flow: Flow) -> list[fx.Node]:
    return [n for n in flow.graph.nodes if n.target in _TARGETS and flow.facts[n].trace]


def arguments_of(node: fx.Node) -> dict[str, Any]:
    given = dict(zip(("query", "key", "value", *_DEFAULTS), node.args))
    return {**_DEFAULTS, "enable_gqa": False, **given, **node.kwargs}


def kernel_of(trace: Trace | None) -> str | None:
    """The fused kernel that ATen picks. None if it would use plain matrix products."""
    names = (op_name(step.op) for step in (trace.steps if trace else ()))
    return next((name for name in names if "_scaled_dot" in name and "math" not in name), None)


def hidden_score(trace: Trace) -> float | None:
    """What ATen adds to the scores that a boolean mask hides."""
    scalars = [step.arguments["s"] for step in trace.steps if op_name(step.op) == "scalar_tensor"]
    return next((float(x) for x in scalars if isinstance(x, (int, float)) and x < 0), None)
