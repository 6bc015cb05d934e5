"""Improves Dynamo's guesses at what varies between calls, since each wrong one costs a compile.

A tensor that a function reads for the first time, such as a cache after the prompt, is dynamic
where it has a size that has varied. Under `dynamic=True`, sizes that are equal by chance get
symbols of their own, and a float of a module is a constant until it changes. A size that
does vary is read without Dynamo's wrapper.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from fuserope.compat.dtensor import is_dtensor
from fuserope.compat.hooks import variables
from fuserope.compat.recompiles import GraphRecord, Input, compiling
from fuserope.compat.symbols import expression
from fuserope.compat.versions import private

auto_dynamic = private("torch._dynamo.pgo.auto_dynamic")
_symbol_config = private("torch.fx.experimental._config")
_sources = private("torch._dynamo.source")
NEEDED = "torch._dynamo.pgo:auto_dynamic", "torch.fx.experimental._config:use_duck_shape"


def without_duck_sizing() -> Any:
    """Or a kernel that fixes a head size of 128 would also fix a length that began at 128.

    A frame gets it back when it meets a DTensor.
    """
    return _symbol_config.patch(use_duck_shape=False)


def varied_symbols(graph: fx.Graph) -> set[sympy.Symbol]:
    """The sizes of its inputs that had another value in an earlier compile of the function."""
    record, found = compiling.get(), set[sympy.Symbol]()
    for node in graph.find_nodes(op="placeholder"):
        source = getattr(node.meta.get("grapharg"), "source", None)
        if record and source and (known := record.inputs.get(source.name)):
            for axis, size in enumerate(node.meta["example_value"].shape):
                if known.history.is_size_dynamic(axis):
                    found |= expression(size).free_symbols
    return found


def _record_sizes(original: Any, _: Any, tx: Any, name: str, tensor: Tensor) -> Any:
    history, record = original(tx, name, tensor), compiling.get()
    if is_dtensor(tensor):  # nothing else ties its shard's sizes to its own
        shapes = tx.output.shape_env
        shapes.settings = dataclasses.replace(shapes.settings, duck_shape=True)
    automatic = torch._dynamo.config.automatic_dynamic_shapes and not tensor.is_nested
    if not (record and automatic and isinstance(history.size, tuple)):
        return history
    if record.earlier and not any(name in graph.inputs for graph in record.earlier):
        varied = _varied_sizes(record)
        history.size = tuple(auto_dynamic if n in varied else n for n in history.size)
    static = [i for i, n in enumerate(history.size) if isinstance(n, int) and n > 1]
    guessed = torch._dynamo.config.assume_static_by_default
    record.inputs[name] = Input(tuple(tensor.shape), history, static if guessed else [])
    return history


def _varied_sizes(record: GraphRecord) -> set[int]:
    inputs = (x for graph in (record, *record.earlier) for x in graph.inputs.values())
    sizes = {n for x in inputs for i, n in enumerate(x.shape) if x.history.is_size_dynamic(i)}
    return sizes - {0, 1}


def _wrap_float(original: Any, _: Any, self: Any, value: float) -> Any:
    """As an input, each epsilon and scale would cost a new tensor in every call."""
    record, config = compiling.get(), torch._dynamo.config
    of_module = self.source.guard_source.is_unspecialized_nn_module()
    # Dynamo's guard on a constant would take -0.0 for 0.0.
    if config.assume_static_by_default or not (record and of_module and value):
        return original(self, value)
    with config.patch(assume_static_by_default=True):
        result = original(self, value)
    if isinstance(result, variables.ConstantVariable):
        record.conditions.add(f"repr({self.source.name}) == '{value!r}'")
    return result


def _load_size(original: Any, _: Any, self: Any, codegen: Any) -> None:
    """Dynamo's wrapper hides the call from `__torch_function__`, which costs host time."""
    output = codegen.tx.output
    plain = type(output.input_source_to_var.get(self.base)) is variables.TensorVariable
    if not plain or self.idx is None or output.torch_function_mode_stack:
        return original(self, codegen)  # type: ignore[no-any-return]
    method = _sources.AttrSource(self.base, self.prop.method_name())
    codegen.add_push_null(lambda: method.reconstruct(codegen))
    codegen.append_output(codegen.create_load_const(self.idx))
    codegen.call_function(1, False)


HOOKS = {
    "torch._dynamo.source:TensorPropertySource.reconstruct(self, codegen)": _load_size,
    "torch._dynamo.variables:builder.record_automatic_dynamic(tx, name, e)": _record_sizes,
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat(self, value)": _wrap_float,
}
