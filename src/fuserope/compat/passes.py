"""What a pass that runs inside Inductor has to fit."""

from __future__ import annotations

from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass

__all__ = ["CustomGraphPass"]


def decomposition_of(op: Any) -> Any:
    """For an op that Inductor expects to have been decomposed by now. Otherwise None."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import lowerings

    return None if op in lowerings else select_decomp_table().get(op)
