"""The table that says what each ATen op computes, in the primitives of `ir.values`.

A rule takes the `Site`, then the op's arguments under their schema names, and returns the result.
It serves the op's in-place and `out=` forms too. It raises `Unsupported` for arguments that it
does not handle; the node then stays outside every region, as does an op without a rule.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

import torch

from fuserope.compat.tracing import OpOverload


class Kind(Flag):
    """What an op does, as far as the growth of a region cares."""

    NONE = 0
    VIEW = auto()
    BLANK = auto()
    """Makes a tensor without reading one."""
    COPY = auto()
    JOIN = auto()
    CAST = auto()
    SCALE = auto()
    """Multiplies or negates."""
    COMBINE = auto()
    """Adds, so it may be the last step of a rotation."""
    OTHER = auto()
    """Other pointwise arithmetic."""
    ANGLE = auto()
    """Cosine or sine: too slow to redo for each head."""
    REDUCE = auto()
    FUNCTION = auto()
    """An activation, or another function that no norm or rotation is made of."""
    LOGIC = auto()
    """Compares, counts, or selects by a mask at run time."""
    INTEGER = auto()
    """Has a result that is not floating-point. No rule has this kind, but its use may."""
    CONTRACTION = auto()
    """Sums along another dimension than the last. Only the use of a rule has this kind."""
    GLUE = auto()
    """No pattern but glue holds it: a softmax, a loss, pooling, or a long row."""
    PRODUCT = auto()
    """A matrix product of few rows."""
    IMAGE = auto()
    """A statistic that does not follow the last dimension. Only the use of a rule has this kind."""


@dataclass(frozen=True)
class Rule:
    kind: Kind
    apply: Callable[..., Any]


RULES: dict[str, Rule] = {}
_CAST = torch.ops.prims.convert_element_type.default


def rule(kind: Kind, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, Rule(kind, function)))
        return function

    return register


def op_name(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).removesuffix("_")


def rule_for(op: OpOverload) -> Rule | None:
    return RULES.get(op_name(op)) if op.namespace == "aten" or op is _CAST else None
