"""For each ATen op that a decode step may hold: one element of its result, given its operands'."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fuserope.compat.symbols import hint
from fuserope.graph.trace import Slot, Step
from fuserope.ir.decode import (
    BATCH,
    KEY,
    AtenCall,
    Buffer,
    DigitIndex,
    Position,
    Result,
    StepLayout,
    StepStore,
    StepValue,
    axes_of,
)
from fuserope.ir.values import Unsupported
from fuserope.patterns.decode.addresses import along, broadcast, with_index
from fuserope.patterns.decode.memory import Time, View, size_symbols

aten = torch.ops.aten
MAX_COLUMNS = 24
"""The longest window, or other short dimension, that is written out element by element."""


def require(condition: Any) -> None:
    if not condition:
        raise Unsupported("this use of the op is beyond its rule")


def layout_of(view: View, position: Position) -> StepLayout:
    """`position` is that of any element, and shows where the batch lies."""
    batch_dim = next((dim for dim, at in enumerate(position) if BATCH in axes_of((at,))), None)
    return StepLayout(view.place.shape, view.place.strides, view.fake.dtype, batch_dim)


def buffer_of(view: View, stores: Sequence[StepStore]) -> Buffer:
    return Buffer(layout_of(view, stores[0].position), tuple(stores))


class StepValues(Protocol):
    """What a rule may ask of `evaluate.StepEvaluator`."""

    extents: tuple[int, int, int, int]

    def read(self, view: View, position: Position, time: Time) -> int: ...
    def add(self, value: StepValue) -> int: ...
    def constant(self, number: Any) -> int: ...
    def apply(self, op: str, arguments: Sequence[int], dtype: torch.dtype) -> int: ...


@dataclass(frozen=True)
class StepSite:
    """One step of one node, as its rule sees it."""

    evaluator: StepValues
    time: Time
    step: Step
    target: View
    slots: list[View]

    @property
    def dtype(self) -> torch.dtype:
        return self.target.fake.dtype

    def __getitem__(self, name: str) -> Any:
        """An argument: a `View` for a tensor, and plain numbers for symbolic ones."""
        return self._plain(self.step.arguments[name])

    def read(self, view: View, position: Position) -> int:
        dtype = view.fake.dtype
        require(view.fake.device == self.target.fake.device)
        require(self.dtype.is_floating_point and (dtype.is_floating_point or dtype == torch.bool))
        return self.evaluator.read(view, position, self.time)

    def operand(self, name: str, position: Position) -> int:
        """An argument of a pointwise op, which may be a number."""
        given = self[name]
        if not isinstance(given, View):
            require(isinstance(given, (int, float)))
            return self.evaluator.constant(given)
        # An operand that is wider than the result would be rounded first.
        require(torch.promote_types(given.fake.dtype, self.dtype) == self.dtype)
        return self.read(given, broadcast(position, given.place.shape))

    def wide(self, op: str, *operands: int) -> int:
        """An intermediate result of the op, which is not rounded to the op's type."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        return self.evaluator.apply(op, operands, dtype)

    def rounded(self, value: int) -> int:
        return self.evaluator.apply("cast", [value], self.dtype)

    def result(
        self, position: Position, formula: int, stores: Mapping[str, list[StepStore]]
    ) -> int:
        """An element of the op's result. `stores` has the elements of each tensor argument."""
        arguments = tuple(
            (name, buffer_of(self[name], stores[name]) if name in stores else self[name])
            for name in self.step.arguments
        )
        op = self.step.op.name().removeprefix("aten::").removesuffix("_")
        call = AtenCall(op, arguments)
        return self.evaluator.add(Result(call, position, self.rounded(formula), self.dtype))

    def span(self, size: int, position: Position) -> list[DigitIndex]:
        """The indices that a sum of `size` terms runs over: the key axis, or a few constants."""
        if self.evaluator.extents[KEY] == 1:
            require(size <= MAX_COLUMNS)
            return [DigitIndex(column) for column in range(size)]
        require(size == self.evaluator.extents[KEY] and KEY not in axes_of(position))
        return [along(KEY, size)]

    def total(self, terms: Sequence[int]) -> int:
        if self.evaluator.extents[KEY] > 1:
            return self.wide("sum", *terms)
        return functools.reduce(functools.partial(self.wide, "add"), terms)

    def _plain(self, given: Any) -> Any:
        if isinstance(given, Slot):
            return self.slots[given.index]
        if isinstance(given, (list, tuple)):
            return tuple(map(self._plain, given))
        require(given is None or hint(given) is not None)
        return hint(given)


StepRule = Callable[[StepSite, Position], int]


def _arithmetic(op: str, *names: str) -> StepRule:
    """An op that is correctly rounded, so that its bits are the same in any layout."""

    def rule(site: StepSite, position: Position) -> int:
        require("alpha" not in site.step.arguments or site["alpha"] == 1)
        return site.evaluator.apply(op, [site.operand(n, position) for n in names], site.dtype)

    return rule


def _function(op: str, *names: str) -> StepRule:
    """An op that a CPU computes one way in whole vectors, and another way in what is left."""

    def rule(site: StepSite, position: Position) -> int:
        operands = {name: site.operand(name, position) for name in ("self", *names)}
        stores = {
            name: [StepStore(broadcast(position, site[name].place.shape), value)]
            for name, value in operands.items()
            if isinstance(site[name], View)
        }
        return site.result(position, site.wide(op, *operands.values()), stores)

    return rule


def _copy(name: str) -> StepRule:
    def rule(site: StepSite, position: Position) -> int:
        source = site[name]
        require(isinstance(source, View))
        return site.rounded(site.read(source, broadcast(position, source.place.shape)))

    return rule


def _zeros(site: StepSite, position: Position) -> int:
    require(site.dtype.is_floating_point)
    return site.rounded(site.evaluator.constant(0))


def _uninitialised(site: StepSite, position: Position) -> int:
    raise Unsupported("it reads uninitialised memory")


def _square(site: StepSite, position: Position) -> int:
    require(site["exponent"] == 2)
    return site.evaluator.apply("mul", [site.operand("self", position)] * 2, site.dtype)


def _clamp_min(site: StepSite, position: Position) -> int:
    require(site.step.arguments.get("max") is None and site["min"] is not None)
    return _arithmetic("clamp_min", "self", "min")(site, position)


def _cat(site: StepSite, position: Position) -> int:
    dim = site["dim"] % len(position)
    index = position[dim]
    # A number of tokens that varies from call to call is a prefill.
    require(
        not any(size_symbols(list(part.fake.shape[dim : dim + 1])) for part in site["tensors"][1:])
    )
    for part in site["tensors"]:
        require(len(part.place.shape) == len(position))
        if index.last < part.place.shape[dim]:
            require(index.offset >= 0)
            return site.rounded(site.read(part, with_index(position, dim, index)))
        index = index._replace(offset=index.offset - part.place.shape[dim])
    raise Unsupported("this use of the op is beyond its rule")


def _roll(site: StepSite, position: Position) -> int:
    require(len(site["dims"]) == 1)
    dim = site["dims"][0] % len(position)
    require(not position[dim].terms)
    column = (position[dim].offset - site["shifts"][0]) % site.target.place.shape[dim]
    return site.read(site["self"], with_index(position, dim, DigitIndex(column)))


def _reduced(site: StepSite, position: Position) -> list[StepStore]:
    """The elements that a reduction over one dimension combines."""
    source = site["self"]
    require(site["dim"] and len(site["dim"]) == 1 and source.fake.dtype == site.dtype)
    require(source.place.shape)
    dim = site["dim"][0] % len(source.place.shape)
    after = position[dim + 1 :] if site["keepdim"] else position[dim:]
    places = [(*position[:dim], at, *after) for at in site.span(source.place.shape[dim], position)]
    return [StepStore(place, site.read(source, place)) for place in places]


def _sum(site: StepSite, position: Position) -> int:
    terms = _reduced(site, position)
    return site.result(position, site.total([value for _, value in terms]), {"self": terms})


def _vector_norm(site: StepSite, position: Position) -> int:
    require(site["ord"] == 2)
    terms = _reduced(site, position)
    squares = site.total([site.wide("mul", value, value) for _, value in terms])
    return site.result(position, site.wide("sqrt", squares), {"self": terms})


def _bmm(site: StepSite, position: Position) -> int:
    matrix, row, column = position
    inner = site["self"].place.shape[2]
    indices = [DigitIndex()] if inner == 1 else site.span(inner, position)
    places = {
        "self": [(matrix, row, at) for at in indices],
        "mat2": [(matrix, at, column) for at in indices],
    }
    stores = {n: [StepStore(at, site.read(site[n], at)) for at in places[n]] for n in places}
    products = [site.wide("mul", a.value, b.value) for a, b in zip(*stores.values())]
    return site.result(position, products[0] if inner == 1 else site.total(products), stores)


def is_short_depthwise(step: Step, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Whether a convolution runs over each channel alone, and over no more than a window."""
    window, weight, arguments = shapes["input"], shapes["weight"], step.arguments
    if len(window) != 3 or arguments["transposed"] or hint(arguments["padding"][0]):
        return False
    return window[1] == weight[0] == hint(arguments["groups"]) and window[2] <= MAX_COLUMNS


def _convolution(site: StepSite, position: Position) -> int:
    shapes = {name: site[name].place.shape for name in ("input", "weight")}
    require(is_short_depthwise(site.step, shapes) and not position[2].terms)
    row, channel, token = position
    places: dict[str, list[Position]] = {
        "input": [(row, channel, DigitIndex(column)) for column in range(shapes["input"][2])],
        "weight": [(channel, DigitIndex(), DigitIndex(tap)) for tap in range(shapes["weight"][2])],
    }
    if site["bias"]:
        places["bias"] = [(channel,)]
    stores = {n: [StepStore(at, site.read(site[n], at)) for at in places[n]] for n in places}
    # The order of ATen's CUDA kernel: the bias, then one fused multiply-add for each tap.
    total = stores["bias"][0].value if site["bias"] else site.evaluator.constant(0)
    columns = stores["input"][token.offset * site["stride"][0] :: site["dilation"][0]]
    for tap, column in zip(stores["weight"], columns):
        total = site.wide("fma", tap.value, column.value, total)
    return site.result(position, total, stores)


def _overloads(name: str, *overloads: str) -> list[Any]:
    """An op, and its in-place form if it has one."""
    packets = [getattr(aten, n) for n in (name, name + "_") if hasattr(aten, n)]
    return [
        getattr(packet, overload) for packet in packets for overload in overloads or ["default"]
    ]


FACTORIES: dict[Any, StepRule] = {
    **dict.fromkeys([aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default], _zeros),
    **dict.fromkeys(
        [aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default], _uninitialised
    ),
}

_TABLE: list[tuple[list[Any], StepRule]] = [
    *(
        (_overloads(op, "Tensor", "Scalar"), _arithmetic(op, "self", "other"))
        for op in ("add", "sub", "mul", "div")
    ),
    (_overloads("rsub", "Scalar"), _arithmetic("sub", "other", "self")),
    (_overloads("neg"), _arithmetic("neg", "self")),
    ([aten.where.self], _arithmetic("where", "condition", "self", "other")),
    (_overloads("clamp_min") + _overloads("clamp"), _clamp_min),
    ([aten.pow.Tensor_Scalar], _square),
    *(
        (_overloads(op), _function(op))
        for op in ("exp", "log1p", "rsqrt", "sigmoid", "silu", "sqrt")
    ),
    (_overloads("softplus"), _function("softplus", "beta", "threshold")),
    (_overloads("addcmul"), _function("addcmul", "tensor1", "tensor2", "value")),
    ([aten._to_copy.default, aten.clone.default], _copy("self")),
    ([aten.copy_.default], _copy("src")),
    ([aten.cat.default], _cat),
    ([aten.roll.default], _roll),
    ([aten.sum.dim_IntList], _sum),
    ([aten.linalg_vector_norm.default], _vector_norm),
    ([aten.bmm.default], _bmm),
    ([aten.convolution.default], _convolution),
]
RULES: dict[Any, StepRule] = {op: rule for ops, rule in _TABLE for op in ops} | FACTORIES
