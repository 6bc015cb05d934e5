"""The conditions under which no region is fused, whatever it holds."""

from __future__ import annotations

from torch import fx

from fuserope.graph.flow import Flow
from fuserope.graph.source_lines import missed
from fuserope.graph.trace import example
from fuserope.ir.remarks import Missed, Reason
from fuserope.kernels.launch.binaries import why_no_kernels
from fuserope.patterns.rope.near_miss import remark


def obstacle(flow: Flow, seed: fx.Node) -> Missed | None:
    if why := why_no_kernels(example(seed).device):
        return remark(seed, Reason.NO_KERNELS, f"fuserope has no kernel for this, because {why}")
    if flow.facts[seed].mode.tangents:
        detail = "forward-mode AD is on, and a fused op would drop the tangents"
        return missed(seed, Reason.GRADIENT_DIFFERS, detail, "Nothing: the result is eager's.")
    return None
