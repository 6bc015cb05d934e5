"""Reads from a function's source what depends on a call such as `is_compiling()`."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import sys
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from fuserope.compat.frames import Frame

_DIAGNOSTIC = re.compile(r"\w*warn\w*|print|debug|info(_once)?|error|\w*mark_(static|dynamic)\w*")
_PURE = re.compile(
    r"_?is\w+|(get|has)attr|get|len|type|str|repr|int|float|bool|list|tuple|format|join|\w+Error"
    r"|item|tolist|size|dim|numel|any|all|min|max|abs|sum|mean|std|norm|detach|cpu|equal|allclose"
)
_RUNS_LATER = ast.For, ast.While, ast.FunctionDef, ast.Lambda, ast.GeneratorExp


class Effect(Enum):
    NONE = auto()
    """It only logs, warns, or leaves hints for the compiler."""
    RAISES = auto()
    """It may also raise."""
    ANY = auto()


class Branch(NamedTuple):
    """The code that runs differently depending on the answer."""

    lines: range
    effect: Effect


def branch_at(frame: Frame) -> Branch:
    """The branch on the call in the frame's current line. If in doubt, the rest of the function."""
    source = "".join(linecache.getlines(frame.code.co_filename, dict(frame.globals)))
    return _branch(source, frame.line)


@functools.lru_cache(maxsize=256)
def _branch(source: str, line: int) -> Branch:
    around = [function for function in _functions(source) if line in _lines(function)]
    tests = (x for f in around[-1:] for x in ast.walk(f) if isinstance(x, ast.If))
    if not (test := next((x for x in tests if line in _lines(x.test)), None)):
        return Branch(range(line, sys.maxsize), Effect.ANY)
    function, statements = around[-1], list[ast.stmt]([test])
    if any(isinstance(x, ast.Return | ast.Continue | ast.Break) for x in ast.walk(test)):
        if test not in function.body:
            return Branch(range(test.lineno, sys.maxsize), Effect.ANY)
        statements = function.body[function.body.index(test) :]
    lines = range(test.lineno, _lines(statements[-1]).stop)
    return Branch(lines, _effect(statements, _names_outside(function, lines)))


@functools.lru_cache(maxsize=16)
def _functions(source: str) -> list[ast.FunctionDef]:
    """The functions in `source`, outer ones first."""
    try:
        return [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.FunctionDef)]
    except (SyntaxError, ValueError):
        return []


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _names_outside(function: ast.FunctionDef, lines: range) -> set[str]:
    """The names that other code may use after `lines` have run."""
    nodes = list(ast.walk(function))
    shared = {name for x in nodes if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names}
    rerun = {x for node in nodes[1:] if isinstance(node, _RUNS_LATER) for x in ast.walk(node)}
    names = (x for x in nodes if isinstance(x, ast.Name) and x.lineno not in lines)
    return shared | {x.id for x in names if x.lineno > lines.start or x in rerun}


def _effect(statements: Sequence[ast.stmt], used_elsewhere: set[str]) -> Effect:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    if not all(_is_harmless(node, used_elsewhere) for node in nodes):
        return Effect.ANY
    raises = any(isinstance(node, ast.Raise | ast.Assert) for node in nodes)
    return Effect.RAISES if raises else Effect.NONE


def _is_harmless(node: ast.AST, used_elsewhere: set[str]) -> bool:
    """Whether this node, its children aside, leaves the program's values as they are."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            in_place = name.endswith("_")
            return not in_place and bool(_DIAGNOSTIC.fullmatch(name) or _PURE.fullmatch(name))
        case ast.Name(id=name, ctx=ast.Store()):
            return name not in used_elsewhere
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return False
        case ast.Call() | ast.Yield() | ast.YieldFrom():
            return False
        case ast.AugAssign(value=value):  # on a tensor it would write
            return isinstance(value, ast.JoinedStr)
        case ast.Return(value=value):
            return value is None
        case ast.stmt():
            return isinstance(
                node, ast.If | ast.For | ast.Assign | ast.Expr | ast.Pass | ast.Raise | ast.Assert
            )
    return True
