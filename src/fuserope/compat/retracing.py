"""Tracing a function to ATen ops, apart from any compile or backward pass that is under way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fuserope.compat.dispatch import real_execution
from fuserope.compat.tracing import FakeTensorMode, enable_python_dispatcher
from fuserope.compat.versions import private

LocalSource = private("torch._dynamo.source.LocalSource")
tracing = private("torch._guards.tracing")


@contextmanager
def own_autograd() -> Iterator[None]:
    """For a backward pass inside another, or inside a compile."""
    with ExitStack() as stack:
        stack.enter_context(real_execution())
        stack.enter_context(tracing(None))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        yield


class Retracer:
    """`sizes` become symbols."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.sizes = [self._symbol(size, LocalSource(f"t{n}")) for n, size in enumerate(sizes)]

    def _symbol(self, size: int, source: Any) -> Any:
        if size < 2:
            return size
        symbol = self.shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self.shapes.create_symintnode(symbol, hint=size, source=source)

    def trace(self, function: Callable[..., Any], args: Sequence[Any]) -> fx.GraphModule:
        """The graph writes to no tensor."""
        with self.mode, enable_python_dispatcher() if self.sizes else nullcontext():
            module = make_fx(function)(*args)
            schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
            if any(schema and schema.is_mutable for schema in schemas):
                plain = [x.detach() if isinstance(x, Tensor) else x for x in args]
                module = make_fx(torch.func.functionalize(module))(*plain)
        return module

    def validity(self) -> Callable[[Sequence[int]], bool]:
        """Tells whether all that has been traced holds for other sizes too."""
        code = self.shapes.produce_guards_expression(self.sizes, ignore_static=False)
        evaluate = self.shapes.evaluate_guards_expression
        return lambda sizes: not code or bool(evaluate(code, sizes))


def edges_into(outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[tuple[Any, int, int]]:
    """Each autograd node that gives a leaf a gradient, the place of that, and the leaf's.

    They are in the order in which autograd adds them up.
    """
    nodes: list[Any] = list(dict.fromkeys(output.grad_fn for output in outputs))
    edges, places = [], {id(leaf): place for place, leaf in enumerate(leaves)}
    for node in nodes:
        for position, (following, _) in enumerate(node.next_functions if node else ()):
            if (place := places.get(id(getattr(following, "variable", None)))) is not None:
                edges.append((node, position, place))
            elif following and following not in nodes:
                nodes.append(following)
    return sorted(edges, key=lambda edge: (-edge[0]._sequence_nr(), edge[1]))
