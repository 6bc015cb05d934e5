"""Replaces a call on tensor subclasses, such as quantised weights, by the plain ops that it runs.

Before:  y = linear(x, w)          After:  y = mm(x, w.qdata.t().to(x.dtype)) * w.scale

The subclass's own code then no longer runs. So it is run once on real tensors, to see that it does
what it does on fake ones, and the Python state that it reads is guarded.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from fuserope.compat.subclasses import is_local_wrapper, is_wrapper, metadata, parts
from fuserope.compat.symbols import is_guarded_graph, size_conditions
from fuserope.compat.tracing import FakeTensor, has_address, storage_key
from fuserope.compat.value_guards import can_install_guards, install_guard, is_capturing
from fuserope.graph.equal_values import EqualValues
from fuserope.graph.examples import example, reads_metadata, tensors_of
from fuserope.graph.flow import PART, READ_ONLY, Flow, storages
from fuserope.graph.source_lines import missed, target_name
from fuserope.graph.subclass_trace import (
    has_other_tensors,
    launches,
    plain_arguments,
    trace_through,
)
from fuserope.graph.trace import (
    Trace,
    fingerprint,
    is_plain_data,
    is_tensor_call,
    tensor_arguments,
)
from fuserope.graph.walk import reached
from fuserope.ir.remarks import Reason
from fuserope.passes.context import Context
from fuserope.passes.editor import Editor
from fuserope.passes.inline import guard_branches, inline, replay
from fuserope.passes.merge_equal import equal_groups, merge
from fuserope.patterns.tables import allocates
from fuserope.runtime.watched_state import Watch

_ADVICE = "Let the subclass run the same ATen ops whether or not it is traced, and keep no state."


class _Verdict(NamedTuple):
    why_not: str
    """Why the call stays. Empty if its trace can stand for it."""
    trace: Trace | None = None
    """Only of a call that is known to change nothing."""


def unwrap_subclasses(flow: Flow, context: Context) -> None:
    inputs = [x for x in flow.graph.find_nodes(op="placeholder") if _is_unwrappable(example(x))]
    guarded = is_guarded_graph(flow.graph) and can_install_guards()
    if inputs and guarded and not (flow.owner or is_capturing()):
        _Unwrapper(flow, context).run(inputs)


def _is_unwrappable(value: Any) -> bool:
    if not is_local_wrapper(value):
        return False
    return all(type(x) is FakeTensor and has_address(x) for x in parts(value).values())


def _makes_a_subclass(flow: Flow, node: fx.Node) -> bool:
    """As each op on an activation of a subclass does. A view of a weight makes none."""
    return any(map(is_wrapper, tensors_of(node))) and not storages(node) <= flow.facts[node].reads


class _Unwrapper:
    def __init__(self, flow: Flow, context: Context) -> None:
        self.flow, self.remarks, self.editor = flow, context.remarks, Editor(flow)
        self.parts: dict[fx.Node, list[fx.Node]] = {}
        """For a node that gives a subclass, those that give its plain tensors."""
        self.verdicts: dict[Any, list[tuple[Any, _Verdict]]] = defaultdict(list)
        self.watch = Watch()

    def run(self, inputs: list[fx.Node]) -> None:
        flow, nodes = self.flow, list(self.flow.graph.nodes)
        first = next(node for node in nodes if node.op != "placeholder")
        for node in inputs:
            self.parts[node] = [self._part(node, path, first) for path in parts(example(node))]
        for node in nodes:
            if self._takes_known_subclasses(node) and not _makes_a_subclass(flow, node):
                self._unwrap(node)
        added = set(flow.graph.nodes).difference(nodes)
        self.editor.erase_dead([*added, *self.parts], self.parts)
        _share_work(flow, added, {storage for node in inputs for storage in storages(node)})
        text = "the code of a tensor subclass reads the same Python state"
        install_guard(f"___same_state_{id(self)}", self.watch.check(), "", text)

    def _part(self, node: fx.Node, path: str, before: fx.Node) -> fx.Node:
        def attribute(owner: fx.Node, name: str) -> fx.Node:
            value = getattr(example(owner), name)
            part = self.editor.insert(before, getattr, (owner, name), value=value, like=node)
            part.meta[PART] = True
            return part

        return functools.reduce(attribute, path.split("."), node)

    def _takes_known_subclasses(self, node: fx.Node) -> bool:
        given = tensor_arguments(node)
        others = (example(x) for x in node.all_input_nodes if x not in given)
        return (
            node in self.flow.facts
            and any(x in self.parts for x in given)
            and all(x in self.parts or type(example(x)) is FakeTensor for x in given)
            and all(map(is_plain_data, others))
            and is_tensor_call(node)
            and not (node.target is getattr or reads_metadata(node) or self.flow.is_tracked(node))
        )

    def _unwrap(self, node: fx.Node) -> None:
        why_not, trace = self._verdict(node)
        given = [x for y in tensor_arguments(node) for x in self.parts.get(y, [y])]
        if trace:
            node.meta[READ_ONLY] = True
            self.flow.refresh(node)
        if trace and not why_not and is_wrapper(example(node)):  # users may not need this view
            add, size = (functools.partial(x, node) for x in (self.editor.insert, self.editor.size))
            slots = replay(trace, given, add, size)
            self.parts[node] = [slots[slot.index] for slot in trace.results]
        elif why_not or not (trace and inline(self.flow, node, trace, given, self.editor)):
            kind = next(type(example(x)).__name__ for x in node.all_input_nodes if x in self.parts)
            why = why_not or "its ops need a size that the graph lacks"
            detail = f"`{target_name(node)}` of a {kind} runs as it is, because {why}"
            self.remarks.append(missed(node, Reason.LEFT_OUTSIDE, detail, _ADVICE))

    def _verdict(self, node: fx.Node) -> _Verdict:
        """Equal layers share one."""
        given = tensor_arguments(node)
        arguments = fx.map_arg(
            (node.args, node.kwargs), lambda x: (given.index(x),) if x in given else example(x)
        )
        layouts = arguments, list(map(example, given)), plain_arguments(node)
        known = self.verdicts[node.target, repr(fingerprint(layouts)), self.flow.facts[node].mode]
        about = [metadata(example(x)) for x in given]
        if not (verdict := next((found for same, found in known if same == about), None)):
            known.append((about, verdict := self._examine(node)))
        return verdict

    def _examine(self, node: fx.Node) -> _Verdict:
        mode, watch, inputs = self.flow.facts[node].mode, Watch(), plain_arguments(node)
        with size_conditions(inputs[0]) as conditions:
            fake = trace_through(node, mode, real=False)
        if not fake:
            return _Verdict("its code raises on fake tensors")
        if fake.writes or fake.random:
            return _Verdict("it writes to an argument, or draws random numbers")
        with torch.random.fork_rng(sorted({x.device.index for x in inputs if x.is_cuda})):
            real = trace_through(node, mode, real=True, around=watch.watching)
        if not real or watch.problem:
            return _Verdict(f"its code {watch.problem or 'raises on zeros'}")
        if real.writes or has_other_tensors(real, len(inputs)):
            return _Verdict("it uses a tensor that is not among its arguments")
        if needed := guard_branches(self.flow, conditions, inputs[0]):
            return _Verdict(f"its code needs {needed}, and this graph cannot guard that")
        self.watch.update(watch)
        if launches(fake) != launches(real):
            return _Verdict("it runs other ops on fake tensors than on real ones", fake)
        if mode.autocast:
            return _Verdict("autocast would act on its ops a second time", fake)
        results = {storage_key(fake.tensors[x.index]) for x in fake.results}
        is_view = not results.isdisjoint(map(storage_key, fake.tensors[: len(inputs)]))
        wraps = list(map(is_wrapper, tensors_of(node)))
        if any(wraps) != is_view or (is_view and len(wraps) > 1):
            return _Verdict("it makes a new subclass, or a plain view of one", fake)
        return _Verdict("", fake)


def _share_work(flow: Flow, added: set[fx.Node], weights: set[int]) -> None:
    """Quantise an input once for Q, K and V. A dequantised weight is too large to keep."""
    plain = [x for x in flow.facts if x not in added and not storages(x) <= weights]
    active = added & set(reached(plain, lambda x: x.users))
    values = EqualValues(flow)
    groups = (
        [x for x in group if x in active and allocates(flow, x)] for group in equal_groups(values)
    )
    merge(values, groups)
