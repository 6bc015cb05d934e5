"""Rewrites a loop that only appends as the comprehension that it amounts to, for analysis.

Before::

    outputs, weights = [], []
    for q, k, v in zip(*splits):
        output, weight = attend(q, k, v)
        outputs.append(output)
        weights.append(weight)

After::

    outputs = [(attend(q, k, v), output, weight) for q, k, v in zip(*splits)]
    weights = outputs
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable


def as_comprehensions(function: ast.FunctionDef, second_is_dropped: bool) -> ast.FunctionDef:
    """Rewrite a copy of `function`. With `second_is_dropped`, `return a, b` becomes `return a`."""
    function = copy.deepcopy(function)
    match function.body[-1]:
        case ast.Return(ast.Tuple([first, ast.Name()])) as last if second_is_dropped:
            last.value = first
    blocks = [getattr(node, part, []) for node in ast.walk(function) for part in ("body", "orelse")]
    for block in (block for block in blocks if isinstance(block, list)):
        for place, loop in enumerate(block):
            if isinstance(loop, ast.For) and not loop.orelse:
                _rewrite(function, block, place, loop)
    return function


def _names(nodes: Iterable[ast.AST], context: type) -> set[str]:
    found = (name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))
    return {name.id for name in found if isinstance(name.ctx, context)}


def _rewrite(function: ast.FunctionDef, block: list[ast.stmt], place: int, loop: ast.For) -> None:
    lists, parts, assigned = [], [], _names([loop.target], ast.Store)
    changing = _names([loop], ast.Store)
    for statement in loop.body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value], [])):
                lists.append(name)
            case ast.Assign([ast.Name() | ast.Tuple() as target], value) if all(
                isinstance(x, (ast.Name, ast.Tuple, ast.Store)) for x in ast.walk(target)
            ):
                pass
            case _:
                return
        if _names([value], ast.Load) & changing - assigned:  # it sees the segment before
            return
        parts.append(value)
        assigned |= _names([statement], ast.Store)
    start = place
    while start and _empties(block[start - 1]):
        start -= 1
    emptied = [name for statement in block[start:place] for name in _empties(statement)]
    later = block[place + 1 :]
    if not lists or sorted(lists) != sorted(set(emptied)) or _outlives(function, later, changing):
        return
    if any(
        isinstance(x, ast.Attribute) and hasattr([], x.attr) for p in parts for x in ast.walk(p)
    ):
        return
    generator = ast.comprehension(loop.target, loop.iter, [], 0)
    made = ast.ListComp(ast.Tuple(parts, ast.Load()), [generator])
    values = [made, *(ast.Name(lists[0], ast.Load()) for _ in lists[1:])]
    block[start : place + 1] = [
        ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), loop)
        for name, value in zip(lists, values)
    ]


def _empties(statement: ast.stmt) -> list[str]:
    """The names in `a = []` or `a, b = [], []`."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.List([])):
            return [name]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(lists)):
            empty = all(ast.unparse(x) == "[]" for x in lists)
            return [ast.unparse(x) for x in targets] if empty else []
    return []


def _outlives(function: ast.FunctionDef, later: list[ast.stmt], names: set[str]) -> bool:
    """Whether code after the loop may read what the last segment has left in one of `names`."""
    if not later:
        return True
    for statement in later:
        if _names([statement], ast.Load) & names:
            return True
        names = (
            names - _names([statement], ast.Store) if isinstance(statement, ast.Assign) else names
        )
    end = later[-1].end_lineno or 0
    rest = (x for x in ast.walk(function) if isinstance(x, ast.Name) and x.lineno > end)
    return bool(_names(rest, ast.Load) & names)
