"""What a pass that runs inside Inductor has to fit."""

from __future__ import annotations

from typing import Any

from torch import fx

from fuserope.compat.tracing import OpOverload
from fuserope.compat.versions import private

CustomGraphPass: Any = private("torch._inductor.custom_graph_pass.CustomGraphPass")

_UNDECOMPOSED = (
    *("native_layer_norm", "_fused_rms_norm", "linalg_vector_norm", "std", "std_mean"),
    *("addcmul", "silu", "softplus"),
)


class Chained(CustomGraphPass):
    """Runs `first`, and then the pass or the list of passes that the user has set, if any."""

    def __init__(self, first: CustomGraphPass, rest: Any) -> None:
        self.passes = [first, *filter(None, rest if isinstance(rest, list | tuple) else [rest])]

    def __call__(self, graph: fx.Graph) -> None:
        for run in self.passes:
            run(graph)

    def uuid(self) -> Any:
        parts = [run.uuid() if isinstance(run, CustomGraphPass) else None for run in self.passes]
        return parts if all(parts) else None


def stays_undecomposed(op: Any) -> bool:
    """Whether a region may hold this op, whose decomposition has other bits than its kernel."""
    return isinstance(op, OpOverload) and op.overloadpacket.__name__ in _UNDECOMPOSED


def decomposition_of(op: Any) -> Any:
    """Inductor's decomposition of `op`, if it expects that to have run by now. Otherwise None."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import lowerings

    return None if op in lowerings and not stays_undecomposed(op) else select_decomp_table().get(op)
