"""What each ATen op computes. `table` says how a rule is written."""

from fuserope.graph.rules import (
    arithmetic,
    functions,
    images,
    indexing,
    logic,
    movement,
    products,
    softmax,
    statistics,
)
from fuserope.graph.rules.table import RULES, Kind, op_name, rule_for

__all__ = [
    "RULES",
    "Kind",
    "arithmetic",
    "functions",
    "images",
    "indexing",
    "logic",
    "movement",
    "op_name",
    "products",
    "rule_for",
    "softmax",
    "statistics",
]
