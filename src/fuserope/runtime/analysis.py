"""Works out how a rewritten graph runs: its direct calls, and whether a CUDA graph can hold it."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.compat.cuda_graphs import is_static_input
from fuserope.compat.subclasses import is_local_wrapper, is_wrapper, parts
from fuserope.compat.symbols import unbacked_symbols
from fuserope.compat.tracing import FakeTensor, has_address, storage_key
from fuserope.graph.examples import example, is_item, reads_metadata, tensors_in, tensors_of
from fuserope.graph.flow import PART, RUN_ONCE, Flow, can_reorder, has_unknown_effect, storages
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import op_name
from fuserope.graph.source_lines import location, missed, target_name
from fuserope.graph.trace import fingerprint, is_unpacking
from fuserope.graph.walk import reached
from fuserope.ir.remarks import Reason, Remark
from fuserope.ir.sizes import byte_length
from fuserope.ir.structure import overwritable_inputs
from fuserope.kernels.custom_ops.plan_op import runner_of
from fuserope.kernels.target import runs_kernels
from fuserope.runtime.guard import guard_settings
from fuserope.runtime.spec import CallSite, CudaGraphSpec, InputMemory, RuntimeSpec

MAX_BRANCHES = 3


def analyse(flow: Flow, changed: bool, cuda_graphs: bool, remarks: list[Remark]) -> RuntimeSpec:
    """If `cuda_graphs` are wanted and cannot be had, `remarks` gets the reason."""
    device = _graphed_device(flow)
    spec = RuntimeSpec(call_sites(flow), inputs=tuple(input_memories(flow)))
    if cuda_graphs and device:
        if not (obstacle := next(obstacles(flow, device), None)):
            spec = replace(spec, branches=tuple(branches(flow)), capturing=capturing(flow, device))
        else:
            node, why = obstacle
            detail = f"this graph runs without a CUDA graph, because {why}"
            advice = "Move this out of the compiled function, if its host time matters."
            remarks.append(missed(node, Reason.NO_CUDA_GRAPH, detail, advice))
    if not (changed or spec.capturing):
        return RuntimeSpec()
    return replace(spec, settings=guard_settings(device or torch.device("cpu")))


def _graphed_device(flow: Flow) -> torch.device | None:
    tensors = tensors_in([example(node) for node in flow.graph.nodes])
    return next((x.device for x in tensors if x.is_cuda), None)


def call_sites(flow: Flow, spare: fx.Node | None = None) -> dict[str, CallSite]:
    """`spare` is an argument of the graph that its caller no longer needs."""
    return {call.name: _site(flow, call, spare) for call in flow.facts if _is_site(flow, call)}


def _is_site(flow: Flow, node: fx.Node) -> bool:
    if not runner_of(node.target) or flow.is_tracked(node) != hasattr(node.target, "history"):
        return False
    tensors = tensors_in([example(x) for x in node.all_input_nodes])
    lazy = any(x.is_conj() or x.is_neg() for x in tensors)  # the dispatcher resolves these
    return runs_kernels(tensors[0].device) and not lazy


def _site(flow: Flow, call: fx.Node, spare: fx.Node | None) -> CallSite:
    def is_view(node: fx.Node) -> bool:
        facts = flow.facts[node]
        if is_unpacking(node):
            return is_view(node.all_input_nodes[0])
        alias = storages(node) and storages(node) <= facts.reads
        one = sum(bool(tensors_in(example(x))) for x in node.all_input_nodes) == 1
        return bool(facts.trace and facts.pure and alias and one and not facts.mode.autocast)

    def kind(node: fx.Node) -> str:
        if not isinstance(x := example(node), Tensor):
            return "number"
        guarded = node.op == "placeholder" and not free_symbols(*x.shape, *x.stride())
        return repr(concrete((x.shape, x.stride()))) if guarded else "tensor"

    device, args = example(call.all_input_nodes[0]).device, _arguments(call)
    own = [n for n, x in enumerate(args) if len(x.users) == args.count(x) == 1]
    if flow.is_tracked(call):  # autograd needs the views
        donor = next((n for n in own if can_reorder(flow) and _is_product(args[n])), None)
        return CallSite((), {x.name: kind(x) for x in args}, device, donor)
    nodes = sorted(reached([call], lambda node: filter(is_view, node.all_input_nodes)))
    given = {x.name: kind(x) for node in nodes for x in node.all_input_nodes if x not in nodes}
    slots = overwritable_inputs(call.target.runner.plan) if can_reorder(flow) else ()  # type: ignore[union-attr]
    free = (n for n in slots if (args[n] is spare and n in own) or _is_last_use(flow, call, n))
    return CallSite(tuple(node.name for node in nodes[:-1]), given, device, next(free, None))


def _arguments(call: fx.Node) -> list[fx.Node]:
    return [x for x in call.args if isinstance(x, fx.Node)]


def _is_product(node: fx.Node) -> bool:
    """Its result is new memory, which its own autograd node does not save."""
    plain = all(type(example(x)) is FakeTensor for x in node.all_input_nodes)
    return node.target is F.linear and plain


def _is_last_use(flow: Flow, call: fx.Node, slot: int) -> bool:
    """Whether nothing but this argument of `call` can ever show its memory again."""
    arguments = _arguments(call)
    (storage,), returned = (
        storages(source := arguments.pop(slot)),
        flow.facts[flow.graph.output_node()].reads,
    )
    if flow.is_foreign(storage) or storages(call) & returned:
        return False

    def is_known(node: fx.Node) -> bool:
        return bool(flow.facts[node].pure or runner_of(node.target))

    creator, mode = flow.creators[storage], flow.facts[call].mode
    holders = reached([creator], lambda x: (y for y in x.users if storage in storages(y)))
    users = {user for holder in holders for user in holder.users} - {call}
    # Autograd, a collective or an unknown op may have kept it.
    forgotten = all(x < call and is_known(x) and not flow.is_tracked(x) for x in users)
    plain = not flow.is_tracked(creator) and flow.facts[creator].mode.inference == mode.inference
    same_size = isinstance(example(creator), Tensor) and fingerprint(
        example(creator).numel()
    ) == fingerprint(example(source).numel())
    return bool(
        forgotten
        and is_known(creator)
        and plain
        and same_size
        and all(storage not in storages(x) for x in arguments)
    )


def branches(flow: Flow) -> Iterator[tuple[str, ...]]:
    groups: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for node in flow.graph.find_nodes(op="call_function", target=F.linear):
        x, *weights = node.all_input_nodes
        if (
            flow.facts[node].trace
            and not node.kwargs
            and all(w.op == "placeholder" for w in weights)
        ):
            groups[x].append(node)
    for first, *others in groups.values():
        group = [first, *(node for node in others if _can_run_at(flow, node, first))]
        if len(group) > 1:
            yield tuple(node.name for node in group[:MAX_BRANCHES])


def _can_run_at(flow: Flow, node: fx.Node, first: fx.Node) -> bool:
    facts = flow.facts[node]
    if facts.mode != flow.facts[first].mode or facts.mode.autocast:
        return False
    return not any(flow.writes_between(storage, first, node) for storage in facts.reads)


def obstacles(flow: Flow, device: torch.device) -> Iterator[tuple[fx.Node, str]]:
    """The nodes that a replay would not do right, each with the reason."""
    nodes = list(flow.graph.nodes)
    if not can_reorder(flow):
        yield next(n for n in nodes if "stream" in str(n.target).lower()), "it uses streams"
    if flow.facts[nodes[0]].mode != flow.facts[nodes[-1]].mode:
        yield nodes[-2], "it leaves the grad mode or autocast changed"
    for inner in flow.walk():
        if inner.owner and not inner.owner.startswith(RUN_ONCE):
            yield nodes[-2], f"it has a `{inner.owner}`"
        for node in inner.graph.nodes:
            if why := _obstacle(inner, node, device):
                yield next(iter(node.users), node) if node.op == "placeholder" else node, why


def _obstacle(flow: Flow, node: fx.Node, device: torch.device) -> str | None:
    facts, value, name = flow.facts[node], example(node), f"`{target_name(node)}`"
    tensors = tensors_in(value)
    if node.op == "placeholder" and not (isinstance(value, Tensor) or _is_number(value)):
        return f"it takes a {type(value).__name__}"
    if "_enter_autocast" in name and facts.mode.autocast and node.args[3:] == (True,):
        return "it turns on the cache of an outer autocast"
    if is_item(node) and _is_host_scalar(flow, node.all_input_nodes[0]):
        return None
    if is_item(node) or unbacked_symbols(tensors):
        return f"{name} reads a value back from the device"
    if flow.is_tracked(node) and any(x.requires_grad for x in tensors):
        return "gradients are needed"
    tensors = [y for x in tensors for y in (parts(x).values() if is_local_wrapper(x) else [x])]
    if any(type(x) is not FakeTensor or x.layout != torch.strided or x.is_nested for x in tensors):
        return f"{name} is not a plain tensor"
    steps = facts.trace.steps if facts.trace else ()
    made = facts.trace.tensors if facts.trace else tensors
    scalars = [example(x) for x in (node, *node.all_input_nodes) if _is_host_scalar(flow, x)]
    if other := next((x.device for x in made if x.device != device and x.dim()), None):
        return f"{name} works on {other}"
    if any(x.device != device for x in tensors) and not _is_host_scalar(flow, node):
        return f"{name} works on {tensors[0].device}"
    copies = {"lift_fresh", *(("_to_copy", "copy") if scalars else ())}
    if any(op_name(step.op) in copies for step in steps):
        return f"{name} copies from the CPU"
    for op in (step.op for step in steps):
        silent = op.namespace != "aten" and not (op._schema.returns or op._schema.is_mutable)
        if silent or "c10d" in op.namespace or torch.Tag.cudagraph_unsafe in op.tags:
            return f"a replay could not stand for `{op.name()}`"
    if flow.owner and _runs_user_code(flow, node):
        return f"a replay would skip the Python code of {name}"
    if node.op == "output" and any(map(is_wrapper, tensors_of(*node.all_input_nodes))):
        return "it returns a tensor subclass"
    if has_unknown_effect(flow, node) and node.op != "output":
        return f"{name} has an unknown effect"
    return None


def _runs_user_code(flow: Flow, node: fx.Node) -> bool:
    """Whether it calls a custom op, or the handlers of a tensor subclass."""
    if not node.op.startswith("call") or reads_metadata(node) or PART in node.meta:
        return False
    custom = (x.op.namespace not in ("aten", "prims", "fuserope") for x in flow.facts[node].steps)
    return any(custom) or any(map(is_wrapper, tensors_of(node, *node.all_input_nodes)))


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, torch.SymInt, torch.SymFloat))


def _is_host_scalar(flow: Flow, node: fx.Node) -> bool:
    value = example(node)
    if not (node.op == "placeholder" and isinstance(value, Tensor) and value.is_cpu):
        return False
    return not value.dim() and not flow.is_written(node)


def capturing(flow: Flow, device: torch.device) -> CudaGraphSpec:
    places: dict[str, list[int]] = {name: [] for name in ("bound", "copied", "numbers", "on_host")}
    written, inputs = [], flow.graph.find_nodes(op="placeholder")
    inner = [(n, name) for n, x in enumerate(inputs) for name in parts(example(x)) if name]
    windows = any("as_strided" in target_name(node) for node in flow.graph.nodes)
    counters = tuple(_counters(flow, inputs))
    for position, node in enumerate([*inputs, *(inputs[n] for n, _ in inner)]):
        value = example(node)
        if changes := flow.is_written(node):
            written.append(position)
        if is_wrapper(value):
            places["bound"] += [position] if position >= len(inputs) else []
        elif not isinstance(value, Tensor):
            places["numbers"] += [position] * all(position != x[1] for x in counters)
        elif value.is_cpu:
            places["on_host"].append(position)
        else:
            odd = windows or value.is_conj() or value.is_neg() or _may_repeat(value)
            places["bound" if changes or odd or is_static_input(node) else "copied"].append(
                position
            )
    return CudaGraphSpec(
        device,
        **{role: tuple(positions) for role, positions in places.items()},
        written=tuple(written),
        location=location(flow.graph.output_node().prev),
        parts=tuple(inner),
        user_code=tuple(x.name for x in flow.graph.nodes if _runs_user_code(flow, x)),
        counters=counters,
    )


def _counters(flow: Flow, inputs: Sequence[fx.Node]) -> Iterator[tuple[int, int, int]]:
    """The integers that the graph only counts on, as a sliding window does with its length."""
    output = flow.graph.output_node()
    tensors = tensors_in([example(node) for node in flow.graph.nodes])
    sizes = free_symbols(*(n for x in tensors for n in (*x.shape, *x.stride())))

    def counts(node: fx.Node) -> bool:
        adds = node.target in (operator.add, operator.iadd) and type(node.args[1]) is int
        return adds and set(node.users) == {output}

    for position, node in enumerate(inputs):
        number = example(node)
        free = isinstance(number, torch.SymInt) and sizes.isdisjoint(free_symbols(number))
        if free and all(map(counts, node.users)):
            for place, result in enumerate(output.args[0]):  # type: ignore[arg-type]
                if result in node.users:
                    yield place, position, result.args[1]  # type: ignore[union-attr,misc]


def _may_repeat(x: Tensor) -> bool:
    """Whether two of its elements may share an address, so that it cannot be copied into."""
    reach = 1
    for stride, size in sorted(zip(*concrete((x.stride(), x.shape)))):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def input_memories(flow: Flow) -> Iterator[InputMemory]:
    """The memory of each tensor that the graph takes, for the run-time guard."""
    for position, node in enumerate(flow.graph.find_nodes(op="placeholder")):
        given = example(node)
        for part, x in parts(given).items() if isinstance(given, Tensor) else ():
            if has_address(x):
                static = all(type(n) is int for n in (*x.shape, *x.stride()))
                length = byte_length(x) if static else None
                written = bool(flow.writers.get(storage := storage_key(x)))
                yield InputMemory(position, part or None, storage, written, length)
