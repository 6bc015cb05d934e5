"""Tracing a function to ATen ops, apart from any compile or backward pass that is under way."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fuserope.compat.autograd import without_transforms
from fuserope.compat.dispatch import real_execution
from fuserope.compat.tracing import FakeTensorMode, enable_python_dispatcher
from fuserope.compat.versions import private

LocalSource = private("torch._dynamo.source.LocalSource")
tracing = private("torch._guards.tracing")
_defer_hooks = private("torch._C._autograd._saved_tensors_hooks_set_tracing", bool)


@contextmanager
def isolated() -> Iterator[None]:
    """Hide the block from the modes, transforms and compile that are under way."""
    deferred = _defer_hooks(False)  # Dynamo keeps saved-tensor hooks from running
    try:
        with real_execution(), tracing(None), without_transforms():
            yield
    finally:
        _defer_hooks(deferred)


class Retracer:
    """Traces functions on fake tensors, with a symbol for each of `sizes`."""

    def __init__(self, sizes: Sequence[int] = ()) -> None:
        self.shapes = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self.shapes, allow_non_fake_inputs=True)
        self.sizes = [self._symbol(size, LocalSource(f"t{n}")) for n, size in enumerate(sizes)]

    def _symbol(self, size: int, source: Any) -> Any:
        if size < 2:
            return size
        symbol = self.shapes.create_symbol(size, source, DimDynamic.DYNAMIC)
        return self.shapes.create_symintnode(symbol, hint=size, source=source)

    def trace(
        self, function: Callable[..., Any], args: Sequence[Any], functional: bool = True
    ) -> fx.GraphModule:
        """Trace `function` to a graph of ATen ops. A `functional` one has no in-place op."""
        with self.mode, enable_python_dispatcher() if self.sizes else nullcontext():
            module = make_fx(function)(*args)
            schemas = (getattr(node.target, "_schema", None) for node in module.graph.nodes)
            if functional and any(schema and schema.is_mutable for schema in schemas):
                plain = [x.detach() if isinstance(x, Tensor) else x for x in args]
                module = make_fx(torch.func.functionalize(module))(*plain)
        return module

    def validity(self) -> Callable[[Sequence[int]], bool]:
        """Return a function that tells whether the traces hold for other sizes too."""
        code = self.shapes.produce_guards_expression(self.sizes, ignore_static=False)
        evaluate = self.shapes.evaluate_guards_expression
        return lambda sizes: not code or bool(evaluate(code, sizes))
