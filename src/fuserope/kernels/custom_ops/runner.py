"""Runs a plan on inputs of any strides, alignment and sizes, and never unchecked.

Each variant of its kernels is compared with the original nodes when it is first needed. Where it
differs, or cannot be checked, those nodes run instead. A later call only looks up its layouts.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope import conditions
from fuserope.compat.dispatch import autocast_off, real_execution
from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.remarks import Reason
from fuserope.ir.sizes import Hints, match_strides, normal, symbol
from fuserope.ir.structure import operands_of_products
from fuserope.ir.values import Unsupported
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops import cpu_loops
from fuserope.kernels.custom_ops.library import DEFINING
from fuserope.kernels.exact.formula_choice import lower_exactly, lower_unchecked, regime
from fuserope.kernels.exact.probes import Probe
from fuserope.kernels.exact.samples import random_inputs
from fuserope.kernels.exact.verify import ENOUGH, ENOUGH_NARROWED, Run, verify
from fuserope.kernels.launch.executable import Binding, Executable
from fuserope.kernels.launch.fallback import Fallback, warn_of_failure
from fuserope.kernels.lower import Lowered
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import Target, runs_kernels

log = logging.getLogger("fuserope.kernels")
MAX_BINDINGS = 256
MAX_VARIANTS = 16
_SHOWN = Target("cuda", 90)
"""Where no kernel runs, reports show the one that this target would get."""
Eager = Callable[..., list[Tensor]]
"""Runs the original nodes on the op's arguments, and returns the plan's outputs."""


class KernelFailure(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Operands(NamedTuple):
    """The arguments of a call, without their data."""

    device: torch.device
    layouts: tuple[Layout, ...]
    sizes: tuple[int, ...]
    """The plan's symbols, then one for each stride that it has not planned for."""
    numbers: tuple[float, ...]
    misaligned: frozenset[int] = frozenset()


class Variant(NamedTuple):
    """One lowering of a plan, and the outcome of its check."""

    lowered: Lowered
    bind: Callable[[Sequence[int]], Binding]
    failure: tuple[Reason, str] | None


class Runner:
    """A plan that was loaded without its `original` nodes has its own PyTorch ops for those."""

    def __init__(self, name: str, plan: Plan) -> None:
        self.name, self.plan, self.fallback = name, plan, Fallback()
        self.original: Eager = Reference(plan)
        self._bindings: LruCache[Binding] = LruCache(MAX_BINDINGS)
        self._variants: LruCache[list[Variant]] = LruCache(MAX_VARIANTS)
        self._calls = 0

    def __call__(self, *args: Any) -> Any:
        self._calls += 1
        results = self.fallback.run(self.bind(args).call, self.original, *args)
        return packed(self.original(*args) if results is None else results)

    def fake(self, *args: Any) -> Any:
        layouts = self.plan.returned(args)
        return packed([args[0].new_empty_strided(n, s, dtype=t) for n, s, t in layouts])

    def bind(self, args: Sequence[Any]) -> Binding:
        """How to run on `args`. Raises `ValueError` for an unplanned shape, dtype or device."""
        count = len(self.plan.inputs)
        key = *map(conditions.layout, args[:count]), *args[count + self.plan.numbers :]
        if self.plan.device == "cpu":
            key = *key, cpu_loops.state(self._calls)
        if binding := self._bindings.get(key):
            return binding
        operands = _operands(self.plan, args)
        try:
            return self._bindings.put(key, self.checked(operands).bind(operands.sizes))
        except (KernelFailure, Unsupported) as error:
            log.info("%s runs its original ops for %s: %s", self.name, operands, error)
            if isinstance(error, KernelFailure) and error.reason == Reason.KERNEL_FAILED:
                warn_of_failure(error)
            unfused = Binding(self.original)
            return unfused if is_capturing() else self._bindings.put(key, unfused)

    def checked(self, operands: Operands) -> Variant:
        """The variant for `operands`. Raises `Unsupported` or `KernelFailure`."""
        with DEFINING, real_execution():
            variants, loops = self._variants_for(operands)
            if (variant := _valid(variants, operands)) is None:
                variant = self._build(operands, loops)
                variants[:] = [variant, *variants[: MAX_VARIANTS - 1]]
        if variant.failure:
            raise KernelFailure(*variant.failure)
        return variant

    def has_variant(self, operands: Operands) -> bool:
        """Whether `checked` would build nothing, as when a dynamic graph had other sizes."""
        with DEFINING, real_execution():
            return _valid(self._variants_for(operands)[0], operands) is not None

    def _variants_for(self, operands: Operands) -> tuple[list[Variant], bool]:
        """Those for its layouts and settings, and whether they have C++ loops."""
        hints, device = Hints(operands.sizes), operands.device
        loops = cpu_loops.wants_loops(self.plan, hints, device, self._calls)
        where = device, operands.layouts, operands.misaligned, repr(conditions.settings(device))
        key = where, loops, self.original, regime(self.plan, hints, device)
        return self._variants.get_or_make(key, list), loops

    def lower(self, operands: Operands, accepts: Callable[[Probe], bool] = Probe.passes) -> Lowered:
        plan = replace(self.plan, inputs=operands.layouts)
        if not runs_kernels(operands.device):
            return lower_unchecked(plan, operands.sizes, _SHOWN)
        return lower_exactly(plan, operands.sizes, operands.device, operands.misaligned, accepts)

    def conditions_of(self, operands: Operands, lowered: Lowered) -> Conditions:
        loaded = isinstance(self.original, Reference)
        subject = self.name, loaded, operands, repr(operands.numbers), lowered.source
        return Conditions.now(subject, operands.device)

    def _build(self, operands: Operands, loops: bool) -> Variant:
        if is_capturing():
            why = "no kernel can be checked while a CUDA graph is captured"
            raise KernelFailure(Reason.NO_KERNELS, why)
        device, reason = operands.device, Reason.INTERNAL_ERROR
        plan, lowered = replace(self.plan, inputs=operands.layouts), Lowered(None, (), (), (), ())
        bind = self._as_torch_ops
        try:
            if loops and (variant := self._build_loops(plan, operands)):
                return variant
            lowered = self.lower(operands, lambda probe: probe.known() is not False)
            if runs_kernels(device):
                reason = Reason.KERNEL_FAILED  # from here on, Triton and the driver take part
                lowered = self.lower(operands)
                bind = Executable(plan, lowered, device, operands.misaligned).bind
            problem = self._difference(plan, bind(operands.sizes), operands, lowered)
            return Variant(lowered, bind, (Reason.MISMATCH, problem) if problem else None)
        except Unsupported:
            raise
        except Exception as error:
            if refusal := self._error_of_original(plan, operands):
                raise Unsupported(f"PyTorch itself refuses it: {refusal}") from None
            log.debug("%s failed", self.name, exc_info=True)
            return Variant(lowered, bind, (reason, f"{type(error).__name__}: {error}"))

    def _error_of_original(self, plan: Plan, at: Operands) -> RuntimeError | None:
        """Fake tensors pass some calls that real ones refuse. The program then raises anyway."""
        with suppress(Exception), autocast_off():  # the caller has an error of ours to report
            given = random_inputs(plan, Hints(at.sizes), at.device, 0, at.misaligned)
            try:
                self.original(*given, *at.numbers, *at.sizes[: plan.symbols])
            except RuntimeError as error:
                ours = isinstance(self.original, Reference)
                return None if ours or isinstance(error, torch.OutOfMemoryError) else error
        return None

    def _as_torch_ops(self, sizes: Sequence[int]) -> Binding:
        return Binding(Reference(self.plan))

    def _build_loops(self, plan: Plan, at: Operands) -> Variant | None:
        """The variant with C++ loops. None if there are none, or they differ from the original."""
        try:
            lowered = cpu_loops.lower_to_loops(plan, at.sizes, at.device)
            bind = Executable(plan, lowered, at.device).bind
            if not (problem := self._difference(plan, bind(at.sizes), at, lowered)):
                return Variant(lowered, bind, None)
        except (Unsupported, OSError) as error:
            problem = str(error)
        log.info("%s runs as PyTorch ops, without C++ loops: %s", self.name, problem)
        return None

    def _difference(self, plan: Plan, binding: Binding, at: Operands, lowered: Lowered) -> str:
        """Compares the outputs, and the inputs that the plan writes."""
        scalars = *at.numbers, *at.sizes[: plan.symbols]

        def with_writes(function: Callable[..., Any]) -> Run:
            return lambda given: [*function(*given, *scalars), *(given[n] for n in plan.written)]

        def draw(seed: int) -> list[Tensor]:
            return random_inputs(plan, Hints(at.sizes), at.device, seed, at.misaligned)

        widths = {value.dtype.itemsize for value in plan.values}
        elements = ENOUGH_NARROWED if 2 in widths and len(widths) > 1 else ENOUGH
        runs = with_writes(binding.call), with_writes(self.original)
        return verify(self.conditions_of(at, lowered), *runs, draw, elements)


def _valid(variants: Sequence[Variant], at: Operands) -> Variant | None:
    hints = Hints(at.sizes)
    return next((v for v in variants if all(hints.of(x) > 0 for x in v.lowered.assumptions)), None)


def alignments(plan: Plan) -> list[int]:
    """For each input, the bytes that its address is taken to be a multiple of."""
    strict = operands_of_products(plan)
    return [conditions.MAX_ALIGNMENT if slot in strict else 16 for slot in range(len(plan.inputs))]


def packed(results: Sequence[Tensor]) -> Any:
    """What an op with these results returns."""
    return results[0] if len(results) == 1 else tuple(results) or None


def unpacked(result: Any) -> Sequence[Tensor]:
    return (result,) if isinstance(result, Tensor) else result or ()


def _operands(plan: Plan, args: Sequence[Any]) -> Operands:
    device, layouts, sizes = args[0].device, [], list(plan.sizes(args).values)
    for slot, (layout, x) in enumerate(zip(plan.inputs, args)):  # a stored plan has no guards
        shape, _, dtype = layout.resolved(Hints(sizes))
        if (x.shape, x.dtype, x.device) != (shape, dtype, device):
            found = f"{x.dtype}{list(x.shape)} on {x.device}"
            raise ValueError(
                f"argument {slot} must be {dtype}{list(shape)} on {device}, and is {found}"
            )
        layouts.append(_actual(layout, x, sizes))
    misaligned = frozenset(
        n for n, size in enumerate(alignments(plan)) if args[n].data_ptr() % size
    )
    numbers = tuple(args[len(layouts) :][: plan.numbers])
    return Operands(device, tuple(layouts), tuple(sizes), numbers, misaligned)


def _actual(planned: Layout, tensor: Tensor, sizes: list[int]) -> Layout:
    """The layout of `tensor`. A stride that follows from no size becomes a symbol in `sizes`."""
    hints, real = Hints(sizes), torch.view_as_real(tensor) if tensor.is_complex() else tensor
    derived = match_strides(planned.shape, real.stride(), hints.of)
    strides = []
    for expected, actual, known in zip(planned.strides, real.stride(), derived):
        opaque = not isinstance(expected, int) and expected.is_Symbol and actual % 8 == 0
        if hints.of(expected) == actual and not opaque:
            strides.append(expected)
        elif known is not None or not sizes:
            strides.append(actual if known is None else normal(known))
        else:
            factor = math.gcd(actual, 8)  # tells the compiler how wide a load may be
            strides.append(factor * symbol(len(sizes)))
            sizes.append(actual // factor)
    return replace(planned, strides=tuple(strides))
