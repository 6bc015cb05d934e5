"""The Python frames that Dynamo is tracing."""

from __future__ import annotations

import dis
import inspect
import itertools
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


def made_by_the_frame(tx: Any, item: Any) -> bool:
    """Whether `item` is a dict that the running call has made, and keeps in a variable."""
    code = tx.f_code
    names = {name for name, held in tx.symbolic_locals.items() if held is item}
    names -= {*inspect.getargs(code).args, *code.co_cellvars, *code.co_freevars}
    for before, store in itertools.pairwise(dis.get_instructions(code)):
        new = before.opname in ("BUILD_MAP", "BUILD_CONST_KEY_MAP") and not store.is_jump_target
        if "STORE_FAST" in store.opname and not (new and store.opname == "STORE_FAST"):
            names -= set(store.argval if isinstance(store.argval, tuple) else [store.argval])
    return bool(names) and not code.co_flags & inspect.CO_GENERATOR
