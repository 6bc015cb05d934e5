"""What each ATen op computes. `table` says how a rule is written."""

from fuserope.graph.rules import (  # noqa: F401  each registers its rules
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

__all__ = ["RULES", "Kind", "op_name", "rule_for"]
