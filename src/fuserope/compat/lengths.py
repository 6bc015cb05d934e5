"""Sizes that are unknown while compiling, and attention over packed sequences."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import constrain_range, free_unbacked_symbols


def unknown_symbols(value: Any) -> set[sympy.Symbol]:
    """The data-dependent symbols in a number, or in the layout of some tensors."""
    if isinstance(value, list | tuple):
        return {symbol for item in value for symbol in unknown_symbols(item)}
    symbolic = isinstance(value, Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)
    return set(free_unbacked_symbols(value)) if symbolic else set()


def every_length(fake: Any) -> tuple[torch.SymInt, torch.SymInt]:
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


def packed_flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    longest: int,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """The kernel behind `varlen_attn`, on [tokens, heads, channels], without its wrappers."""
    return torch.ops.aten._flash_attention_forward.default(  # type: ignore[no-any-return]
        q, k, v, offsets, offsets, longest, longest, 0.0, is_causal, False, scale=scale
    )[0]


def attention_settings() -> tuple[Any, ...]:
    """The global state that decides which attention kernel runs, and how it divides its work."""
    cuda = torch.backends.cuda
    switches = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    others = torch.are_deterministic_algorithms_enabled, torch.get_num_threads
    return *(ask() for ask in (*switches, *others)), *torch._C._get_sdp_priority_order()
