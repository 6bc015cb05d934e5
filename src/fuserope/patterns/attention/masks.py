"""Tells whether a mask that the graph builds from nothing is the causal one."""

from __future__ import annotations

import torch
from torch import fx

from fuserope.compat.dispatch import real_execution
from fuserope.graph.constants import constant
from fuserope.graph.examples import example
from fuserope.graph.flow import Flow

MAX_ELEMENTS = 2**28


def is_causal(flow: Flow, mask: fx.Node, query: fx.Node, key: fx.Node) -> bool:
    """For fixed sizes. A bias counts if it adds 0, or so much less that the weight is 0."""
    lengths = example(query).shape[-2], example(key).shape[-2]
    found = constant(flow, mask, MAX_ELEMENTS) if all(type(n) is int for n in lengths) else None
    if not found or found[1] or found[0].shape[-2:] != lengths:
        return False
    with real_execution():
        data, seen = found[0], torch.ones(lengths, dtype=torch.bool, device="cpu").tril()
        if data.dtype == torch.bool:
            return bool((data == seen).all())
        lowest = min(torch.finfo(data.dtype).min, -1e30)
        return bool(torch.where(seen, data == 0, data <= lowest).all())
