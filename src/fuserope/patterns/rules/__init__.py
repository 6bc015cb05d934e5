"""What each ATen op computes. `table` says how a rule is written."""

from fuserope.patterns.rules import arithmetic, movement
from fuserope.patterns.rules.table import RULES, Kind, op_name, rule_for

__all__ = ["RULES", "Kind", "arithmetic", "movement", "op_name", "rule_for"]
