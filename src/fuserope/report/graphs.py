"""Graphs as plain text and data, which hold on to no tensor."""

from __future__ import annotations

import difflib
import math
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.operands import concrete
from fuserope.graph.source_lines import location
from fuserope.ir.printer import tensor_type
from fuserope.ir.remarks import Location, Remark, Replacement


@dataclass(frozen=True)
class Line:
    """One node."""

    name: str
    op: str
    """`input`, `return`, or the name of what is called."""
    type: str
    """Such as `bf16[2, 8, s0, 64]`; empty unless the node gives tensors."""
    code: str
    inputs: tuple[str, ...]
    location: Location
    bytes: int
    """Of its tensors, at the sizes that were traced."""


Listing = dict[str, dict[str, Line]]
"""The nodes by name, for the root graph (under "") and for each nested graph."""


@dataclass(frozen=True, eq=False)
class Graph:
    """One graph that Dynamo captured."""

    name: str
    broken_at: Location | None
    """Where a graph break ended it."""
    remarks: tuple[Remark, ...] = field(repr=False)
    nodes_before: Listing = field(repr=False)
    nodes_after: Listing = field(repr=False)

    @property
    def before(self) -> str:
        """The graph that fuserope was given, one node on each line."""
        return _text(self.nodes_before)

    @property
    def after(self) -> str:
        """The graph that fuserope handed on."""
        return _text(self.nodes_after)

    def call_of(self, record: Replacement) -> tuple[str, Line | None]:
        """The path of the graph that has a region's call, and the call. Nested ones reuse names."""
        calls = ((path, lines.get(record.call)) for path, lines in self.nodes_after.items())
        return next(((path, x) for path, x in calls if x and record.op in x.op), ("", None))

    def diff(self) -> str:
        """A unified diff of the two; empty if nothing changed."""
        before, after = self.before.splitlines(True), self.after.splitlines(True)
        names = f"{self.name} before", f"{self.name} after"
        return "".join(difflib.unified_diff(before, after, *names, n=2))


def listing(root: fx.GraphModule) -> Listing:
    return {
        path: {node.name: _line(node) for node in module.graph.nodes}
        for path, module in root.named_modules()
        if isinstance(module, fx.GraphModule)
    }


def _text(graphs: Listing) -> str:
    rows = []
    for path, lines in graphs.items():
        rows.append(f"def {path or 'forward'}():")
        last = None
        for line in lines.values():
            place = line.location
            if place.line and place != last and line.op != "input":
                rows.append(f"    # {os.path.basename(place.file)}:{place.line}  {place.code}")
                last = place
            annotation = f": {line.type}" if line.type else ""
            target = "" if line.op == "return" else f"{line.name}{annotation} = "
            rows.append(f"    {target}{line.code}")
        rows.append("")
    return "\n".join(rows)


def _line(node: fx.Node) -> Line:
    args = [_argument(value) for value in node.args]
    args += [f"{name}={_argument(value)}" for name, value in node.kwargs.items()]
    if node.op == "placeholder":
        op, code = "input", "input()"
    elif node.op == "output":
        op, code = "return", f"return {args[0]}"
    elif node.op == "get_attr":
        op, code = "input", f"self.{node.target}"
    elif node.op == "call_method":
        op, code = str(node.target), f"{args[0]}.{node.target}({', '.join(args[1:])})"
    else:
        op = _function_name(node.target)
        code = f"{op}({', '.join(args)})"
    inputs = tuple(source.name for source in node.all_input_nodes)
    size = sum(math.prod(concrete(x.shape)) * x.itemsize for x in tensors_of(node))
    return Line(node.name, op, _type(example(node)), code, inputs, location(node), size)


def _function_name(target: Any) -> str:
    name = str(getattr(target, "__name__", target)).removesuffix(".default")
    module = getattr(target, "__module__", None) or ""
    if module.startswith(("torch._ops.", "torch.ops.")):
        return f"{module.rpartition('.')[2]}.{name}"
    return name


def _argument(value: Any) -> str:
    if isinstance(value, slice):
        parts = (value.start, value.stop, value.step)
        return ":".join("" if part is None else repr(part) for part in parts).removesuffix(":")
    if isinstance(value, (tuple, list)):
        items = ", ".join(map(_argument, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return "..." if value is Ellipsis else repr(value)


def _type(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        items = [item for item in map(_type, value) if item]
        if len(items) > 1 and len(set(items)) == 1:
            return f"{len(items)} × {items[0]}"
        return f"({', '.join(items)})" if items else ""
    return tensor_type(value.dtype, value.shape) if isinstance(value, torch.Tensor) else ""
