"""Prints a plan as a Triton kernel. One program handles one head's keys for a block of values.

A small batch is bound by latency, so the order matters: all loads, then what can be computed while
the state is on its way, then the state's update and its store, and last the output.
"""

from __future__ import annotations

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fuserope.ir.decode import (
    AXIS_NAMES,
    HEAD,
    KEY,
    VALUE,
    Apply,
    AtenCall,
    Constant,
    Digit,
    DigitIndex,
    Load,
    Position,
    Result,
    StepPlan,
    StepStore,
    axes_of,
)
from fuserope.ir.sizes import next_power_of_two
from fuserope.kernels.decode.orders import Choice, SumOrder
from fuserope.kernels.decode.tiles import StepTile
from fuserope.kernels.target import Target

_TYPES = {torch.bfloat16: "tl.bfloat16", torch.float16: "tl.float16"}
_OPS = {
    "cast": "{}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "neg": "{} * -1.0",
    "div": "tl.div_rn({}, {})",
    "fma": "tl.fma({}, {}, {})",
    "addcmul": "{0} + {3} * {1} * {2}",
    "where": "tl.where({} != 0, {}, {})",
    "clamp_min": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "sqrt": "tl.sqrt_rn({})",
    "softplus": "aten.softplus({}, {}, {})",
    **{op: f"aten.{op}({{}})" for op in ("exp", "log1p", "rsqrt", "sigmoid", "silu")},
}


@dataclass(frozen=True)
class Stage:
    """One kernel of a plan. Its tensors are numbered, and the plan's inputs come first."""

    stores: tuple[tuple[int, StepStore], ...]
    results: Mapping[AtenCall, int]
    """The tensors in which ATen has left the results of some calls."""


class Source(NamedTuple):
    text: str
    tensors: list[int]
    """The kernel's first arguments."""
    strides: dict[str, int]
    """Its other arguments: strides that may change with a batch size or a cache's length."""


class _Name(NamedTuple):
    text: str
    axes: frozenset[int]
    """Those of `KEY` and `VALUE` that it varies along."""
    late: bool = False
    """Whether it waits for a matrix."""


class StepPrinter:
    def __init__(
        self,
        plan: StepPlan,
        choices: Mapping[AtenCall, Choice],
        strides: Sequence[Sequence[int]],
        tile: StepTile,
        target: Target,
        exact: bool,
    ) -> None:
        self.plan, self.choices, self.strides = plan, choices, strides
        self.tile, self.on_gpu = tile, target.backend != "interpreter"
        self.ops = _OPS | (
            {"mul": "aten.product({}, {})"} if exact and target.pairs_products else {}
        )
        self.keys = next_power_of_two(plan.extents[KEY])
        self.loads: dict[str, str] = {}
        self.early: list[str] = []
        self.lines: list[str] = []
        self.names: dict[int, _Name] = {}
        self.tensors: set[int] = set()
        self.variable_strides: dict[str, int] = {}
        self.results: Mapping[AtenCall, int] = {}

    def emit(self, stage: Stage) -> Source:
        self.results = stage.results
        rows: dict[tuple[int, Position], dict[int, int]] = defaultdict(dict)
        for tensor, (position, value) in sorted(stage.stores, key=lambda store: store[0]):
            start, column = self._row(tensor, position)
            rows[tensor, start][column] = value
        for (tensor, start), columns in rows.items():
            self._store(tensor, start, {n: self._value(value) for n, value in columns.items()})
        tensors = sorted(self.tensors)
        parameters = ", ".join([*(f"t{tensor}" for tensor in tensors), *self.variable_strides])
        header = [
            "import triton",
            "import triton.language as tl",
            "from fuserope.kernels.decode import intrinsics as aten",
            "",
            "@triton.jit",
            f"def {self.plan.kind}({parameters}):",
        ]
        loads = [f"{name} = tl.load({access})" for name, access in self.loads.items()]
        # The barrier also keeps the compiler from delaying a load until its first use.
        loads.append("tl.debug_barrier()  # no warp stores before all have read")
        body = [f"    {line}" for line in self._coordinates() + loads + self.early + self.lines]
        return Source("\n".join(header + body) + "\n", tensors, self.variable_strides)

    def _coordinates(self) -> list[str]:
        heads, block = self.plan.extents[HEAD], self.tile.values
        blocks = -(-self.plan.extents[VALUE] // block)
        return [
            "program = tl.program_id(0)",
            f"row = (program // {heads * blocks}).to(tl.int64)",
            f"head = (program // {blocks} % {heads}).to(tl.int64)",
            f"key = tl.arange(0, {self.keys})",
            f"first = program % {blocks} * {block}",
            f"channel = first + tl.arange(0, {block})",
        ]

    def _value(self, number: int, order: Choice | None = None) -> _Name:
        if number not in self.names:
            value = self.plan.values[number]
            if isinstance(value, Constant):
                name = self._define(f"v{number}", _literal(float(value.text)), frozenset())
            elif isinstance(value, Load):
                name = self._load(f"v{number}", value.source, value.position)
            elif isinstance(value, Result) and value.call in self.results:
                name = self._load(f"v{number}", self.results[value.call], value.position)
            elif isinstance(value, Result):
                name = self._value(value.formula, self.choices.get(value.call))
            else:
                name = self._apply(f"v{number}", value, order)
            self.names[number] = name
        return self.names[number]

    def _define(self, name: str, text: str, axes: frozenset[int], late: bool = False) -> _Name:
        (self.lines if late else self.early).append(f"{name} = {text}")
        return _Name(name, axes, late)

    def _apply(self, name: str, value: Apply, order: Choice | None) -> _Name:
        operands = [self._value(number) for number in value.operands]
        axes = frozenset[int]().union(*(operand.axes for operand in operands))
        late = any(operand.late for operand in operands)
        if value.op == "sum":
            return self._define(name, self._sum(operands[0], order), axes - {KEY}, late)
        texts = [_spread(operand, axes) for operand in operands]
        last = self.plan.values[value.operands[-1]]
        divisor = float(last.text) if value.op == "div" and isinstance(last, Constant) else None
        if divisor and self.on_gpu:
            text = self.ops["mul"].format(texts[0], _literal(1 / divisor))  # as ATen does there
        else:
            text = self.ops[value.op].format(*texts)
        if value.dtype in _TYPES:
            text = f"aten.rounded({text}, {_TYPES[value.dtype]})"
        return self._define(name, text, axes, late)

    def _sum(self, terms: _Name, order: Choice | None) -> str:
        axes = terms.axes | {KEY}
        text = _spread(terms, axes)
        if self.keys != self.plan.extents[KEY] or KEY not in terms.axes:
            inside = _spread(_Name(f"(key < {self.plan.extents[KEY]})", frozenset([KEY])), axes)
            text = f"tl.where({inside}, {text}, 0.0)"
        if not isinstance(order, SumOrder):
            return f"tl.sum({text}, 0)"
        if VALUE in axes:
            return f"aten.ordered_sum({text}, {order.threads}, {order.vectors})"
        return f"tl.sum(aten.ordered_sum({text}[:, None], {order.threads}, {order.vectors}), 0)"

    def _row(self, tensor: int, position: Position) -> tuple[Position, int]:
        """Splits off the column, if `position` is in a short row that one access can move whole."""
        width = self._row_width(tensor, position)
        if not width:
            return position, 0
        return (*position[:-1], DigitIndex()), position[-1].offset

    def _row_width(self, tensor: int, position: Position) -> int:
        """The distance between channels, if the last dimension is a dense row of that many."""
        strides = self.strides[tensor]
        if self.plan.extents[KEY] > 1 or not position or position[-1].terms or strides[-1] != 1:
            return 0
        steps = [
            n * step for at, step in zip(position, strides) for d, n in at.terms if d.axis == VALUE
        ]
        return steps[0] if steps and steps[0] in (2, 4, 8) and position[-1].offset < steps[0] else 0

    def _load(self, name: str, tensor: int, position: Position) -> _Name:
        axes = axes_of(position) & {KEY, VALUE}
        width = self._row_width(tensor, position)
        start, column = self._row(tensor, position)
        if not (width and self._reads_last_column(tensor, start, width)):
            self.loads[name] = self._access(tensor, position)
            return self._define(name, f"aten.widened({name})", axes, late=len(axes) == 2)
        row = f"row{tensor}_{sum(at.offset * n for at, n in zip(start, self.strides[tensor]))}"
        if row not in self.loads:
            self.loads[row] = self._row_access(tensor, start, width)
            shape = self.tile.values, width
            self._define(row, f"tl.reshape(aten.widened({row}), {shape})", axes)
        return self._define(name, f"aten.column({row}, {column})", axes)

    def _reads_last_column(self, tensor: int, start: Position, width: int) -> bool:
        """If so, the whole row lies inside the tensor."""
        loads = [x for x in self.plan.values if isinstance(x, Load) and x.source == tensor]
        return any(x.position == (*start[:-1], DigitIndex(width - 1)) for x in loads)

    def _store(self, tensor: int, start: Position, columns: dict[int, _Name]) -> None:
        axes = axes_of(start) & {KEY, VALUE}
        width = self._row_width(tensor, start)
        if len(columns) == width and all(name.axes == axes for name in columns.values()):
            row = _joined([columns[column].text for column in range(width)])
            flat = f"tl.reshape({row}, ({self.tile.values * width},))"
            self.lines.append(f"aten.store({self._row_access(tensor, start, width, flat)})")
            return
        for column, name in columns.items():
            position = (*start[:-1], DigitIndex(column)) if width else start
            self.lines.append(f"aten.store({self._access(tensor, position, _spread(name, axes))})")

    def _row_access(self, tensor: int, start: Position, width: int, value: str = "") -> str:
        """Like `_access`, for the rows of all the program's channels as one run of memory."""
        first = tuple(
            at._replace(terms=tuple(t for t in at.terms if t[0].axis != VALUE)) for at in start
        )
        run = f"first * {width} + tl.arange(0, {self.tile.values * width})"
        channels = self.plan.extents[VALUE]
        mask = f"{run} < {channels * width}" if channels % self.tile.values else ""
        return ", ".join(filter(None, [f"{self._access(tensor, first)} + ({run})", value, mask]))

    def _access(self, tensor: int, position: Position, value: str = "") -> str:
        """The arguments of a load or a store: pointer, value and mask."""
        self.tensors.add(tensor)
        strides, axes = self.strides[tensor], axes_of(position) & {KEY, VALUE}
        offset = sum(index.offset * stride for index, stride in zip(position, strides))
        parts = [f"t{tensor}", *([str(offset)] if offset else [])]
        terms = [(digit, n * step) for at, step in zip(position, strides) for digit, n in at.terms]
        for digit, stride in sorted(terms):
            coordinate = self.plan.spell(digit)
            if digit.axis in axes:
                large = stride * digit.extent >= 2**31
                name = _Name(
                    f"{coordinate}.to(tl.int64)" if large else coordinate, frozenset([digit.axis])
                )
                parts.append(f"{_spread(name, axes)} * {stride}")
            else:
                parts.append(f"{coordinate} * {self._variable(tensor, digit, stride)}")
        blocks = {KEY: self.keys, VALUE: self.tile.values}
        masks = [
            _spread(
                _Name(f"({AXIS_NAMES[axis]} < {self.plan.extents[axis]})", frozenset([axis])), axes
            )
            for axis in sorted(axes)
            if self.plan.extents[axis] % blocks[axis]
        ]
        return ", ".join(filter(None, [" + ".join(parts), value, " & ".join(masks)]))

    def _variable(self, tensor: int, digit: Digit, stride: int) -> str:
        name = f"t{tensor}_{AXIS_NAMES[digit.axis]}"
        while self.variable_strides.setdefault(name, stride) != stride:
            name += "_"
        return name


def _spread(name: _Name, axes: frozenset[int]) -> str:
    """`name`, ready to broadcast with a value over `axes`."""
    if len(axes) == 2 and len(name.axes) == 1:
        return name.text + ("[:, None]" if KEY in name.axes else "[None, :]")
    return name.text


def _joined(columns: list[str]) -> str:
    if len(columns) == 1:
        return columns[0]
    return f"tl.join({_joined(columns[0::2])}, {_joined(columns[1::2])})"


def _literal(number: float) -> str:
    """By its bits: Triton gives a small Python number another type, and loses the sign of zero."""
    bits = ctypes.c_int32.from_buffer(ctypes.c_float(number)).value
    return f"aten.number({bits})"
