"""Runs a plan through its kernels, on inputs of any strides, alignment and dynamic sizes.

A call looks up what it needs under a key of its strides and sizes, allocates, and launches.
It never checks a result and never waits for the device.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import allocator, current_index
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints, host_function, span, symbol
from fuserope.kernels import reference
from fuserope.kernels.cache import LruCache
from fuserope.kernels.launch import MAX_PROGRAMS, Launch, Target, interpreting
from fuserope.kernels.lower import Lowered

Lower = Callable[[Plan, Sequence[int], Target, bool], Lowered]
"""Lowers a plan for the given sizes. The last argument says whether all inputs are aligned."""
Call = Callable[[Sequence[Any], list[int]], list[Tensor]]

MAX_CALL_SHAPES = 256
MAX_VARIANTS = 16


@dataclass(frozen=True)
class _Variant:
    lowered: Lowered
    launches: tuple[Launch, ...]
    arguments: Callable[[Sequence[int]], list[tuple[int, ...]]]
    """For each launch, the number of programs and then its sizes."""


class Executable:
    """`regime` tells apart sizes that need different kernels for reasons other than indexing."""

    def __init__(
        self, plan: Plan, lower: Lower, regime: Callable[[Hints], Any], *, contract: bool = False
    ) -> None:
        self.plan, self.lower, self.regime, self.contract = plan, lower, regime, contract
        self.broken = False
        self._tensors = len(plan.inputs)
        self._first_size = len(plan.inputs) + plan.numbers
        self._calls: LruCache[Call] = LruCache(MAX_CALL_SHAPES)
        self._variants: LruCache[list[_Variant]] = LruCache(MAX_VARIANTS)

    def run_or_fall_back(self, args: Sequence[Any]) -> list[Tensor]:
        if not self.broken:
            try:
                return self.run(args)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                results = reference.run(self.plan, args)  # raises if the input is at fault
                self.broken = True
                message = f"fuserope: a kernel failed, so PyTorch ops replace it: {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                return results
        return reference.run(self.plan, args)

    def run(self, args: Sequence[Any]) -> list[Tensor]:
        tensors = args[: self._tensors]
        pointers = [tensor.data_ptr() for tensor in tensors]
        key = (
            tensors[0].get_device(),
            *[tensor.stride() for tensor in tensors],
            *[pointer & 15 for pointer in pointers],
            *args[self._first_size :],
        )
        call = self._calls.get(key) or self._calls.get_or_make(key, lambda: self._bind(args))
        return call(args, pointers)

    def _bind(self, args: Sequence[Any]) -> Call:
        tensors, device = args[: self._tensors], args[0].device
        sizes = list(args[self._first_size :])
        inputs = tuple(_actual(layout, x, sizes) for layout, x in zip(self.plan.inputs, tensors))
        misaligned = frozenset(slot for slot, x in enumerate(tensors) if x.data_ptr() % 16)
        hints = Hints(sizes)
        key = inputs, misaligned, device, self.regime(hints)
        variants = self._variants.get_or_make(key, list)
        valid = (v for v in variants if all(hints.of(a) > 0 for a in v.lowered.assumptions))
        if (variant := next(valid, None)) is None:
            variant = self._build(replace(self.plan, inputs=inputs), sizes, misaligned, device)
            variants[:] = [variant, *variants[: MAX_VARIANTS - 1]]
        call = self._call(variant, hints, device)
        return self._guarded(call, inputs, hints) if self.plan.writes else call

    def _build(
        self, plan: Plan, sizes: list[int], misaligned: frozenset[int], device: torch.device
    ) -> _Variant:
        lowered = self.lower(plan, sizes, Target.of(device), not misaligned)
        launches = tuple(p.load(device, misaligned, self.contract) for p in lowered.programs)
        rows = [f"({', '.join((p.programs, *p.sizes))},)" for p in lowered.programs]
        arguments = host_function(f"[{', '.join(rows)}]")
        return _Variant(lowered, launches, arguments)

    def _call(self, variant: _Variant, hints: Hints, device: torch.device) -> Call:
        lowered, returned, first_number = variant.lowered, len(self.plan.outputs), self._tensors
        allocate, by_aten, interpreted = allocator(device), lowered.by_aten, interpreting()
        layouts = [reference.as_returned(layout, hints) for layout in lowered.allocations]
        launches = []
        for program, launch, (programs, *sizes) in zip(
            lowered.programs, variant.launches, variant.arguments(hints.values)
        ):
            if programs > MAX_PROGRAMS:
                raise ValueError(f"{programs} programs do not fit into one grid")
            slots = [slot for slot, _ in program.buffers]
            numbers = [first_number + slot for slot in program.numbers]
            launches.append((launch, programs, slots, numbers, sizes))
        current_device = current_index(device)

        def call(args: Sequence[Any], pointers: list[Any]) -> list[Tensor]:
            if current_device() != device.index:
                with torch.cuda.device(device):
                    return call(args, pointers)
            made = [allocate(*layout) for layout in layouts]
            buffers = reference.run(by_aten, args) + made if by_aten else made
            if interpreted:
                pointers = [_real(x) for x in (*args[:first_number], *buffers)]
            else:
                pointers += [buffer.data_ptr() for buffer in buffers]
            for launch, programs, slots, numbers, sizes in launches:
                floats = [float(args[slot]) for slot in numbers] if numbers else ()
                launch(programs, *[pointers[slot] for slot in slots], *floats, *sizes)
            return made[:returned]

        return call

    def _guarded(self, call: Call, inputs: Sequence[Layout], hints: Hints) -> Call:
        """Kernels assume that no other input overlaps one that they write. No guard ensures it."""
        lengths = [hints.of(span(x.shape, x.strides)) * x.dtype.itemsize for x in inputs]
        written = {write.slot for write in self.plan.writes}
        pairs = [(a, b) for a in written for b in range(len(inputs)) if a != b]

        def guarded(args: Sequence[Any], pointers: list[int]) -> list[Tensor]:
            if any(-lengths[a] < pointers[a] - pointers[b] < lengths[b] for a, b in pairs):
                return reference.run(self.plan, args)
            torch.autograd.graph.increment_version([args[slot] for slot in written])
            return call(args, pointers)

        return guarded


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _actual(planned: Layout, tensor: Tensor, sizes: list[int]) -> Layout:
    """The layout of `tensor`. A stride that was not planned for becomes a new symbol in `sizes`."""
    hints, strides = Hints(sizes), []
    for size, expected, actual in zip(planned.shape, planned.strides, _real(tensor).stride()):
        opaque = not isinstance(expected, int) and expected.is_Symbol and actual % 8 == 0
        if size == 1 or (hints.of(expected) == actual and not opaque):
            strides.append(expected)
        elif actual in (0, 1) or not hints.values:
            strides.append(actual)
        else:
            factor = math.gcd(actual, 8)  # tells the compiler how wide a load may be
            strides.append(factor * symbol(len(sizes)))
            sizes.append(actual // factor)
    return replace(planned, strides=tuple(strides))
