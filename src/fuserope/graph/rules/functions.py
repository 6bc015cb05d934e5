"""Rules for activations, and for the functions that they are written out with."""

from __future__ import annotations

from functools import partial
from typing import Any

from fuserope.graph.operands import Operand, Site
from fuserope.graph.rules.arithmetic import by_library, clamp
from fuserope.graph.rules.table import Kind, rule
from fuserope.ir.values import Value


def _unary(op: str, out: Site, self: Operand) -> Value:
    return by_library(out, op, self)


for _op in ("exp", "log", "log1p", "tanh", "erf", "sigmoid", "silu", "mish"):
    rule(Kind.FUNCTION, _op)(partial(_unary, _op))
for _op in ("hardsigmoid", "hardswish"):
    rule(Kind.FUNCTION | Kind.GLUE, _op)(partial(_unary, _op))


@rule(Kind.FUNCTION, "gelu")
def _gelu(out: Site, self: Operand, approximate: str) -> Value:
    return by_library(out, "gelu_by_tanh" if approximate == "tanh" else "gelu", self)


@rule(Kind.FUNCTION, "softplus")
def _softplus(out: Site, self: Operand, beta: Any, threshold: Any) -> Value:
    return by_library(out, "softplus", self, beta, threshold)


@rule(Kind.FUNCTION, "leaky_relu")
def _leaky_relu(out: Site, self: Operand, negative_slope: Any) -> Value:
    return by_library(out, "leaky_relu", self, negative_slope)


@rule(Kind.FUNCTION, "relu", "hardtanh")
def _relu(out: Site, self: Operand, min_val: Any = 0, max_val: Any = None) -> Value:
    return clamp(out, self, min_val, max_val)


@rule(Kind.FUNCTION, "silu_backward")
def _silu_backward(out: Site, grad_output: Operand, self: Operand) -> Value:
    return by_library(out, "silu_slope", grad_output, self)


@rule(Kind.FUNCTION, "gelu_backward")
def _gelu_backward(out: Site, grad_output: Operand, self: Operand, approximate: str) -> Value:
    op = "gelu_by_tanh_slope" if approximate == "tanh" else "gelu_slope"
    return by_library(out, op, grad_output, self)


@rule(Kind.FUNCTION, "tanh_backward")
def _tanh_backward(out: Site, grad_output: Operand, output: Operand) -> Value:
    return by_library(out, "tanh_slope", grad_output, output)
