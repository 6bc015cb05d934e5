"""Whether Python code is waiting to handle an exception from the line that is being traced.

A graph has no handlers. Dynamo would run a function that reads back in Python, where they work.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import re
from collections.abc import Container
from types import CodeType

from fuserope.compat.frames import Frame
from fuserope.graph.source_lines import is_in_torch

_OP_ERRORS = re.compile("Exception|(Runtime|Assertion|LinAlg)Error")


def has_handler(frame: Frame) -> bool:
    if is_in_torch(frame.code.co_filename):
        return False
    return frame.in_own_context or frame.line in _handled_lines(frame.code)


def recovers(frame: Frame) -> bool:
    """Whether an `except` would catch the error of an op or an assertion, and carry on."""
    return not is_in_torch(frame.code.co_filename) and any(
        block.lineno <= frame.line <= (block.body[-1].end_lineno or 0)
        and (not handler.type or _OP_ERRORS.search(ast.unparse(handler.type)))
        and not isinstance(handler.body[-1], ast.Raise)
        for block in _try_blocks(frame.code) or ()
        for handler in block.handlers
    )


@functools.lru_cache(maxsize=1024)
def _try_blocks(code: CodeType) -> list[ast.Try] | None:
    """The `try` statements of `code`. None if it may have some, and has no source."""
    if not any(x.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") for x in dis.get_instructions(code)):
        return []
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    blocks = (x for x in ast.walk(tree) if isinstance(x, ast.Try))
    return [x for x in blocks if x.lineno >= code.co_firstlineno] if tree.body else None


@functools.lru_cache(maxsize=1024)
def _handled_lines(code: CodeType) -> Container[int]:
    """The lines inside a `try`. Without the source, all lines of a function that may have one."""
    if (blocks := _try_blocks(code)) is None:
        return {line for _, line in dis.findlinestarts(code) if line}
    # A decorator's `finally` undoes the decorator's own changes, which a failed graph never makes.
    decorates = code.co_flags & inspect.CO_VARKEYWORDS and code.co_freevars
    return {
        line
        for node in blocks
        if node.handlers or not decorates
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
