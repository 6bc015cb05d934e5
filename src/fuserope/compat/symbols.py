"""The symbols of a dynamic graph: their values while tracing, and guards on them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import (
    constrain_range,
    free_symbols,
    free_unbacked_symbols,
)

from fuserope.compat.versions import private

TracingContext = private("torch._guards.TracingContext")
functions = private("torch.utils._sympy.functions")
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SIZE_FUNCTIONS: dict[str, Any] = {
    **{
        name: getattr(sympy, name)
        for name in ("Add", "Mul", "Pow", "Max", "Min", "Mod", "Rational", "Float")
    },
    **{f"torch {name}": kind for name, kind in vars(functions).items() if isinstance(kind, type)},
}
"""All that a size can be made of, by the names that `size_function` gives."""


def size_function(size: sympy.Basic) -> str:
    return "torch " * (type(size).__module__ == functions.__name__) + type(size).__name__


def hint(number: Any) -> Any:
    """The value that a possibly symbolic number has in the call being compiled, or None."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def traced_value(symbol: sympy.Symbol, owner: Any) -> int | None:
    """The hint of `symbol`, or None if it is unbacked. `owner` is any `SymInt` or fake tensor."""
    value = _shapes(owner).backed_var_to_val.get(symbol)
    return int(value) if isinstance(value, (int, sympy.Integer)) else None


def specialise(symbol: sympy.Symbol, owner: Any) -> None:
    """Make Dynamo recompile if `symbol` ever has another value."""
    guard_sizes(sympy.Eq(symbol, _shapes(owner).backed_var_to_val[symbol]), owner)


def guard_sizes(condition: sympy.Basic, owner: Any) -> None:
    """Make Dynamo recompile for sizes at which `condition` is false."""
    _shapes(owner).evaluate_expr(condition)


@contextmanager
def size_conditions(fake: Any) -> Iterator[list[sympy.Basic]]:
    """Collects what code on fake tensors assumes about sizes, beyond what is guarded already."""
    conditions: list[sympy.Basic] = []
    if (shapes := _shapes(fake)) is None:
        yield conditions
        return
    original = shapes.evaluate_expr

    def evaluate(expr: sympy.Basic, *args: Any, **kwargs: Any) -> Any:
        value = original(expr, *args, **kwargs)
        is_test = expr.kind is sympy.true.kind
        condition = (expr if value else ~expr) if is_test else sympy.Eq(expr, value)
        if not shapes._maybe_evaluate_static(condition):
            conditions.append(condition)
        return value

    with (
        patch.object(shapes, "evaluate_expr", evaluate),
        patch.object(fake.fake_mode, "cache_enabled", False),
    ):
        yield conditions


def _shapes(owner: Any) -> Any:
    return (owner.node if isinstance(owner, SYMBOLIC) else owner.fake_mode).shape_env


def marked_dynamic(graph: fx.Graph) -> set[sympy.Symbol]:
    """The symbols that cannot be specialised: those of `mark_dynamic`, or all without guards."""
    found: set[sympy.Symbol] = set()
    for node in graph.find_nodes(op="placeholder"):
        if not has_guards():
            found.update(free_symbols(node.meta.get("val", ())))
        if isinstance(fake := node.meta.get("example_value"), torch.Tensor):
            for dim in getattr(real_input(node), "_dynamo_dynamic_indices", ()):
                if isinstance(size := fake.shape[dim], torch.SymInt):
                    found |= size.node.expr.free_symbols
    return found


def has_guards() -> bool:
    """Whether a guard that is added now will be checked. For an exported graph it will not."""
    return TracingContext.try_get() is not None


def is_guarded_graph(graph: fx.Graph) -> bool:
    """Whether this is Dynamo's own graph. A later one may be cached without a guard added now."""
    return has_guards() and any("grapharg" in x.meta for x in graph.find_nodes(op="placeholder"))


def sizes_start_dynamic() -> bool:
    """Whether `dynamic=True` holds. Otherwise a size is symbolic because it has changed."""
    return not torch._dynamo.config.assume_static_by_default


def real_input(node: fx.Node) -> torch.Tensor | None:
    """The tensor that an input of Dynamo's graph has in the call being compiled."""
    return node.meta["grapharg"].example if "grapharg" in node.meta else None


def unbacked_symbols(value: Any) -> set[sympy.Symbol]:
    """The data-dependent symbols in a number, or in the layout of some tensors."""
    if isinstance(value, list | tuple):
        return {symbol for item in value for symbol in unbacked_symbols(item)}
    symbolic = isinstance(value, (torch.Tensor, *SYMBOLIC))
    return set(free_unbacked_symbols(value)) if symbolic else set()


def unbacked_lengths(fake: Any) -> tuple[torch.SymInt, torch.SymInt]:
    """Two unknown sizes that cover all lengths between them: 0 or 1, and 2 or more.

    Code may ask either whether it is above 1. Any other question about them fails to trace.
    """
    mode = fake.fake_mode
    if not hasattr(mode, "fuserope_lengths"):
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            short, long = (mode.shape_env.create_unbacked_symint() for _ in range(2))
        constrain_range(short, min=0, max=1)
        constrain_range(long, min=2)
        mode.fuserope_lengths = short, long
    return mode.fuserope_lengths  # type: ignore[no-any-return]
