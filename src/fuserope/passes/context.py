"""What every pass is given besides the graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from fuserope.ir.inputs import InputMemory
from fuserope.ir.remarks import Missed, Remark
from fuserope.ir.schedule import Schedule
from fuserope.kernels.custom_ops.batch import Batch
from fuserope.options import Options


@dataclass
class Context:
    options: Options
    inductor: bool
    """Whether Inductor compiles the rest of the graph. Otherwise it runs as eager ops."""
    cut_off: dict[int, list[Missed]] = field(default_factory=dict)
    """Shared by the graphs of one backend; see `Leftovers`."""
    cuda_graphs: bool = False
    portable: bool = False
    """Whether the graph is to be saved, or handed back to a compiler."""
    batch: Batch | None = None
    """If set, the checks of the kernels wait until all passes have run."""
    remarks: list[Remark] = field(default_factory=list)
    inputs: list[InputMemory] | None = None
    """Set once the graph has been changed."""
    schedule: Schedule = field(default_factory=Schedule)
    """Set unless Inductor takes the graph."""
