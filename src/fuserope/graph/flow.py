"""Which memory each node reads and writes, and under which grad and autocast mode.

Dynamo's graph is not functional: `x.add_(1)` changes what later readers of any view of `x` see,
with no edge to show it. Fake storages reveal the aliasing, and traces reveal the writes.
"""

from __future__ import annotations

import operator
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import fx

from fuserope.compat.dtensor import is_conversion, is_dtensor
from fuserope.compat.subclasses import parts
from fuserope.compat.symbols import SYMBOLIC
from fuserope.compat.tracing import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    storage_key,
)
from fuserope.graph.examples import example, is_item, reads_metadata, tensors_in, tensors_of
from fuserope.graph.rules import op_name
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import Mode, Step, Trace, Tracer, is_unpacking, tensor_arguments

Storage = int

RUN_ONCE = "wrap", "tag_activation_checkpoint", "autograd_function_apply", "invoke_subgraph"
"""The names of the higher-order ops that simply call their body begin with these."""
PART = "fuserope_part"
"""In the `meta` of a `getattr` that takes an inner tensor from a subclass."""
READ_ONLY = "fuserope_read_only"
"""In the `meta` of a call on subclasses that has been seen to write nothing."""
_KNOWN_PACKAGES = ("torch", "_operator", "builtins", "math", "einops", "fuserope")
_SWITCHES_INSIDE = {
    "wrap_with_set_grad_enabled": "_set_grad_enabled",
    "wrap_with_autocast": "_enter_autocast",
}
_MODE_SWITCHES = ("autocast", "grad_enabled", "inference_mode")
_IDLE = (
    *("_log_api_usage_once", "get_device_capability", "get_device_properties", "get_device_name"),
    *("device_count", "current_device", "is_available", "is_bf16_supported", "is_initialized"),
    *("is_flash_attention_available", "get_rank", "get_world_size"),
)
"""Dynamo takes their results for constants, and leaves the calls in the graph."""
_RUNS_HOOKS = ("backward", "grad")
_REBINDS = ("set_", "shallow_copy_data_", "resize_", "resize_as_", "resize_storage_bytes_")


@dataclass(frozen=True)
class Facts:
    mode: Mode
    trace: Trace | None
    reads: frozenset[Storage]
    writes: frozenset[Storage]
    pure: bool
    """Known to write nothing, draw no random numbers, and change no mode."""

    @property
    def steps(self) -> Sequence[Step]:
        return self.trace.steps if self.trace else ()

    @cached_property
    def ops(self) -> list[str]:
        """The names of its ATen ops, without overloads and in-place marks."""
        return [op_name(step.op) for step in self.steps]


def storages(node: fx.Node) -> frozenset[Storage]:
    """The memory behind the tensors that `node` returns."""
    if type(value := example(node)) is FakeTensor:  # nearly always, and this is asked very often
        return frozenset((storage_key(value),))
    return frozenset(storage_key(inner) for x in tensors_in(value) for inner in parts(x).values())


class Flow:
    """The facts of one graph. A pass that adds or erases nodes keeps them current.

    `children` holds the flows of nested graphs: checkpointed blocks, `autograd.Function` bodies.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        mode: Mode,
        tracer: Tracer,
        owner: str = "",
        parent: Flow | None = None,
    ) -> None:
        self.owner, self.parent = owner, parent
        """For a nested graph, the name of the op that runs it and the flow of that op."""
        self.module, self.graph, self.tracer = module, module.graph, tracer
        self.facts: dict[fx.Node, Facts] = {}
        self.creators: dict[Storage, fx.Node] = {}
        self.writers: dict[Storage, list[fx.Node]] = defaultdict(list)
        """In the graph's order."""
        self.opaque: set[fx.Node] = set()
        """The nodes that may touch any memory, whether or not it is among their arguments."""
        self.children: dict[str, Flow] = {}
        self._foreign: dict[Storage, torch.dtype] = {}
        self._alive: list[Any] = []
        """Every fake value that was seen. A storage that dies would pass its key on."""
        arguments = self.graph.find_nodes(op="placeholder")
        self._arguments = frozenset[Storage]().union(*map(storages, arguments))
        self._stale = _reshaped_in_place(self.graph)
        self._rebound = _rebound_storages(self.graph)
        saved: dict[fx.Node, Mode] = {}
        for node in self.graph.nodes:
            self.add(node, mode)
            mode = _mode_after(node, mode, saved)

    def walk(self) -> Iterator[Flow]:
        """This flow and all nested ones."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def add(self, node: fx.Node, mode: Mode) -> None:
        """Record the facts of a new node, whose example value is set."""
        self._alive.append(example(node))
        reads = frozenset[Storage]().union(*map(storages, node.all_input_nodes))
        stale = any(
            node <= self._stale.get(id(x), node.prev)
            for x in tensors_of(node, *node.all_input_nodes)
        )
        stale |= not self._rebound.isdisjoint(reads | storages(node))
        plain = is_unpacking(node) or reads_metadata(node) or is_item(node)
        trace = None if stale or plain else self.tracer.trace(node, mode)
        if trace:
            sources = tensor_arguments(node)
            writes = frozenset[Storage]().union(*(storages(sources[i]) for i in trace.writes))
            pure = not writes and trace.is_deterministic("aten", "prims")
        elif self._is_opaque(node, mode):
            writes, pure = reads, False
            self.opaque.add(node)
        elif node.op in ("placeholder", "get_attr", "output") or _is_bookkeeping(node):
            writes, pure = frozenset(), node.op != "output"
        else:
            writes, pure = reads if self._may_write(node, mode) else frozenset(), False
        self.facts[node] = Facts(mode, trace, reads, writes, pure)
        for storage in storages(node) - reads:
            self.creators.setdefault(storage, node)
        if is_unpacking(node) and self._is_only_way_to(node):
            self.creators |= dict.fromkeys(storages(node), node)
        if not trace and not is_unpacking(node):
            self._foreign |= {
                storage_key(inner): inner.dtype
                for tensor in tensors_of(node)
                for inner in parts(tensor).values()
                if storage_key(inner) not in reads
            }
        for storage in writes:
            insort(self.writers[storage], node)

    def refresh(self, node: fx.Node) -> None:
        """Update the facts of a node after its arguments have changed."""
        for storage in self.facts[node].writes:
            self.writers[storage].remove(node)
        self.add(node, self.facts[node].mode)

    def declare_read_only(self, node: fx.Node) -> None:
        """Record that a call which could not be traced writes nothing."""
        for storage in self.facts[node].writes:
            self.writers[storage].remove(node)
        self.facts[node] = replace(self.facts[node], writes=frozenset())
        self.opaque.discard(node)

    def erase(self, node: fx.Node) -> None:
        """Remove a node that has no users, from the graph too."""
        self.declare_read_only(node)
        del self.facts[node]
        for storage in storages(node):
            if self.creators.get(storage) is node:
                del self.creators[storage]
        self.graph.erase_node(node)

    def is_repeatable(self, node: fx.Node) -> bool:
        """Whether `node` gives the same values, and makes the same writes, each time it runs."""
        facts = self.facts[node]
        if not facts.trace:
            return facts.pure and node.op.startswith("call")
        return facts.trace.is_deterministic("aten")

    def is_tracked(self, node: fx.Node) -> bool:
        """Whether autograd records what `node` does to one of its arguments."""
        given = (example(source) for source in tensor_arguments(node))
        return self.facts[node].mode.grad and any(tensor.requires_grad for tensor in given)

    def same_grad_mode(self, a: fx.Node, b: fx.Node) -> bool:
        x, y = self.facts[a].mode, self.facts[b].mode
        return (x.grad, x.inference) == (y.grad, y.inference)

    def writes_between(self, storage: Storage, start: fx.Node, end: fx.Node) -> list[fx.Node]:
        """The nodes strictly between the two that may write to `storage`."""
        aliases = self.aliases(storage, self.writers)
        found = {node for node in self.opaque if start < node < end}
        for writers in (self.writers.get(key, []) for key in aliases):
            found.update(writers[bisect_right(writers, start) : bisect_left(writers, end)])
        return sorted(found)

    def aliases(self, storage: Storage, among: Iterable[Storage]) -> list[Storage]:
        """`storage`, and the others that may overlap it.

        An unknown op may return any memory of its dtype. That two inputs of the graph overlap at
        run time is left to `runtime.guard`.
        """
        dtype = self._foreign.get(storage)
        alike = (other for other in among if self._foreign.get(other) == dtype) if dtype else ()
        return [storage, *(other for other in alike if not {storage, other} <= self._arguments)]

    def is_written(self, node: fx.Node) -> bool:
        """Whether any node of the graph writes to the memory of `node`."""
        return any(self.writers.get(storage) for storage in storages(node))

    def writers_of(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that write to the memory of `node`."""
        return [writer for storage in storages(node) for writer in self.writers.get(storage, ())]

    def is_foreign(self, storage: Storage) -> bool:
        """Whether code outside the graph may hold this memory: an input, or an unknown result."""
        return storage in self._foreign

    def _is_only_way_to(self, item: fx.Node) -> bool:
        """Whether it is the one node that takes a new tensor from an op with several results."""
        parent = item.all_input_nodes[0]
        new = all(self.creators.get(storage) is parent for storage in storages(item))
        rivals = [user for user in parent.users if user.args == item.args or not is_unpacking(user)]
        return bool(new and self.facts[parent].trace) and rivals == [item]

    def _is_opaque(self, node: fx.Node, mode: Mode) -> bool:
        """Whether it may touch any memory. torch's own functions touch only their arguments."""
        if node.op not in ("call_function", "call_method"):
            return node.op == "call_module"
        if isinstance(node.target, HigherOrderOperator):
            bodies = self._bodies(node, mode)
            known = bodies or target_name(node).startswith("triton_kernel")
            return not known or any(body.opaque for body in bodies)
        if target_name(node) in _RUNS_HOOKS:
            return True
        owner = getattr(node.target, "__objclass__", node.target)  # as for `Tensor.set_`
        package = (getattr(owner, "__module__", None) or "").partition(".")[0]
        return node.op == "call_function" and package not in _KNOWN_PACKAGES

    def _may_write(self, node: fx.Node, mode: Mode) -> bool:
        if is_conversion(node) or READ_ONLY in node.meta:
            return False
        distributed = any(map(is_dtensor, tensors_of(node, *node.all_input_nodes)))
        if distributed and (trace := self.tracer.trace(node, mode, shards=True)):
            return bool(trace.writes)
        if isinstance(node.target, OpOverload):
            return node.target._schema.is_mutable
        flows = self._bodies(node, mode)
        if not (isinstance(node.target, HigherOrderOperator) and flows):
            return True
        return any(
            key in flow._foreign and on for flow in flows for key, on in flow.writers.items()
        )

    def _bodies(self, node: fx.Node, mode: Mode) -> list[Flow]:
        mode = _switched(mode, _SWITCHES_INSIDE.get(target_name(node), ""), node.args)
        found = (self._child(n, mode, node) for n in node.all_input_nodes if n.op == "get_attr")
        return [body for body in found if body]

    def _child(self, attribute: fx.Node, mode: Mode, owner: fx.Node) -> Flow | None:
        name = str(attribute.target)
        body = getattr(self.module, name, None)
        if isinstance(body, fx.GraphModule) and name not in self.children:
            self.children[name] = Flow(body, mode, self.tracer, target_name(owner), self)
        return self.children.get(name)


def _is_bookkeeping(node: fx.Node) -> bool:
    """Whether it unpacks, reads a shape or a scalar, computes a size, or queries the device."""
    if is_unpacking(node) or reads_metadata(node) or is_item(node) or node.target is getattr:
        return True
    if getattr(node.target, "__name__", "") in _IDLE and node.op == "call_function":
        return True
    return isinstance(example(node), (*SYMBOLIC, int, float)) and not any(
        tensors_of(source) for source in node.all_input_nodes
    )


@lru_cache(maxsize=1024)
def _changes_shape(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads)


def _reshaped_in_place(graph: fx.Graph) -> dict[int, fx.Node]:
    """The last op like `unsqueeze_` on each fake value. Up to there, its shape is misleading."""
    last = {}
    for node in graph.nodes:
        name = target_name(node)
        if not name.startswith("__") and _changes_shape(name) and node.all_input_nodes:
            last[id(example(node.all_input_nodes[0]))] = node
    return last


def _rebound_storages(graph: fx.Graph) -> frozenset[Storage]:
    """The storages involved in `x.data = y`. Fake values cannot tell when `x` had which."""
    rebinding = (node for node in graph.nodes if target_name(node) in _REBINDS)
    return frozenset(s for node in rebinding for x in node.all_input_nodes for s in storages(x))


def _mode_after(node: fx.Node, mode: Mode, saved: dict[fx.Node, Mode]) -> Mode:
    """The mode after `node`. `saved` holds the mode before each node that has entered a block."""
    name = getattr(node.target, "__name__", "")
    args: Any = node.args
    if name in ("_enter_inference_mode", "_enter_autocast"):
        saved[node] = mode
    if name == "_exit_inference_mode" and args[0] in saved:
        return replace(saved[args[0]], autocast=mode.autocast)
    if name == "_exit_autocast" and args[0] in saved:
        return replace(mode, autocast=saved[args[0]].autocast)
    return _switched(mode, name, args)


def _switched(mode: Mode, name: str, args: Any) -> Mode:
    if name == "_set_grad_enabled":
        return replace(mode, grad=args[0])
    if name in ("_enter_dual_level", "_exit_dual_level"):
        return replace(mode, tangents="enter" in name)
    if name == "_enter_inference_mode":
        return replace(mode, grad=not args[0], inference=args[0])
    if name == "_enter_autocast":
        defaults: list[Any] = [None, None, True]
        device, dtype, enabled = [*args, *defaults[len(args) :]][:3]
        active = dict(mode.autocast)
        dtype = dtype or active.get(device) or torch.get_autocast_dtype(device)
        active.pop(device, None)
        if enabled:
            active[device] = dtype
        return replace(mode, autocast=tuple(sorted(active.items(), key=operator.itemgetter(0))))
    return mode


def can_reorder(flow: Flow) -> bool:
    """Whether the graph uses no streams, whose events the flow does not follow."""
    return not any(
        "stream" in str(node.target).lower() for node in flow.graph.nodes if "call" in node.op
    )


def has_unknown_effect(flow: Flow, node: fx.Node) -> bool:
    """Whether no work may be moved past `node`."""
    facts, name = flow.facts[node], getattr(node.target, "__name__", "")
    known = facts.pure or facts.trace or facts.reads or name.endswith(_MODE_SWITCHES)
    return node in flow.opaque or not known


def picks_attention_kernel(flow: Flow) -> bool:
    """Whether the graph, or one around it, calls `sdpa_kernel`. Traces do not show its effect."""
    here = any("sdpa_kernel" in target_name(node) for node in flow.graph.nodes)
    return here or bool(flow.parent and picks_attention_kernel(flow.parent))
