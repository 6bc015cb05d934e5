"""Rules for activations, and for the functions that they are written out with."""

from __future__ import annotations

from typing import Any

from fuserope.graph.operands import Operand, Site
from fuserope.graph.rules.arithmetic import by_library, clamp, library_rule
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir.values import Value

for _op in ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "silu", "mish"):
    library_rule(Kind.FUNCTION, _op, "self")
for _op in ("hardsigmoid", "hardswish"):
    library_rule(Kind.FUNCTION | Kind.GLUE, _op, "self")
library_rule(Kind.FUNCTION, "softplus", "self", "beta", "threshold")
library_rule(Kind.FUNCTION, "leaky_relu", "self", "negative_slope")
library_rule(Kind.FUNCTION, "silu_backward", "grad_output", "self", op="silu_slope")
library_rule(Kind.FUNCTION, "tanh_backward", "grad_output", "output", op="tanh_slope")


@rule(Kind.FUNCTION, "gelu")
def _gelu(out: Site, self: Operand, approximate: str) -> Value:
    return by_library(out, "gelu_by_tanh" if approximate == "tanh" else "gelu", self)


@rule(Kind.FUNCTION, "relu", "hardtanh")
def _relu(out: Site, self: Operand, min_val: Any = 0, max_val: Any = None) -> Value:
    return clamp(out, self, min_val, max_val)


@rule(Kind.FUNCTION, "gelu_backward")
def _gelu_backward(out: Site, grad_output: Operand, self: Operand, approximate: str) -> Value:
    op = "gelu_by_tanh_slope" if approximate == "tanh" else "gelu_slope"
    return by_library(out, op, grad_output, self)
