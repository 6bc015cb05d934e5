"""The fake value of each node, in Dynamo's graphs and in ATen-level ones.

Dynamo keeps it in `meta["example_value"]`. `make_fx`, export and AOTAutograd use `meta["val"]`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from fuserope.compat.symbols import expression, unbacked_symbols
from fuserope.compat.tracing import (
    FakeTensor,
    FakeTensorMode,
    HigherOrderOperator,
    enable_python_dispatcher,
    graph_modules,
    pytree,
    storage_key,
    without_guards,
)
from fuserope.ir.remarks import Reason

aten = torch.ops.aten

_KEYS = "example_value", "val"
_DROPOUTS = torch.nn.functional.dropout, torch.dropout, aten.dropout, aten.dropout.default
_QUERIES = (
    *("size", "stride", "numel", "dim"),
    *(aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default),
    aten._assert_tensor_metadata.default,
)


@dataclass
class Untraceable(Exception):
    """From `node` on, no fake value tells what eager does. The graph must stay as it is."""

    node: fx.Node
    reason: Reason
    why: str
    advice: str


def example(node: fx.Node) -> Any:
    meta = node.meta
    return meta["example_value"] if "example_value" in meta else meta.get("val")


def set_example(node: fx.Node, value: Any) -> fx.Node:
    node.meta[_key(node.graph)] = value
    return node


def _key(graph: fx.Graph) -> str:
    return next((key for node in graph.nodes for key in _KEYS if key in node.meta), _KEYS[0])


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def tensors_of(*nodes: fx.Node) -> list[Tensor]:
    """The fake tensors that `nodes` return."""
    return tensors_in(list(map(example, nodes)))


def is_fractional(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    """Run a `call_function` or `call_method` node on the given values."""
    if _is_idle_dropout(node):
        return args[0] if args else kwargs["input"]
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _is_idle_dropout(node: fx.Node) -> bool:
    """Whether it is a dropout that is off. Eager returns its argument, and fake tensors a copy."""
    if node.op != "call_function" or not any(node.target is x for x in _DROPOUTS):
        return False
    given: dict[str, object] = {**dict(zip(("input", "p", "train"), node.args)), **node.kwargs}
    return given.get("train", given.get("training")) is False or given.get("p") == 0


def reads_metadata(node: fx.Node) -> bool:
    """Whether `node` only asks a tensor for its sizes or its type."""
    if node.target is getattr:
        return bool(node.args[1] == "shape")
    return node.op.startswith("call") and node.target in _QUERIES


def is_item(node: fx.Node) -> bool:
    spellings = "item", aten.item.default, aten._local_scalar_dense.default
    return node.op.startswith("call") and node.target in spellings


def refresh_examples(root: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Run an ATen-level graph on fake tensors, to make its values tell as much as Dynamo's.

    Its own are snapshots: they need no gradient, and need not share memory where the nodes do.
    """
    arguments = root.graph.find_nodes(op="placeholder")
    if not any("val" in node.meta for node in arguments):
        for graph in (module.graph for module in graph_modules(root)):
            _undo_false_copies(graph)
        return
    modes = {x.fake_mode for x in tensors_in(list(map(example, arguments)))}  # type: ignore[attr-defined]
    mode = modes.pop() if len(modes) == 1 else FakeTensorMode(allow_non_fake_inputs=True)
    given = dict(zip(arguments, inputs))
    learns = torch.is_grad_enabled() and any(
        x.requires_grad for x in tensors_in([*inputs, *root.parameters()])
    )

    def adopted(node: fx.Node, x: Any) -> Tensor:
        real = (
            operator.attrgetter(str(node.target))(node.graph.owning_module)
            if node.op == "get_attr"
            else given.get(node)
        )
        tracked = (
            real.requires_grad if isinstance(real, Tensor) else learns and x.is_floating_point()
        )
        if getattr(x, "fake_mode", None) is not mode:
            x = mode.from_tensor(real if isinstance(real, Tensor) else x, static_shapes=True)
        with without_guards(mode):
            return x.detach().requires_grad_(tracked)

    for module in graph_modules(root):
        for node in module.graph.nodes:
            node.meta.pop("example_value", None)
            old = example(node)
            runs = node.op == "call_function" and not isinstance(node.target, HigherOrderOperator)
            if runs and tensors_in(old) and not unbacked_symbols(old):
                with without_guards(mode), enable_python_dispatcher():
                    new = call(node, *fx.map_arg((node.args, node.kwargs), example))
                if _types(new) == _types(old):  # not so under an autocast that only the graph has
                    node.meta["val"] = new
                    continue
            if tensors_in(old):
                node.meta["val"] = pytree.tree_map_only(Tensor, partial(adopted, node), old)


def _undo_false_copies(graph: fx.Graph) -> None:
    """Gives an idle dropout, and the views of it, the memory that they have in eager."""
    copies: dict[int, Tensor] = {}  # held, so that no other storage gets the key
    for node in (n for n in graph.nodes if n.op in ("call_function", "call_method")):
        old = tensors_of(node)
        if old and _is_idle_dropout(node):
            fake = example(node.all_input_nodes[0])
            if not isinstance(fake, FakeTensor) or storage_key(fake) == storage_key(old[0]):
                continue
            if old[0].requires_grad and not fake.requires_grad:
                why = "a write through this dropout adds a gradient"
                advice = "Write into the dropout's argument instead."
                raise Untraceable(node, Reason.GRADIENT_DIFFERS, why, advice)
            copies[storage_key(old[0])] = old[0]
        elif not copies or not any(
            isinstance(x, FakeTensor) and storage_key(x) in copies for x in old
        ):
            continue
        tracked = any(x.requires_grad for x in old)
        mode = old[0].fake_mode  # type: ignore[attr-defined]
        with without_guards(mode), torch.set_grad_enabled(tracked), enable_python_dispatcher():
            set_example(node, call(node, *fx.map_arg((node.args, node.kwargs), example)))


def _types(value: Any) -> list[Any]:
    return [(x.dtype, *map(expression, x.shape)) for x in tensors_in(value)]


def substitute(user: fx.Node, old: fx.Node, new: Any) -> None:
    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
