"""Turns a functional graph's update of a cache back into writes, which a region can take in.

Before:  new = index_put(cache[0], slots, k); whole = select_scatter(cache, new, 0, 0)
         y = attend(q, whole); copy_(cache, whole)
After:   index_put_(cache[0], slots, k); y = attend(q, cache)
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.flow import storages
from fuserope.graph.walk import nodes_from, reached

aten = torch.ops.aten

_RESHAPES = aten.view.default, aten.reshape.default, aten._unsafe_view.default
_PARTS: dict[Any, Any] = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}
_SCATTERS: dict[Any, Any] = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
}


class _NoChain(Exception):
    pass


def write_in_place(graph: fx.Graph) -> None:
    """Rewrite `graph`. Its fake values must show the aliasing, and are out of date afterwards."""
    for previous, scatter in itertools.pairwise([x for x in graph.nodes if x.target in _SCATTERS]):
        _move_up(scatter, previous)
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        cache, new = copy.all_input_nodes if len(copy.all_input_nodes) == 2 else (copy, copy)
        try:
            steps = sorted(set(_versions(new, cache)))
        except _NoChain:
            continue
        if cache.op == "placeholder" and _may_overwrite(cache, steps, copy):
            updates = {step for step in steps if step.target in _PARTS and _old_part(step)}
            for step in steps:
                _convert(step, step in updates)
            copy.replace_all_uses_with(cache)
            graph.erase_node(copy)


def _move_up(scatter: fx.Node, previous: fx.Node) -> None:
    """Put `scatter` and what it needs right after `previous`, unless it depends on that.

    Inductor moves each node next to its user, which puts readers of K before the write of V.
    """
    needed = set(reached([scatter], lambda x: (y for y in x.all_input_nodes if y >= previous)))
    between = itertools.takewhile(lambda x: x <= scatter, nodes_from(previous))
    readers = set(scatter.all_input_nodes[0].users) - needed
    if previous not in needed and not any(x.is_impure() or x in readers for x in between):
        for node in sorted(needed, reverse=True):
            previous.append(node)


def _versions(node: fx.Node, start: fx.Node) -> Iterator[fx.Node]:
    """The nodes that lead from `start` to `node`, by reshaping it or by replacing parts."""
    while node is not start:
        if not (node.target in (*_RESHAPES, *_PARTS, *_SCATTERS) and example(node).is_contiguous()):
            raise _NoChain
        if node.target not in _RESHAPES and len(node.all_input_nodes) < 2:
            raise _NoChain
        yield node
        if node.target in _PARTS and (part := _old_part(node)):
            yield part
            yield from _versions(node.all_input_nodes[1], part)
        node = node.all_input_nodes[0]
    if not example(start).is_contiguous():
        raise _NoChain


def _old_part(scatter: fx.Node) -> fx.Node | None:
    """The view of the very place that `scatter` fills, if its new content is an update of that."""
    node = scatter.all_input_nodes[1]
    while node.target in (*_RESHAPES, *_PARTS, *_SCATTERS):
        node = node.all_input_nodes[0]
    same_place = node.args == (scatter.args[0], *scatter.args[2:])
    return node if node.target == _PARTS[scatter.target] and same_place else None


def _may_overwrite(cache: fx.Node, steps: list[fx.Node], end: fx.Node) -> bool:
    """Whether no one reads a version after the next write, or takes one out of the graph."""
    writes = [step for step in steps if step.target in (*_PARTS, *_SCATTERS)]
    for version in (cache, *steps):
        memory = storages(version)
        views = reached([version], lambda x: (u for u in x.users if storages(u) & storages(x)))
        readers = {user for view in views if view is not end for user in view.users}
        deadline = min((write for write in writes if write > version), default=end)
        for reader in readers - {*steps, end}:
            is_view = bool(storages(reader) & memory)
            if reader.op == "output" or (reader > deadline and not is_view):
                return False
    return bool(writes)


def _convert(step: fx.Node, is_done: bool) -> None:
    graph = step.graph
    if step.target in _SCATTERS:
        step.target = _SCATTERS[step.target]
    elif step.target in _PARTS:
        base, source = step.all_input_nodes[:2]
        if not is_done:
            with graph.inserting_before(step):
                part = graph.call_function(_PARTS[step.target], (base, *step.args[2:]), step.kwargs)
                copy = graph.call_function(aten.copy_.default, (part, source))
            part.meta = {**step.meta, "val": example(source)}
            copy.meta = dict(part.meta)
        step.replace_all_uses_with(base)
        graph.erase_node(step)
