"""Explains the code that looks like RoPE and is not fused."""

from __future__ import annotations

from collections.abc import Iterable

from fuserope.diagnostics import near_miss
from fuserope.diagnostics.lookalikes import explain_lookalike
from fuserope.graph.node_info import GraphInfo
from fuserope.ir.remarks import Missed
from fuserope.patterns.rope.rotations import Doubt


def near_misses(info: GraphInfo, doubts: Iterable[Doubt]) -> list[Missed]:
    """One remark for each of the `doubts` that has an explanation, and for untraceable sums."""
    misses = (near_miss.explain(info, doubt) or explain_lookalike(info, doubt) for doubt in doubts)
    return [*filter(None, misses), *near_miss.untraceable_sums(info)]
