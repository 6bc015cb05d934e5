"""The Python frames that Dynamo is tracing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple


class Frame(NamedTuple):
    code: CodeType
    line: int
    globals: Mapping[str, Any]
    in_own_context: bool
    """Whether a context manager other than torch's is open, which may swallow an exception."""


def stack_of(tx: Any) -> Iterator[Frame]:
    """The frames being traced, innermost first."""
    while tx is not None:
        yield Frame(tx.f_code, tx.lineno, tx.f_globals, bool(tx.active_generic_context_managers))
        tx = getattr(tx, "parent", None)
