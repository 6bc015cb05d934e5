"""What the decode steps need to know of symbolic sizes and of ATen's choice of kernel."""

from __future__ import annotations

from typing import Any

import sympy
import torch


def hint(number: Any) -> Any:
    """The value that a possibly symbolic number has in the call being compiled, or None."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat)) else number


def expression(number: Any) -> sympy.Expr:
    symbolic = isinstance(number, (torch.SymInt, torch.SymFloat))
    return number.node.expr if symbolic else sympy.sympify(number)


def symbol_hint(fake: Any, symbol: sympy.Symbol) -> sympy.Expr:
    return fake.fake_mode.shape_env.backed_var_to_val[symbol]


def specialise(fake: Any, symbol: sympy.Symbol) -> None:
    """Guard that `symbol` keeps its present value. `fake` is any fake tensor of the graph."""
    fake.fake_mode.shape_env.evaluate_expr(sympy.Eq(symbol, symbol_hint(fake, symbol)))


def uses_own_depthwise_kernel(*arguments: Any) -> bool:
    """Whether ATen runs `convolution(*arguments)` itself. Otherwise a library like cuDNN does."""
    backend = torch._C._select_conv_backend(*arguments)
    return backend == torch._C._ConvBackend.CudaDepthwise2d  # type: ignore[attr-defined,no-any-return]
