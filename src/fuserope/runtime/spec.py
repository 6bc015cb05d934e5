"""How a rewritten graph runs, as data that `analysis` derives and that an artifact stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fuserope.ir.remarks import Location


@dataclass(frozen=True)
class CudaGraphSpec:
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
    location: Location
    """Where to report that the graph cannot be recorded."""
    parts: tuple[tuple[int, str], ...] = ()
    """The plain tensors of subclasses, by argument and attribute. Their positions come last."""
    user_code: tuple[str, ...] = ()
    """The nodes that run a custom op or a subclass."""
    counters: tuple[tuple[int, int, int], ...] = ()
    """A result, an integer that no kernel depends on, and what the result adds to that."""


@dataclass(frozen=True)
class CallSite:
    """A fused call that runs without the dispatcher."""

    views: tuple[str, ...]
    """Those between it and the tensors whose memory it uses."""
    given: Mapping[str, str]
    """The nodes that it and the views take, each a "number", a "tensor", or its fixed layout."""
    device: torch.device
    donor: int | None = None
    """The input whose memory the result takes over, or with autograd nodes, a gradient may."""


@dataclass(frozen=True)
class InputMemory:
    """The memory of one tensor that a graph takes."""

    position: int
    """Among the graph's arguments."""
    part: str | None
    """For a wrapper such as a DTensor, the dotted name of the attribute that holds it."""
    storage: int
    """Equal for inputs that shared memory while tracing. The rewrite has allowed for those."""
    written: bool
    length: int | None
    """In bytes. None if it depends on dynamic sizes."""


@dataclass(frozen=True)
class RuntimeSpec:
    """Nodes go by their names."""

    sites: Mapping[str, CallSite] = field(default_factory=dict)
    branches: tuple[tuple[str, ...], ...] = ()
    """Products of one tensor with several weights, which can all run in the first one's place."""
    capturing: CudaGraphSpec | None = None
    inputs: tuple[InputMemory, ...] | None = None
    """None if the graph is Dynamo's own and runs as it is, so that it needs no guard."""
    settings: tuple[str, str] | None = None
    """A device, and its `conditions.settings` as text. None if a guard of Dynamo's has them."""

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> RuntimeSpec:
        """The inverse of `dataclasses.asdict`, after a round trip through JSON."""
        sites = {name: _with_device(CallSite, site) for name, site in data["sites"].items()}
        if capturing := data["capturing"]:
            capturing = _with_device(
                CudaGraphSpec, capturing | {"location": Location(**capturing["location"])}
            )
        inputs = data["inputs"] and tuple(InputMemory(**x) for x in data["inputs"])
        return cls(sites, data["branches"], capturing, inputs, data["settings"])


def _with_device(kind: type, fields: Mapping[str, Any]) -> Any:
    return kind(**{**fields, "device": torch.device(fields["device"])})
