"""Whether Python code is waiting to handle an exception from the line that is being traced.

A graph has no handlers. Dynamo would run a function that reads back in Python, where they work.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
from collections.abc import Container
from types import CodeType

from fuserope.compat.frames import Frame
from fuserope.graph.source_lines import is_in_torch


def has_handler(frame: Frame) -> bool:
    if is_in_torch(frame.code.co_filename):
        return False
    return frame.in_own_context or frame.line in _handled_lines(frame.code)


@functools.lru_cache(maxsize=1024)
def _handled_lines(code: CodeType) -> Container[int]:
    """The lines inside a `try`. Without the source, all lines of a function that may have one."""
    if not any(x.opname in ("PUSH_EXC_INFO", "SETUP_FINALLY") for x in dis.get_instructions(code)):
        return ()
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        tree = None
    if not (tree and tree.body):
        return {line for _, line in dis.findlinestarts(code) if line}
    # A decorator's `finally` undoes the decorator's own changes, which a failed graph never makes.
    decorates = code.co_flags & inspect.CO_VARKEYWORDS and code.co_freevars
    return {
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and node.lineno >= code.co_firstlineno
        if node.handlers or not decorates
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    }
