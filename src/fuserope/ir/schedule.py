"""What `runtime` is told about a rewritten graph, since it does not analyse one itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from fuserope.ir.remarks import Missed


@dataclass(frozen=True)
class Capturing:
    """How a CUDA graph takes the arguments, by their positions."""

    device: torch.device
    bound: tuple[int, ...]
    """The graph holds their addresses: weights, and whatever is written in place."""
    copied: tuple[int, ...]
    """They are copied to the graph's own memory before each replay."""
    numbers: tuple[int, ...]
    """Sizes and other Python numbers. Each value has a graph of its own."""
    on_host: tuple[int, ...]
    """CPU scalars, which count as numbers."""
    written: tuple[int, ...]
    failure: Missed
    """What to report if the graph cannot be recorded."""


@dataclass(frozen=True)
class CallSite:
    """A fused call that needs no gradient."""

    views: tuple[str, ...]
    """Those between it and the tensors whose memory it uses."""
    given: Mapping[str, str]
    """The nodes that it and the views take, each a "number", a "tensor", or one that is "fixed"."""
    device: torch.device


@dataclass(frozen=True)
class Schedule:
    """Nodes go by their names."""

    sites: Mapping[str, CallSite] = field(default_factory=dict)
    branches: tuple[tuple[str, ...], ...] = ()
    """Products of one tensor with several weights, which can all run in the first one's place."""
    capturing: Capturing | None = None
