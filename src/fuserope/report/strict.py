"""The `fuserope.strict` option: a missed fusion is a compile error."""

from __future__ import annotations

from collections.abc import Sequence

from fuserope.ir.remarks import ADVISORY, Missed, Remark
from fuserope.report import text


class MissedFusionError(RuntimeError):
    """Raised while compiling, so that torch wraps it in its `BackendCompilerFailed`."""


def violations(remarks: Sequence[Remark]) -> list[Missed]:
    return [r for r in remarks if isinstance(r, Missed) and r.reason not in ADVISORY]


def enforce(remarks: Sequence[Remark]) -> None:
    if groups := text.grouped(violations(remarks)):
        reasons = "\n\n".join(map(text.paragraph, groups))
        raise MissedFusionError(f"fuserope.strict is on, and a fusion was missed.\n\n{reasons}")
