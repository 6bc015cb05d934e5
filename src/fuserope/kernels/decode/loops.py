"""Runs a large gated-delta step on the CPU as C++ loops.

Inductor makes three passes over all the states, and writes the new ones twice. These loops finish
one head while its state is in the cache. They keep only vectors, and compute a matrix again
wherever it is needed.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from fuserope.compat.cpp import build
from fuserope.compat.dispatch import allocator
from fuserope.ir.decode import (
    AXIS_NAMES,
    GATED_DELTA,
    HEAD,
    KEY,
    MAX_KEYS,
    VALUE,
    Apply,
    Constant,
    Load,
    Position,
    Result,
    StepPlan,
    StepStore,
    axes_of,
    operands,
)
from fuserope.kernels.codegen.cpp_code import (
    OPERATIONS,
    STORED,
    CppCode,
    literal,
    narrowed,
    widened,
)

MIN_ELEMENTS = 2**17
"""Of all the states together. Below this, a call from Inductor's code costs more than it saves."""
_MATRIX = frozenset([KEY, VALUE])
_ARITHMETIC = OPERATIONS | {"addcmul": "{0} + {3} * {1} * {2}"}
# The compiler does not vectorise these.
_FUNCTIONS = {
    "exp": "std::exp({})",
    "log1p": "std::log1p({})",
    "sigmoid": "1 / (1 + std::exp(-{}))",
    "silu": "{0} / (1 + std::exp(-{0}))",
    "softplus": "{0} * {1} > {2} ? {0} : std::log1p(std::exp({0} * {1})) / {1}",
}


def is_worthwhile(plan: StepPlan) -> bool:
    """For a state whose values are adjacent in memory."""
    if plan.kind != GATED_DELTA or math.prod(plan.extents) < MIN_ELEMENTS:
        return False
    if plan.extents[VALUE] > MAX_KEYS:  # vectors live on the stack
        return False
    places = _places(plan)
    if max(place.passes for place in places) < 2:  # no sum over the new state, so no pass is saved
        return False
    for value, (axes, _) in zip(plan.values, places):
        if value.dtype not in (torch.float32, torch.bfloat16, None):
            return False
        if axes == _MATRIX and isinstance(value, Apply) and value.op in _FUNCTIONS:
            return False
    return True


class _Place(NamedTuple):
    axes: frozenset[int]
    """Those of `KEY` and `VALUE` that a value varies along."""
    passes: int
    """How many passes over the matrix it waits for."""


def _places(plan: StepPlan) -> list[_Place]:
    found: list[_Place] = []
    for value in plan.values:
        axes, passes = frozenset[int](), 0
        if isinstance(value, Load):
            axes = axes_of(value.position) & _MATRIX
        elif isinstance(value, Result):
            axes, passes = found[value.formula]
        elif isinstance(value, Apply):
            axes = axes.union(*(found[number].axes for number in value.operands))
            passes = max(found[number].passes for number in value.operands)
            if value.op == "sum":
                axes, passes = axes - {KEY}, passes + (VALUE in axes)
        found.append(_Place(axes, passes))
    return found


class Loops:
    """Valid for inputs with the strides and batch size of `inputs`."""

    def __init__(self, plan: StepPlan, inputs: Sequence[Tensor]) -> None:
        self._layouts = plan.returned(inputs)
        self._allocate = allocator(inputs[0].device)
        tensors = [*inputs, *(self._allocate(*layout) for layout in self._layouts)]
        printer = _LoopPrinter(plan, tensors)
        name, source = printer.function()
        self.sources = [source]
        self._sizes = plan.batch(inputs), *printer.strides.values()
        self._run = build(source, name, pointers=len(tensors), sizes=len(self._sizes))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        outputs = [self._allocate(*layout) for layout in self._layouts]
        pointers = map(Tensor.data_ptr, (*inputs, *outputs))
        self._run(torch.get_num_threads(), *pointers, *self._sizes)
        return outputs


class _LoopPrinter:
    def __init__(self, plan: StepPlan, tensors: Sequence[Tensor]) -> None:
        self.plan, self.tensors, self.code = plan, tensors, CppCode()
        self.axes, self.passes = zip(*_places(plan))
        self.strides: dict[str, int] = {}
        """Arguments, so that a growing sequence needs no new build."""

    def function(self) -> tuple[str, str]:
        self.code.line("#pragma omp parallel for collapse(2) num_threads(threads)")
        with self.code.braces("for (int64_t row = 0; row < rows; row++)"), self._loop(HEAD):
            self._head()
        parameters = [
            "int threads",
            # An input that is never read may have any type.
            *(f"{STORED.get(x.dtype, 'void')}* t{n}" for n, x in enumerate(self.tensors)),
            "int64_t rows",
            *(f"int64_t {name}" for name in self.strides),
        ]
        return self.code.function(self.plan.kind, parameters)

    def _head(self) -> None:
        plan, stores = self.plan, defaultdict(list)
        fresh = [
            (n, s) for n, output in enumerate(plan.outputs, len(plan.inputs)) for s in output.stores
        ]
        for tensor, store in (*fresh, *plan.updates):
            stores[axes_of(store.position) & _MATRIX | self.axes[store.value]].append(
                (tensor, store)
            )
        matrices = stores.pop(_MATRIX, [])
        # Only the last pass may overwrite the state.
        last = max([max(self.passes) - 1, *(self.passes[store.value] for _, store in matrices)])
        sums: dict[int, list[int]] = defaultdict(list)
        for number, value in enumerate(plan.values):
            if isinstance(value, Apply) and value.op == "sum" and self.axes[number]:
                sums[self.passes[number]].append(number)
        for done in range(last + 2):
            for number, axes in enumerate(self.axes):
                if axes != _MATRIX and self.passes[number] == done and number not in sums[done]:
                    self._keep(number)
            if done <= last:
                self._pass(sums[done + 1], matrices if done == last else [])
        for axes, group in stores.items():
            with self._loops(axes):
                self._store(group)

    def _keep(self, number: int) -> None:
        """Computes a number or a vector."""
        value, name = self.plan.values[number], self._declare(number)
        if isinstance(value, Apply) and value.op == "sum":
            with self._loop(KEY, f"simd reduction(+:{name})"):
                self.code.line(f"{name} += {self._value(value.operands[0])};")
            self._round(number)
        else:
            with self._loops(self.axes[number]):
                self.code.line(f"{name} = {self._text(number)};")

    def _pass(self, sums: Sequence[int], stores: Sequence[tuple[int, StepStore]]) -> None:
        names = [self._declare(number) for number in sums]
        with self._loops(_MATRIX):
            for name, number in zip(names, sums):
                (term,) = operands(self.plan.values[number])
                self.code.line(f"{name} += {self._value(term)};")
            self._store(stores)
        for number in sums:
            self._round(number)

    def _declare(self, number: int) -> str:
        """The value starts as zeros."""
        size = "".join(f"[{self.plan.extents[axis]}]" for axis in self.axes[number])
        self.code.line(f"float v{number}{size} = {{}};")
        return self._value(number)

    def _round(self, number: int) -> None:
        if self.plan.values[number].dtype == torch.bfloat16:
            with self._loops(self.axes[number]):
                self.code.line("{0} = to_bf16({0});".format(self._value(number)))

    def _store(self, stores: Sequence[tuple[int, StepStore]]) -> None:
        names = [self._value(store.value) for _, store in stores]  # all loads come first
        for (tensor, store), name in zip(stores, names):
            dtype = self.tensors[tensor].dtype
            stored = narrowed(f"to_bf16({name})" if dtype == torch.bfloat16 else name, dtype)
            self.code.line(f"{self._element(tensor, store.position)} = {stored};")

    def _value(self, number: int) -> str:
        name, axes = f"v{number}", self.axes[number]
        if axes != _MATRIX:
            return name + "".join(f"[{AXIS_NAMES[axis]}]" for axis in axes)
        if number not in self.code.known:
            self.code.line(f"const float {name} = {self._text(number)};")
            self.code.known[number] = name
        return name

    def _text(self, number: int) -> str:
        value = self.plan.values[number]
        if isinstance(value, Constant):
            return literal(float(value.text))
        if isinstance(value, Load):
            return widened(self._element(value.source, value.position), value.dtype)
        if isinstance(value, Result):
            return self._value(value.formula)
        text = (_ARITHMETIC | _FUNCTIONS)[value.op].format(*map(self._value, value.operands))
        return f"to_bf16({text})" if value.dtype == torch.bfloat16 else text

    def _element(self, tensor: int, position: Position) -> str:
        parts = []
        for dim, (at, stride) in enumerate(zip(position, self.tensors[tensor].stride())):
            terms = [f"{self.plan.spell(digit, divide='/')} * {n}" for digit, n in at.terms]
            if not (index := " + ".join([str(at.offset)] * bool(at.offset) + terms)):
                continue
            if stride != 1:
                self.strides[name := f"t{tensor}_stride{dim}"] = stride
                index = f"({index}) * {name}"
            parts.append(index)
        return f"t{tensor}[{' + '.join(parts) or 0}]"

    @contextmanager
    def _loops(self, axes: frozenset[int]) -> Iterator[None]:
        ordered = sorted(axes)
        with ExitStack() as stack:
            for axis in ordered:
                stack.enter_context(self._loop(axis, "simd" if axis == ordered[-1] else ""))
            yield

    @contextmanager
    def _loop(self, axis: int, pragma: str = "") -> Iterator[None]:
        if pragma:
            self.code.line(f"#pragma omp {pragma}")
        i = AXIS_NAMES[axis]
        with self.code.braces(f"for (int64_t {i} = 0; {i} < {self.plan.extents[axis]}; {i}++)"):
            yield
