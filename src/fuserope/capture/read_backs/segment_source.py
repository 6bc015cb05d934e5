"""Proves from a function's source that it treats all segments alike, however many there are.

    splits = [torch.split(x, lengths.tolist(), dim=2) for x in (q, k, v)]
    outputs = [attend(q, k, v) for q, k, v in zip(*splits)]
    return torch.cat(outputs, dim=1)

Each of these lists has one item per segment. If they only ever go to `split`, `zip`, an unfiltered
comprehension and `cat`, the code cannot tell how long they are or which item it holds. A trace
with stand-in segments then holds for any number of real ones. A `for` loop that only appends counts
as a comprehension, and a list that is returned must be dropped by the caller.
"""

from __future__ import annotations

import ast
import functools
import linecache
from collections import Counter
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType

import torch

from fuserope.capture.read_backs.append_loops import as_comprehensions
from fuserope.compat.frames import Frame


class _Role(Enum):
    LENGTHS = auto()
    """The result of `tolist`."""
    PIECES = auto()
    """One item per segment."""
    GROUP = auto()
    """A fixed number of `PIECES`, such as one each for Q, K and V."""


def treats_segments_alike(owner: Frame, callers: Sequence[Frame]) -> bool:
    """Whether every `tolist` in the function of `owner` is used as above."""
    if owner.globals.get("torch") is not torch or "zip" in owner.globals:
        return False
    function = _definition(owner)
    if not function or {"torch", "zip"} & _variables(owner.code):
        return False
    dropped = bool(callers) and _drops_second_result(callers[0])
    return _are_contained(function, dropped)


def _variables(code: CodeType) -> set[str]:
    return {*code.co_varnames, *code.co_cellvars, *code.co_freevars}


@functools.lru_cache(maxsize=256)
def _are_contained(function: ast.FunctionDef, second_is_dropped: bool) -> bool:
    return _Lists(as_comprehensions(function, second_is_dropped)).are_contained()


def _drops_second_result(frame: Frame) -> bool:
    """Whether its current statement is `x, _ = call(...)`, with no use of `_` anywhere."""
    definition = _definition(frame)
    nodes = list(ast.walk(definition)) if definition else []
    read = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
    for node in nodes:
        match node:
            case ast.Assign([ast.Tuple([_, ast.Name(name)])], ast.Call() as call) if (
                node.lineno <= frame.line <= (node.end_lineno or 0)
            ):
                inner = (
                    x.func for x in ast.walk(call) if isinstance(x, ast.Call) and x is not call
                )
                plain = all(hasattr(torch.Tensor, getattr(f, "attr", "")) for f in inner)
                return plain and not {name, "locals"} & read
    return False


def _definition(frame: Frame) -> ast.FunctionDef | None:
    lines = linecache.getlines(frame.code.co_filename, dict(frame.globals))
    return _parsed(frame.code, "".join(lines))


@functools.lru_cache(maxsize=256)
def _parsed(code: CodeType, source: str) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(source)
        compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return None
    if code not in _nested(compiled):  # The file has changed since it was imported.
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if (node.name, first) == (code.co_name, code.co_firstlineno):
                return node
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


class _Lists:
    """Follows the per-segment lists through one function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.nodes = list(ast.walk(function))
        self.variables: dict[str, _Role] = {}
        self.accepted: set[ast.AST] = set()
        """The list expressions that stand where their length cannot be seen."""

    def are_contained(self) -> bool:
        assignments = [node for node in self.nodes if isinstance(node, ast.Assign)]
        for assignment in sorted(assignments, key=lambda node: (node.lineno, node.col_offset)):
            self._assign(assignment)
        lists = [node for node in self.nodes if self._kind(node)]
        names = [node for node in self.nodes if isinstance(node, ast.Name)]
        bindings = Counter(name.id for name in names if not isinstance(name.ctx, ast.Load))
        bindings.update(node.arg for node in self.nodes if isinstance(node, ast.arg))
        read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
        # The graph shows what happens to the segments in one loop. A second could do anything.
        loops = [x for x in lists if isinstance(x, ast.ListComp) and self._kind(x) is _Role.PIECES]
        return (
            len(loops) == 1
            and all(node in self.accepted for node in lists)
            and all(bindings[name] == 1 for name in self.variables.keys() & read)
            and not any(name.id in ("locals", "vars", "eval", "exec") for name in names)
            and not any(isinstance(node, ast.Global | ast.Nonlocal) for node in self.nodes)
        )

    def _assign(self, node: ast.Assign) -> None:
        kind, target = self._kind(node.value), node.targets[0]
        if not kind or len(node.targets) > 1:
            return
        targets = [target]
        if kind is _Role.GROUP and isinstance(target, ast.Tuple):
            kind, targets = _Role.PIECES, target.elts
        if all(isinstance(name, ast.Name) for name in targets):
            self.variables |= dict.fromkeys(map(ast.unparse, targets), kind)
            self.accepted.add(node.value)

    def _take(self, kind: _Role, *nodes: ast.AST) -> bool:
        """Accept `nodes` if all of them are of this kind."""
        found = bool(nodes) and all(self._kind(node) is kind for node in nodes)
        self.accepted.update(nodes if found else ())
        return found

    def _kind(self, node: ast.AST) -> _Role | None:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            return self.variables.get(node.id)
        if isinstance(node, ast.Call):
            return self._kind_of_call(node)
        if isinstance(node, ast.Tuple | ast.List) and self._take(_Role.PIECES, *node.elts):
            return _Role.GROUP
        if isinstance(node, ast.ListComp | ast.GeneratorExp) and len(node.generators) == 1:
            loop = node.generators[0]
            if loop.ifs or any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
                return None
            if isinstance(node, ast.ListComp) and self._take(_Role.PIECES, loop.iter):
                return _Role.PIECES
            if isinstance(loop.iter, ast.Tuple | ast.List) and self._take(_Role.PIECES, node.elt):
                return _Role.GROUP
        return None

    def _kind_of_call(self, node: ast.Call) -> _Role | None:
        name, args = ast.unparse(node.func), node.args
        if name.endswith(".tolist"):
            return _Role.LENGTHS
        if name.endswith((".split", ".split_with_sizes")):
            sizes = args[1:2] if name in ("torch.split", "torch.split_with_sizes") else args[:1]
            return _Role.PIECES if self._take(_Role.LENGTHS, *sizes) else None
        if name == "zip":
            if len(args) == 1 and isinstance(args[0], ast.Starred):
                return _Role.PIECES if self._take(_Role.GROUP, args[0].value) else None
            return _Role.PIECES if self._take(_Role.PIECES, *args) else None
        if name in ("torch.cat", "torch.concat"):
            self._take(_Role.PIECES, *args[:1])
        return None
