"""Sizes that are unknown while compiling."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import constrain_range, free_unbacked_symbols


def unbacked_symbols(value: Any) -> set[sympy.Symbol]:
    """The data-dependent symbols in a number, or in the layout of some tensors."""
    if isinstance(value, list | tuple):
        return {symbol for item in value for symbol in unbacked_symbols(item)}
    symbolic = isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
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
