"""The state of autograd, and ops that bring their own part of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad


def in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return forward_ad._current_level >= 0


def register_history(
    library: torch.library.Library, op: Any, record: Callable[[Any, tuple[Any, ...]], Any]
) -> None:
    """While gradients are on, `record` gets the op's result and arguments, and gives the result.

    Unlike `register_autograd`, this lets each result have an autograd node of its own.
    """

    def kernel(keys: Any, *args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            result = op.redispatch(keys & torch._C._after_autograd_keyset, *args)
        return record(result, args) if torch.is_grad_enabled() else result

    library.impl(op, kernel, "Autograd", with_keyset=True)
