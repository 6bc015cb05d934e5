"""What every pass is given besides the graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fuserope.graph.flow import Flow
from fuserope.ir.remarks import Missed, Remark
from fuserope.kernels.custom_ops.batch import Batch
from fuserope.options import Options


@dataclass
class Context:
    options: Options
    cut_off: dict[int, list[Missed]] = field(default_factory=dict)
    """Shared by the graphs of one backend; see `Leftovers`."""
    batch: Batch | None = None
    """If set, the checks of the kernels wait until all passes have run."""
    remarks: list[Remark] = field(default_factory=list)
    for_inductor: bool = False
    """Inductor expects the strides of fake tensors from a region, even where eager has others."""


Pass = Callable[[Flow, Context], None]
"""Edits one graph in place, keeps its flow current, and adds remarks to the context."""
