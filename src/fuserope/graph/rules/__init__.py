"""What each ATen op computes. `table` says how a rule is written."""

from fuserope.graph.rules import (
    arithmetic,
    functions,
    indexing,
    logic,
    movement,
    products,
    statistics,
)
from fuserope.graph.rules.table import RULES, Kind, op_name, rule_for

__all__ = [
    "RULES",
    "Kind",
    "arithmetic",
    "functions",
    "indexing",
    "logic",
    "movement",
    "op_name",
    "products",
    "rule_for",
    "statistics",
]
