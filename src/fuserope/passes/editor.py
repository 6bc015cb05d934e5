"""The one way to edit a graph. Every edit keeps the graph's flow and fake values current."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.subclasses import parts
from fuserope.compat.symbols import expression
from fuserope.compat.tracing import enable_python_dispatcher, size_node, without_guards
from fuserope.graph.examples import call, example, set_example, substitute, tensors_of
from fuserope.graph.flow import Flow, Storage, storages
from fuserope.graph.operands import free_symbols
from fuserope.graph.trace import Mode
from fuserope.graph.walk import reached

aten = torch.ops.aten
_NOT_INHERITED = (
    *("example_value", "val", "tensor_meta", "original_aten", "unbacked_bindings"),
    *("eager_input_vals", "fuserope_"),
)
"""The beginnings of the keys of `meta` that a new node does not inherit."""
_EVALUATE: Any = object()


class Editor:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.graph = flow, flow.graph

    def insert(
        self,
        before: fx.Node,
        target: Any,
        args: Any,
        kwargs: Any = None,
        *,
        value: Any = _EVALUATE,
        like: fx.Node | None = None,
    ) -> fx.Node:
        """Add a call of a function, or of the method that `target` names.

        It has the source line of `like` or `before`. Without a fake `value`, it is run for one.
        """
        op, mode = "call_method" if isinstance(target, str) else "call_function", self._mode(before)
        with self.graph.inserting_before(before):
            node = self.graph.create_node(op, target, tuple(args), kwargs)
        meta = (like or before).meta
        node.meta = {key: x for key, x in meta.items() if not key.startswith(_NOT_INHERITED)}
        self.flow.add(
            set_example(node, evaluate(node, mode) if value is _EVALUATE else value), mode
        )
        return node

    def size(self, before: fx.Node, size: Any) -> Any:
        """An argument that stands for a size, or for a tuple of them."""
        if not isinstance(size, torch.SymInt):
            return tuple(self.size(before, x) for x in size) if isinstance(size, tuple) else size
        symbols = {symbol: self.symbol(before, symbol) for symbol in expression(size).free_symbols}
        node = before.prev
        with self.graph.inserting_before(before):
            result = size_node(self.graph, expression(size), symbols)
        while (node := node.next) is not before:
            set_example(node, call(node, *fx.map_arg((node.args, node.kwargs), example)))
            self.flow.add(node, self._mode(before))
        return result

    def symbol(self, before: fx.Node, symbol: sympy.Symbol) -> fx.Node:
        """A node with the value of one of `symbols`."""
        node, query, dim, size = self.symbols[symbol]
        return self.insert(before, query, (node, dim), value=size) if query else node

    @cached_property
    def symbols(self) -> dict[sympy.Symbol, tuple[fx.Node, Any, int, Any]]:
        """For each size symbol, the node that it is, or the query that reads it off a tensor."""
        nodes = (x for x in self.graph.nodes if x.op == "placeholder" or _binds_symbols(x))
        found: dict[sympy.Symbol, Any] = {}
        for node in sorted(
            nodes, key=lambda x: (_binds_symbols(x), isinstance(example(x), Tensor))
        ):
            if isinstance(given := example(node), torch.SymInt):
                found.setdefault(expression(given), (node, None, 0, given))
            elif (
                isinstance(given, Tensor) and given.layout == torch.strided and not given.is_nested
            ):
                for query, sizes in (
                    (aten.sym_size, given.shape),
                    (aten.sym_stride, given.stride()),
                ):
                    for dim, size in enumerate(sizes):
                        found.setdefault(expression(size), (node, query.int, dim, size))
        return found

    def fold_query(self, query: fx.Node) -> None:
        """Replace a call such as `x.size()` by arithmetic on the symbols, which needs no `x`."""
        answer = self.size(query, example(query))
        for reader in list(query.users):
            substitute(reader, query, answer)
        self.flow.erase(query)

    def replace(self, old: fx.Node, new: fx.Node, users: Iterable[fx.Node] | None = None) -> None:
        """Make `users`, or all users of `old`, take `new`. Their views then show its memory."""
        pending = sorted(old.users if users is None else users)
        for user in pending:
            user.replace_input_with(old, new)
        while pending:
            facts = self.flow.facts[node := heapq.heappop(pending)]
            reads = frozenset[Storage]().union(*map(storages, node.all_input_nodes))
            if facts.pure and storages(node) & facts.reads - reads:
                set_example(node, evaluate(node, facts.mode))
                for user in node.users:
                    heapq.heappush(pending, user)
            self.flow.refresh(node)

    def erase_dead(self, nodes: Iterable[fx.Node], replaced: Container[fx.Node] = ()) -> None:
        """Erase those of `nodes` that nothing needs, and then their sources likewise.

        The effects of the `replaced` nodes are another's now, and do not keep them alive.
        """
        flow, pending = self.flow, sorted(nodes)
        while pending:
            if (node := pending.pop()) not in flow.facts or not node.op.startswith("call"):
                continue
            unused = not node.users and (flow.facts[node].pure or node in replaced)
            for dead in sorted([node] if unused else self._unread_buffer(node), reverse=True):
                pending += (x for x in dead.all_input_nodes if not _binds_symbols(x))
                flow.erase(dead)

    def _unread_buffer(self, node: fx.Node) -> set[fx.Node]:
        """The nodes that create, view and fill the memory of `node`, if nothing else reads it."""
        flow, own = self.flow, storages(node)
        creator = flow.creators.get(next(iter(own))) if len(own) == 1 else None
        if not (creator and flow.facts[creator].trace and flow.is_written(node)):
            return set()
        members = set()
        for member in reached([creator], lambda x: x.users):
            if (
                not flow.is_repeatable(member)
                or storages(member) | flow.facts[member].writes != own
            ):
                return set()
            members.add(member)
        return members

    def _mode(self, node: fx.Node) -> Mode:
        return self.flow.facts[node].mode


def evaluate(node: fx.Node, mode: Mode) -> Any:
    """Run `node` on the fake values of its arguments."""
    first = next(x for other in node.graph.nodes for x in tensors_of(other))
    fake: Any = next(iter(parts(first).values()))
    given = tensors_of(*node.all_input_nodes)
    symbolic = free_symbols(*(size for x in given for size in x.shape))
    with (
        without_guards(fake.fake_mode),
        mode.without_autograd(),
        enable_python_dispatcher() if symbolic else nullcontext(),  # some C++ ops take no symbols
    ):
        torch.set_grad_enabled(mode.grad)
        return call(node, *fx.map_arg((node.args, node.kwargs), example))


def _binds_symbols(node: fx.Node) -> bool:
    return bool(node.meta.get("unbacked_bindings"))
