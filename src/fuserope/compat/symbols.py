"""The symbols of a dynamic graph: their values while tracing, and guards on them."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import fx


def traced_value(symbol: sympy.Symbol, owner: Any) -> int | None:
    """None for a size that depends on data. `owner` is a `SymInt` that uses `symbol`."""
    value = owner.node.shape_env.backed_var_to_val.get(symbol)
    return int(value) if isinstance(value, (int, sympy.Integer)) else None


def specialise(symbol: sympy.Symbol, owner: Any) -> None:
    """Make Dynamo recompile if `symbol` ever has another value."""
    owner.node.shape_env.evaluate_expr(sympy.Eq(symbol, traced_value(symbol, owner)))


def marked_dynamic(graph: fx.Graph) -> set[sympy.Symbol]:
    """The symbols of `mark_dynamic` dimensions. Specialising one would fail the compilation."""
    found = set()
    for node in graph.find_nodes(op="placeholder"):
        if "grapharg" in node.meta and isinstance(fake := node.meta["example_value"], torch.Tensor):
            for dim in getattr(node.meta["grapharg"].example, "_dynamo_dynamic_indices", ()):
                if isinstance(size := fake.shape[dim], torch.SymInt):
                    found |= size.node.expr.free_symbols
    return found
