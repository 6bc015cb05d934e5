"""The nodes that a stored op replaces, as JSON data, so that it gets eager's gradients.

A row is `[target, args, kwargs, autocast]`. It can name only an ATen op or arithmetic on sizes.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from fuserope.compat.tracing import OpOverload
from fuserope.regions.original import AUTOCAST, Original

_FUNCTIONS: dict[str, Any] = {
    function.__name__: function
    for function in (
        *(operator.getitem, operator.add, operator.sub, operator.mul, operator.neg),
        *(operator.floordiv, operator.truediv, operator.mod, math.ceil, math.floor, math.trunc),
        *(torch.sym_min, torch.sym_max, torch.tensor),
    )
}
_ENUMS = torch.dtype, torch.layout, torch.memory_format


def dump_nodes(original: Original) -> list[Any] | None:
    """The nodes as JSON data. None if one is no ATen op or arithmetic on sizes."""
    numbers = {node: number for number, node in enumerate(original.graph.nodes)}

    def encode(x: Any) -> Any:
        if isinstance(x, list | tuple):
            return list(map(encode, x))
        if isinstance(x, fx.Node):
            return {"node": numbers[x]}
        if isinstance(x, _ENUMS):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, torch.device | complex):
            return {type(x).__name__: str(x)}
        if isinstance(x, int | float | str | None):
            return x
        raise TypeError(x)

    def name(node: fx.Node) -> str:
        if node.op in ("placeholder", "output"):
            return node.op
        if isinstance(node.target, OpOverload) and node.target.namespace == "aten":
            return str(node.target)
        if node.target in _FUNCTIONS.values():
            return str(node.target.__name__)  # type: ignore[union-attr]
        raise TypeError(node.target)

    try:
        return [
            [name(node), *encode((node.args, [*node.kwargs.items()], node.meta.get(AUTOCAST, ())))]
            for node in numbers
        ]
    except TypeError:
        return None


def load_nodes(rows: list[Any]) -> Original:
    """The inverse of `dump_nodes`. Raises `ValueError`."""
    graph, nodes = fx.Graph(), list[fx.Node]()

    def decode(x: Any) -> Any:
        match x:
            case list():
                return tuple(map(decode, x))
            case {"node": int(number)}:
                return nodes[number]
            case {"torch": str(name)} if isinstance(vars(torch)[name], _ENUMS):
                return vars(torch)[name]
            case {"device": str(name)}:
                return torch.device(name)
            case {"complex": str(number)}:
                return complex(number)
        return x

    try:
        for name, args, kwargs, autocast in map(decode, rows):
            op = name if name in ("placeholder", "output") else "call_function"
            target = name if op == name else _FUNCTIONS.get(name) or _aten_op(*name.split("."))
            nodes.append(graph.create_node(op, target, args, dict(kwargs)))
            nodes[-1].meta[AUTOCAST] = autocast
        return Original(graph)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the nodes of a stored plan are damaged: {error!r}") from error


def _aten_op(namespace: str, name: str, overload: str) -> Any:
    op = getattr(getattr(torch.ops.aten, name), overload)
    if namespace != "aten" or not isinstance(op, OpOverload):
        raise TypeError(f"{namespace}.{name}.{overload} is no ATen op")
    return op
