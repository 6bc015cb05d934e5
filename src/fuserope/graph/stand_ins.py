"""Calls that are traced in another spelling, which has the same bits and simpler ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fuserope.graph.examples import call, example


def as_traced(node: fx.Node, args: Any, kwargs: Any) -> Callable[[], Any]:
    """The call that a trace of `node` makes with these arguments."""
    if node.target is F.interpolate and (copies := _nearest_copies(example(node), *args, **kwargs)):
        return lambda: _repeated(args[0], copies).to(example(node).dtype)
    return lambda: call(node, args, kwargs)


def _nearest_copies(
    result: Tensor,
    x: Any = None,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *_: Any,
    **rest: Any,
) -> list[int]:
    """How often each spatial axis repeats its elements. Only powers of two divide exactly."""
    if x is None or not mode.startswith("nearest"):
        return []
    listed = isinstance(scale_factor, list | tuple)
    scales = scale_factor if listed else [scale_factor] * (x.dim() - 2)
    copies = [
        n
        for old, new, scale in zip(x.shape[2:], result.shape[2:], scales)
        for n in (1, 2, 4, 8)
        if statically_known_true(new == n * old)
        and (scale is None or (isinstance(scale, int | float) and scale == n))
    ]
    return copies if len(copies) == x.dim() - 2 else []


def _repeated(x: Tensor, copies: list[int]) -> Tensor:
    for dim, count in reversed(list(enumerate(copies, 2))):
        x = torch.repeat_interleave(x, count, dim)
    return x
