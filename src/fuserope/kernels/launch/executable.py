"""Runs a plan through its kernels, on inputs of any strides, alignment and dynamic sizes.

A call looks up what it needs under a key of its strides and sizes, allocates, and launches.
It never checks a result and never waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.cpp import build
from fuserope.compat.wrapper import Replay
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints, symbol
from fuserope.kernels.cache import LruCache
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch.binaries import Kernel, Launch, function_from_source
from fuserope.kernels.launch.calls import Call, Calls, as_real, key_function
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import TYPE_NAMES, Target

Lower = Callable[[Plan, Sequence[int], Target, frozenset[int]], Lowered]
"""Lowers a plan for the given sizes. The last argument holds the misaligned inputs."""

MAX_CALL_SHAPES = 256
MAX_VARIANTS = 16


class Executable:
    """`regime` tells apart sizes that need different kernels for reasons other than indexing."""

    def __init__(
        self, plan: Plan, lower: Lower, regime: Callable[[Hints], Any], *, contract: bool = False
    ) -> None:
        self.plan, self.lower, self.regime, self.contract = plan, lower, regime, contract
        self._key = key_function(plan)
        self._recent: Call = lambda args, offered: None
        self._calls: LruCache[Call] = LruCache(MAX_CALL_SHAPES)
        self._variants: LruCache[list[Calls]] = LruCache(MAX_VARIANTS)

    def run(self, args: Sequence[Any], offered: Sequence[Tensor] = ()) -> list[Tensor]:
        """The results may be stored in `offered`, which has their layouts."""
        results = self._recent(args, offered)
        if results is None:
            key = self._key(*args)
            self._recent = call = self._calls.get_or_make(key, lambda: self._bind(key, args))
            results = call(args, offered)
            assert results is not None
        return results

    def replayer(self, args: Sequence[Any], offsets: Sequence[int]) -> Replay | None:
        call = self._calls.get(self._key(*args))
        bind = getattr(call, "replayer", None)
        return bind(*offsets, *args[len(offsets) :]) if bind else None

    def _bind(self, key: tuple[Any, ...], args: Sequence[Any]) -> Call:
        tensors, device = args[: len(self.plan.inputs)], args[0].device
        sizes = list(args[len(tensors) + self.plan.numbers :])
        _check_arguments(self.plan, tensors, Hints(sizes))
        inputs = tuple(_actual(layout, x, sizes) for layout, x in zip(self.plan.inputs, tensors))
        misaligned = frozenset(slot for slot, x in enumerate(tensors) if x.data_ptr() % 16)
        hints = Hints(sizes)
        variants = self._variants.get_or_make(
            (inputs, misaligned, device, self.regime(hints)), list
        )
        valid = (v for v in variants if all(hints.of(a) > 0 for a in v.lowered.assumptions))
        if (variant := next(valid, None)) is None:
            plan = replace(self.plan, inputs=inputs)
            lowered = self.lower(plan, sizes, Target.of(device), misaligned)
            launches = [_load(p, device, misaligned, self.contract) for p in lowered.programs]
            variant = Calls.of(self.plan, inputs, lowered, launches, device)
            variants[:] = [variant, *variants[: MAX_VARIANTS - 1]]
        return variant.at(key, hints)


def signature_of(
    program: Program, misaligned: frozenset[int] = frozenset()
) -> tuple[dict[str, str], frozenset[str]]:
    """The types of its arguments, and those that are aligned."""
    signature = {f"buffer{slot}": f"*{TYPE_NAMES[dtype]}" for slot, dtype in program.buffers}
    aligned = frozenset(f"buffer{slot}" for slot, _ in program.buffers if slot not in misaligned)
    signature |= {f"number{slot}": "fp64" for slot in program.numbers}
    signature |= {f"size{i}": "i64" if program.wide else "i32" for i in range(len(program.sizes))}
    return signature, aligned


def kernel_of(
    program: Program, misaligned: frozenset[int] = frozenset(), contract: bool = False
) -> Kernel:
    function = function_from_source(program.source, program.name)
    return Kernel(function, *signature_of(program, misaligned), program.warps, contract=contract)


def _load(
    program: Program, device: torch.device, misaligned: frozenset[int], contract: bool
) -> Launch:
    if Target.of(device).backend != "cpp":
        return kernel_of(program, misaligned, contract).load(device)
    pointers, numbers, sizes = map(len, (program.buffers, program.numbers, program.sizes))
    function = build(program.source, program.name, pointers=pointers, numbers=numbers, sizes=sizes)
    return lambda _, *args: function(torch.get_num_threads(), *args)


def _check_arguments(plan: Plan, tensors: Sequence[Tensor], sizes: Hints) -> None:
    """A stored plan has no guards before it."""
    for slot, (layout, x) in enumerate(zip(plan.inputs, tensors)):
        shape, _, dtype = layout.resolved(sizes)
        if (x.shape, x.dtype) != (shape, dtype):
            found = f"{x.dtype}{list(x.shape)}"
            raise ValueError(f"argument {slot} must be {dtype}{list(shape)}, and is {found}")


def _actual(planned: Layout, tensor: Tensor, sizes: list[int]) -> Layout:
    """The layout of `tensor`. A stride that was not planned for becomes a new symbol in `sizes`."""
    hints, strides = Hints(sizes), []
    for size, expected, actual in zip(planned.shape, planned.strides, as_real(tensor).stride()):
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
