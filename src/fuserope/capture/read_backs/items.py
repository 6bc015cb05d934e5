"""Which captured `.item()` calls are safe to keep in a graph."""

from __future__ import annotations

import operator
import re

import torch
from torch import fx

from fuserope.compat.tracing import HigherOrderOperator, OpOverload, OpOverloadPacket
from fuserope.graph.examples import example
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import is_unpacking
from fuserope.graph.walk import reached

_ARITHMETIC = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.neg),
    *(torch.sym_int, torch.sym_max, torch.sym_min),
)
# These run their nested graph as it stands, so a scalar may pass through them.
_WRAPPERS = (
    "autograd_function_apply",
    "tag_activation_checkpoint",
    "wrap_checkpoint",
    "wrap_function",
)
_DIFFERENCES = ("sub", "diff")
_LENGTH = re.compile(r"seq_?len|lengths", re.IGNORECASE)


class CaptureDeclined(Exception):
    """A capture that could change what the model does. The message says why."""

    def __init__(self, detail: str, culprit: fx.Node) -> None:
        super().__init__(detail)
        self.culprit = culprit


def is_operator(node: fx.Node) -> bool:
    """Whether it is an op of `torch.ops`, which unlike Python code cannot branch on an integer."""
    return isinstance(node.target, OpOverload | OpOverloadPacket)


def passes_scalars_on(node: fx.Node) -> bool:
    """Whether it is arithmetic among integers, or a call that only moves its arguments."""
    if node.target in _ARITHMETIC:
        values = [example(source) for source in node.all_input_nodes]
        return all(isinstance(value, torch.SymInt | int) for value in values)
    wrapper = isinstance(node.target, HigherOrderOperator) and target_name(node) in _WRAPPERS
    return wrapper or node.op == "output" or is_unpacking(node)


def is_asserted(number: fx.Node) -> bool:
    """Whether a number, or one computed from it, is checked at run time."""

    def is_number(node: fx.Node) -> bool:
        return not is_operator(node) and not isinstance(node.target, HigherOrderOperator)

    derived = reached(number.users, lambda node: node.users if is_number(node) else ())
    return any("assert" in target_name(node) for node in derived)


def is_about_lengths(tensor: fx.Node, code: str) -> bool:
    """Whether a read-back of `tensor`, on this line of code, deserves a place in the report."""
    nearby = [tensor, *tensor.all_input_nodes]
    return bool(_LENGTH.search(code)) or any(target_name(x) in _DIFFERENCES for x in nearby)
