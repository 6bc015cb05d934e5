"""Replaces a node by one node for each ATen op of a trace."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.symbols import SYMBOLIC, expression
from fuserope.compat.tracing import FakeTensor, pytree
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow, storages
from fuserope.graph.operands import free_symbols
from fuserope.graph.trace import Slot, Trace, fingerprint, is_unpacking, tensor_arguments
from fuserope.passes.editor import Editor

aten = torch.ops.aten


def inline(flow: Flow, node: fx.Node, trace: Trace) -> bool:
    """Returns False, with nothing changed, if the trace needs a value that the graph lacks."""
    editor, single = Editor(flow), isinstance(example(node), Tensor)
    numbers = {expression(example(x)): x for x in node.all_input_nodes if _is_number(example(x))}
    leaves = pytree.tree_leaves([step.arguments for step in trace.steps])
    sizes = [x for x in leaves if _is_number(x) and expression(x) not in numbers]
    plain = all(isinstance(x, FakeTensor) for x in trace.tensors) and not trace.random
    if not (plain and free_symbols(*sizes) <= editor.symbols.keys()):
        return False
    if not (single or all(map(is_unpacking, node.users))):
        return False
    slots = dict(enumerate(tensor_arguments(node)))

    def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return editor.insert(node, target, args, kwargs)

    def argument(x: Any) -> Any:
        if _is_number(x):
            return numbers.get(expression(x)) or editor.size(node, x)
        return slots[x.index] if isinstance(x, Slot) else x

    for step in trace.steps:
        named = pytree.tree_map(argument, step.arguments)
        positional = [named.pop(p.name) for p in step.op._schema.arguments if not p.kwarg_only]
        made = add(step.op, *positional, **named)
        for place, slot in enumerate(step.results):
            several = not isinstance(example(made), Tensor)
            slots[slot.index] = add(operator.getitem, made, place) if several else made

    taken, results = set(flow.facts[node].reads), []
    for slot, wanted in zip(trace.results, tensors_in(example(node))):
        result = slots[slot.index]
        if storages(result) & taken or fingerprint(example(result)) != fingerprint(wanted):
            layout = (list(map(argument, part)) for part in (wanted.shape, wanted.stride()))
            result = add(
                aten.copy.default, add(aten.new_empty_strided.default, result, *layout), result
            )
        taken |= storages(result)
        results.append(result)
    for old in [node] if single else list(node.users):
        editor.replace(old, results[0 if single else old.args[1]])  # type: ignore[index]
        if not single:
            flow.erase(old)
    flow.erase(node)
    return True


def _is_number(x: Any) -> bool:
    return isinstance(x, SYMBOLIC)
