"""Learns what a node means, as ATen ops, by running it on fake tensors.

Dynamo's nodes are Python-level calls, with many spellings of each op and with autocast's casts
hidden. A trace shows the ops that eager would dispatch, so rules are needed once per ATen op.
"""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from fuserope.compat.dtensor import distribution, is_conversion, is_dtensor, shard, with_shard
from fuserope.compat.subclasses import is_wrapper, shows_integer_products
from fuserope.compat.symbols import SYMBOLIC, hint
from fuserope.compat.tracing import (
    FakeTensor,
    HigherOrderOperator,
    OpOverload,
    TorchDispatchMode,
    enable_python_dispatcher,
    pytree,
    storage_key,
    without_guards,
)
from fuserope.graph.examples import example, tensors_in, tensors_of
from fuserope.graph.stand_ins import as_traced

log = logging.getLogger("fuserope.trace")


@dataclass(frozen=True)
class Mode:
    """The thread state that a node runs under."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The device types with autocast on, each with its dtype."""
    tangents: bool = False
    """Whether the graph has turned forward-mode AD on."""

    @classmethod
    def current(cls) -> Mode:
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        autocast = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return cls(grad, inference, autocast)

    @contextmanager
    def without_autograd(self) -> Iterator[None]:
        """Apply this mode's autocast, with composite ops decomposed and no graph recorded."""
        with torch.inference_mode(False), torch.no_grad(), self.autocasting():
            yield

    @contextmanager
    def autocasting(self) -> Iterator[None]:
        """Apply this mode's autocast alone."""
        with ExitStack() as stack:
            wanted = dict(self.autocast)
            for device in ("cpu", "cuda"):
                stack.callback(
                    torch.set_autocast_enabled, device, torch.is_autocast_enabled(device)
                )
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_enabled(device, device in wanted)
                if device in wanted:
                    torch.set_autocast_dtype(device, wanted[device])
            yield


@dataclass(frozen=True)
class Slot:
    """Stands for `Trace.tensors[index]` in the arguments and results of a step."""

    index: int


@dataclass(frozen=True)
class Step:
    op: OpOverload
    arguments: dict[str, Any]
    """By the names in the op's schema, with defaults filled in."""
    results: tuple[Slot, ...]


@dataclass(frozen=True)
class Trace:
    """The ATen ops of one node. The first slots are the node's `tensor_arguments`."""

    tensors: tuple[Tensor, ...]
    """A fake tensor for each slot; a real one for a literal such as a list of indices."""
    steps: tuple[Step, ...]
    results: tuple[Slot, ...]
    """The tensors that the node returns, flattened."""
    writes: frozenset[int]
    """The positions of the tensor arguments whose memory is written."""
    random: bool

    def is_deterministic(self, *namespaces: str) -> bool:
        """Whether it draws no random numbers, asserts nothing, and has only ops of `namespaces`.

        Collectives and other libraries' ops may do more than their schema says.
        """
        ops = (step.op for step in self.steps)
        known = all(op.namespace in namespaces and "assert" not in op.name() for op in ops)
        return known and not self.random


_PLAIN = frozenset([int, str, type(None), Slot, torch.dtype])


def tensor_arguments(node: fx.Node) -> list[fx.Node]:
    """The distinct nodes that give `node` a tensor, in order of appearance."""
    return [source for source in node.all_input_nodes if isinstance(example(source), Tensor)]


def slots_in(arguments: Any) -> list[Slot]:
    return [leaf for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, Slot)]


def is_unpacking(node: fx.Node) -> bool:
    """Whether `node` picks an item from another node's tuple, such as a result of `chunk`."""
    return (
        node.target is operator.getitem
        and isinstance(source := node.args[0], fx.Node)
        and not isinstance(example(source), Tensor)
    )


def fingerprint(value: Any) -> Hashable:
    """A key under which equal arguments meet. It tells 1 from 1.0 and 0.0 from -0.0."""
    if type(value) in _PLAIN:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor):
        layout = fingerprint(value.shape), fingerprint(value.stride())
        return *layout, value.dtype, value.device, value.is_conj(), distribution(value)
    if isinstance(value, SYMBOLIC):
        return value.node.expr
    if isinstance(value, (tuple, list)):
        plain = _PLAIN.issuperset(map(type, value))
        return isinstance(value, list), *(value if plain else map(fingerprint, value))
    if isinstance(value, dict):
        return tuple((name, fingerprint(item)) for name, item in value.items())
    if isinstance(value, slice):
        return slice, fingerprint((value.start, value.stop, value.step))
    return (
        (type(value).__name__, repr(value)) if isinstance(value, (bool, float, complex)) else value
    )


def outline(nodes: Sequence[fx.Node], given: Sequence[fx.Node]) -> Hashable:
    """A key that is equal where `nodes` make the same calls on `given`, whatever their names."""
    places = {node: Slot(place) for place, node in enumerate((*given, *nodes))}

    def argument(node: fx.Node) -> Any:
        value = example(node)
        if node in places or isinstance(value, Tensor):  # then at most its type matters
            return places.get(node) or value.dtype
        numbers = value if isinstance(value, (tuple, list)) else [value]
        return [x.node.hint if isinstance(x, SYMBOLIC) else x for x in numbers]

    calls = ((node.target, fx.map_arg((node.args, node.kwargs), argument)) for node in nodes)
    return fingerprint(tuple(calls))


@shows_integer_products
class OpRecorder(TorchDispatchMode):
    """Collects the steps of a trace, whose first slots are the `inputs`."""

    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.tensors = list(inputs)
        self.slots = {id(tensor): Slot(index) for index, tensor in enumerate(inputs)}
        self.owners = {storage_key(tensor): index for index, tensor in enumerate(inputs)}
        self.steps: list[Step] = []
        self.writes: set[int] = set()
        self.random = False
        self.bug: Exception | None = None
        """An exception of the recorder's own. Raised at once, it would pass for the op's."""

    def run(self, function: Callable[[], Any]) -> list[Tensor] | None:
        """The tensors that `function` returns. None if it raises."""
        with self:
            try:
                return tensors_in(function())
            except Exception:
                log.debug("cannot trace %s", function, exc_info=True)
                return None
            finally:
                if self.bug:
                    raise self.bug

    def trace(self, results: Iterable[Tensor]) -> Trace:
        slots, writes = tuple(map(self.slot, results)), frozenset(self.writes)
        return Trace(tuple(self.tensors), tuple(self.steps), slots, writes, self.random)

    def slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self.slots:
            self.slots[id(tensor)] = Slot(len(self.tensors))
            self.tensors.append(tensor)
        return self.slots[id(tensor)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, tensors_in([*args, *(kwargs or {}).values()]))):
            return NotImplemented  # it goes first, and its ops on plain tensors come back here
        result = op(*args, **(kwargs or {}))
        try:
            self._note(op, args, kwargs or {}, result)
        except Exception as error:
            self.bug = self.bug or error
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        parameters = op._schema.arguments
        named = {p.name: p.default_value for p in parameters}
        named |= {p.name: value for p, value in zip(parameters, args)} | kwargs
        if op is torch.ops.aten._fused_rms_norm.default:  # C++ passes a symbol's address as a size
            named["normalized_shape"] = list(args[0].shape[-len(args[1]) :])
        # In training, batch norm updates its running statistics without declaring it.
        trains = named.get("training", "no_training" not in op.name())
        written = [
            tensor
            for p in parameters
            if (p.alias_info and p.alias_info.is_write)
            or (trains and p.name.startswith("running_"))
            for tensor in tensors_in(named[p.name])
        ]
        self.writes |= {self.owners[key] for key in map(storage_key, written) if key in self.owners}
        seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.random |= seeded and named.get("dropout_p") != 0
        if op.namespace != "prim" and op._schema.name != "aten::size":
            arguments = pytree.tree_map_only(Tensor, self.slot, named)
            self.steps.append(Step(op, arguments, tuple(map(self.slot, tensors_in(result)))))


class Tracer:
    """Traces nodes, each distinct call once: 64 equal layers cost as much as one."""

    def __init__(self) -> None:
        self._traces: dict[Hashable, Trace | None] = {}

    def trace(
        self, node: fx.Node, mode: Mode, *, shards: bool = False, instead: Any = None
    ) -> Trace | None:
        """The node's trace. None if it cannot run on plain fake tensors, or has other effects.

        With `shards`, DTensors are taken too, and the slots stand for their local tensors.
        The function `instead` gets the node's arguments in the place of its target.
        """
        sources = tensor_arguments(node)
        inputs = [example(source) for source in sources]
        fakes = inputs + tensors_of(node)
        fakes = list(map(shard, fakes)) if shards else fakes
        if not is_tensor_call(node) or not fakes or not all(map(_is_plain, fakes)):
            return None
        slots: dict[fx.Node, Any] = {source: Slot(index) for index, source in enumerate(sources)}
        if any(n not in slots and not is_plain_data(example(n)) for n in node.all_input_nodes):
            return None
        given: Any = node.args, node.kwargs
        arguments = fx.map_arg(given, lambda n: slots.get(n) or example(n))
        key = (
            instead or node.target,
            fingerprint(arguments),
            fingerprint([inputs, fakes]),
            mode.autocast,
        )
        try:
            known = key in self._traces
        except TypeError:  # an argument that cannot be hashed
            return None
        if not known:
            self._traces[key] = _record(node, instead, arguments, inputs, fakes[0], mode)
        return self._traces[key]


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def is_plain_data(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(is_plain_data, value))
    return isinstance(value, (*SYMBOLIC, int, float, torch.dtype, torch.device))


def is_tensor_call(node: fx.Node) -> bool:
    """Whether the only effects of this call are the ops that it dispatches."""
    if is_conversion(node):
        return False
    if node.op == "call_method":
        return not str(node.target).startswith(("item", "register_", "backward", "record_stream"))
    if node.op != "call_function" or isinstance(node.target, HigherOrderOperator):
        return False
    module = getattr(node.target, "__module__", None) or ""
    if module.startswith(("torch._dynamo", "torch._functorch", "torch._C._functorch")):
        return False
    return module.split(".")[0] in ("torch", "_operator", "builtins", "einops")


def _record(
    node: fx.Node, instead: Any, arguments: Any, inputs: list[Tensor], fake: Any, mode: Mode
) -> Any:
    # Eager's C++ composites are the truth, but several take only static sizes.
    sizes = [n for x in inputs for n in (*x.shape, *x.stride())] + pytree.tree_leaves(arguments)
    symbolic = any(isinstance(n, SYMBOLIC) for n in sizes)
    dispatcher = enable_python_dispatcher if symbolic else nullcontext
    with without_guards(fake.fake_mode), mode.without_autograd(), dispatcher():
        copies = [with_shard(tensor, blank_copy(shard(tensor))) for tensor in inputs]
        args, kwargs = map_aggregate(
            arguments, lambda x: copies[x.index] if isinstance(x, Slot) else x
        )
        run = partial(instead, *args, **kwargs) if instead else as_traced(node, args, kwargs)
        recorder = OpRecorder(list(map(shard, copies)))
        if (results := recorder.run(run)) is None:
            return None
    expected, slots = tensors_of(node), tuple(recorder.slot(shard(x)) for x in results)
    if expected and list(map(_kind, results)) != list(map(_kind, expected)):
        # Guards that came later can make `x[:n]` all of `x`. Dynamo's spelling of the size holds.
        sliced = recorder.steps and recorder.steps[-1].op is torch.ops.aten.slice.Tensor
        if not sliced or list(map(hint, results[0].shape)) != list(map(hint, expected[0].shape)):
            return None
        recorder.tensors[slots[0].index] = expected[0]
    return replace(recorder.trace(()), results=slots)


def blank_copy(tensor: Tensor) -> Tensor:
    """A new fake tensor like `tensor`. A traced node may reshape its argument in place."""
    copy = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return copy.conj() if tensor.is_conj() else copy


def _kind(tensor: Tensor) -> Hashable:
    return fingerprint(tensor.shape), tensor.dtype, is_dtensor(tensor)
