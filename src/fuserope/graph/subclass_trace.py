"""Traces a call on wrapper subclasses down to the ops on their plain tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from fuserope.compat.dispatch import real_execution
from fuserope.compat.subclasses import as_uncompiled, parts, rebuilt
from fuserope.compat.tracing import enable_python_dispatcher, storage_key, without_guards
from fuserope.graph.examples import call, example
from fuserope.graph.operands import concrete, free_symbols, real_zeros
from fuserope.graph.trace import (
    Mode,
    OpRecorder,
    Slot,
    Trace,
    blank_copy,
    fingerprint,
    slots_in,
    tensor_arguments,
)


def plain_arguments(node: fx.Node) -> list[Tensor]:
    """The fake tensors for the first slots of its trace."""
    return [x for source in tensor_arguments(node) for x in parts(example(source)).values()]


def trace_through(
    node: fx.Node, mode: Mode, real: bool, around: Callable[[Any], Any] = nullcontext
) -> Trace | None:
    """Its trace on fake tensors, or with `real`, on zeros. None if it raises there.

    `around` takes the tensor arguments, and gives a context for the call itself.
    """
    fakes: list[Any] = plain_arguments(node)
    size = concrete if real else lambda x: x
    with ExitStack() as stack:
        stack.enter_context(real_execution() if real else without_guards(fakes[0].fake_mode))
        if not real and free_symbols(*(n for x in fakes for n in x.shape)):
            stack.enter_context(enable_python_dispatcher())
        stack.enter_context(mode.without_autograd())
        stack.enter_context(as_uncompiled())
        make = partial(rebuilt, make=real_zeros if real else blank_copy, size=size)
        given = {source: make(example(source)) for source in tensor_arguments(node)}
        arguments = fx.map_arg(
            (node.args, node.kwargs), lambda x: given[x] if x in given else size(example(x))
        )
        stack.enter_context(torch.inference_mode(mode.inference))  # it keeps composite ops whole
        recorder = OpRecorder([x for tensor in given.values() for x in parts(tensor).values()])
        with around(given.values()):
            results = recorder.run(partial(call, node, *arguments))
    return (results and recorder.trace(x for y in results for x in parts(y).values())) or None


def has_other_tensors(trace: Trace, arguments: int) -> bool:
    """Whether it uses a tensor that is neither among its first slots nor the result of a step."""
    made = {slot.index for step in trace.steps for slot in step.results}
    return not made.issuperset(range(arguments, len(trace.tensors)))


def launches(trace: Trace) -> Hashable:
    """Its work at the traced sizes. Equal for traces that differ only in how they make views."""
    memories: dict[int, int] = {}

    def describe(value: Any) -> Any:
        if not isinstance(value, Slot):
            return concrete(value)
        x = trace.tensors[value.index]
        steps = [step for size, step in zip(*concrete((x.shape, x.stride()))) if size != 1]
        place = memories.setdefault(storage_key(x), len(memories)), concrete(x.storage_offset())
        return *place, list(concrete(x.shape)), steps, x.dtype, x.device

    def memory(slots: Any) -> set[int]:
        return {storage_key(trace.tensors[slot.index]) for slot in slots_in(slots)}

    for tensor in trace.tensors:
        memories.setdefault(storage_key(tensor), len(memories))
    work: Any = [
        (step.op, step.arguments, step.results)
        for step in trace.steps
        if step.op._schema.is_mutable
        or not step.results
        or memory(step.results) - memory(step.arguments)
    ]
    work.append(trace.results)
    return fingerprint(map_aggregate(work, describe))
