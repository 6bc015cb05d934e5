"""What every pass is given besides the graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from fuserope.ir.remarks import Remark
from fuserope.options import Options


@dataclass
class Context:
    options: Options
    inductor: bool
    """Whether Inductor compiles the rest of the graph. Otherwise it runs as eager ops."""
    remarks: list[Remark] = field(default_factory=list)
