"""What each ATen op computes. `table` says how a rule is written."""

from fuserope.graph.rules import arithmetic, movement
from fuserope.graph.rules.table import RULES, Kind, op_name, rule_for

__all__ = ["RULES", "Kind", "arithmetic", "movement", "op_name", "rule_for"]
