"""The tensor-level language of a plan: a few primitives that every spelling is reduced to.

Values are immutable and interned, so equal computations are the same object. They are always real:
a complex tensor is its `view_as_real`.

`ir/primitives` has the table of them.

A pointwise op rounds its result to its dtype. Its tensor operands have its shape, and, unless it
compares, selects or converts, its dtype.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, TypeVar

import torch

from fuserope.compat.dispatch import real_execution
from fuserope.ir.attributes import (
    Axis,
    Combiner,
    Constant,
    Entries,
    Gather,
    NoAttributes,
    OperandStrides,
    Parameter,
    Permutation,
    Reduction,
    Slice,
    Slices,
)
from fuserope.ir.sizes import Shape, Size, normal, product

T = TypeVar("T")
SCALARS = ("number", "argument")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
"""Values of these types are made by a conversion, and are then only moved."""

_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_interning = threading.Lock()


def intern(kind: Callable[..., T], op: str, args: tuple, attrs: tuple, *rest: Any) -> T:
    """The one live `kind(op, args, attrs, *rest)`."""
    # 0.0 == -0.0 and 1 == 1.0, but they give different bits.
    key = kind, op, args, repr(attrs) if op in ("number", "full") else attrs, *rest
    with _interning:
        if (found := _interned.get(key)) is None:
            found = _interned[key] = kind(op, args, attrs, *rest)
    return found


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    op: str
    args: tuple[Value, ...]
    attrs: Any
    """Of the type that the primitive names; see `attributes`."""
    shape: Shape
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{self.op}{list(self.attrs) or ''}: {self.dtype}{list(self.shape)}"


class Unsupported(Exception):
    """The plan cannot be expressed or lowered. `value` is where it fails, if that is known."""

    def __init__(self, why: str, value: Value | None = None) -> None:
        super().__init__(why)
        self.value = value


def make(
    op: str, args: Sequence[Value], attrs: tuple, shape: Sequence[Size], dtype: torch.dtype
) -> Value:
    return intern(Value, op, tuple(args), attrs or NoAttributes(), tuple(shape), dtype)


def library(
    op: str, args: Sequence[Value], strides: Iterable[Shape], shape: Shape, dtype: torch.dtype
) -> Value:
    """An ATen op that stays one node; see `primitives.formulas`."""
    return intern(Value, op, tuple(args), OperandStrides(strides), tuple(shape), dtype)


def toposort(
    roots: Iterable[Any], args: Callable[[Any], Sequence[Any]] = attrgetter("args")
) -> list[Any]:
    """The nodes that `roots` depend on, each after its arguments. Works on expressions too."""
    seen: dict[Any, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            seen[node] = None
        elif node not in seen:
            stack += [(node, True), *((arg, False) for arg in reversed(args(node)))]
    return list(seen)


def rewrite(roots: Iterable[Value], rule: Callable[[Value, Value], Value]) -> dict[Value, Value]:
    """Rebuild bottom-up. `rule` gets each value, and that value on its rebuilt arguments."""
    new: dict[Value, Value] = {}
    for value in toposort(roots):
        args = [new[arg] for arg in value.args]
        new[value] = rule(value, make(value.op, args, value.attrs, value.shape, value.dtype))
    return new


def opmath_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that ATen does arithmetic in."""
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def resized(shape: Shape, dim: int, size: Size) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


# Leaves


def tensor_input(slot: int, shape: Shape, dtype: torch.dtype) -> Value:
    return make("input", (), Parameter(slot), shape, dtype)


def number(value: float) -> Value:
    return make("number", (), Constant(value), (), torch.float64)


def argument(slot: int) -> Value:
    return make("argument", (), Parameter(slot), (), torch.float64)


def table(entries: Sequence[int], shape: Shape) -> Value:
    return reshape(make("table", (), Entries(entries), (len(entries),), torch.int64), shape)


def full(value: float, shape: Shape, dtype: torch.dtype) -> Value:
    return make("full", (), Constant(value), shape, dtype)


def filled(scalar: Value, shape: Shape, dtype: torch.dtype) -> Value:
    """A `number` or an `argument` as a tensor."""
    if scalar.op != "number":
        return times(full(1, shape, dtype), scalar)
    return full(converted_number(scalar.attrs.number, dtype), shape, dtype)


def converted_number(value: float, dtype: torch.dtype) -> float:
    source = torch.float64 if isinstance(value, float) else torch.int64
    with real_execution():
        return torch.tensor(value, dtype=source, device="cpu").to(dtype).item()


def constant_of(scalar: Value) -> float:
    """The number that a library op was given as a setting."""
    return float(scalar.attrs.number)


def iota(length: Size) -> Value:
    """The vector 0, 1, 2 and so on."""
    return make("iota", (), (), (length,), torch.int64)


def nothing(shape: Shape, dtype: torch.dtype) -> Value:
    """Uninitialised memory: zeros that arithmetic may drop."""
    return make("nothing", (), (), shape, dtype)


# Movement


def permute(x: Value, dims: Sequence[int]) -> Value:
    if list(dims) == sorted(dims):
        return x
    return make("permute", (x,), Permutation(dims), [x.shape[dim] for dim in dims], x.dtype)


def narrow(x: Value, dim: int, start: Size, length: Size, step: int = 1) -> Value:
    if start == 0 and length == x.shape[dim]:
        return x
    shape = resized(x.shape, dim, normal(length))
    return make("slice", (x,), Slice(dim, normal(start), step), shape, x.dtype)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    return x if x.shape == tuple(shape) else make("reshape", (x,), (), shape, x.dtype)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if x.shape == tuple(shape) else make("expand", (x,), (), shape, x.dtype)


def along(x: Value, dim: int, vector: Value) -> Value:
    """`vector` laid along `dim`, and repeated along the other dimensions of `x`."""
    column = reshape(vector, resized((1,) * len(x.shape), dim, *vector.shape))
    return expand(column, resized(x.shape, dim, *vector.shape))


def flip(x: Value, dim: int) -> Value:
    return make("flip", (x,), Axis(dim), x.shape, x.dtype)


def take(x: Value, dim: int, index: Value, *, wraps: bool) -> Value:
    """Like `torch.gather`. With `wraps`, a negative index counts from the end."""
    return make("take", (x, index), Gather(dim, wraps), index.shape, x.dtype)


def cat(parts: Sequence[Value], dim: int) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = resized(parts[0].shape, dim, normal(sum(part.shape[dim] for part in parts)))
    return make("cat", parts, Axis(dim), shape, parts[0].dtype)


def put(base: Value, part: Value, dim: int, start: Size, step: int) -> Value:
    """`base` with a slice replaced by `part`."""
    return make("put", (base, part), Slice(dim, start, step), base.shape, base.dtype)


def choose(mask: Value, chosen: Value, otherwise: Value) -> Value:
    """Like `torch.where`, with a mask that is a `table`."""
    return make("choose", (mask, chosen, otherwise), (), chosen.shape, chosen.dtype)


def components(x: Value, dim: int = -1) -> list[Value]:
    """The slices of length 1 along `dim`."""
    dim %= len(x.shape)
    return [narrow(x, dim, i, 1) for i in range(x.shape[dim])]


def viewed(value: Value) -> Value:
    """The value whose memory `value` shows."""
    while value.op in ("permute", "slice", "reshape", "expand"):
        value = value.args[0]
    return value


def are_disjoint(a: Value, b: Value) -> bool:
    """Whether two chains of views or takes begin alike, and then pick slices that do not meet."""

    def chain(view: Value) -> list[Value]:
        indexes = view.op in ("permute", "slice", "reshape", "take")
        return [*chain(view.args[0]), view] if indexes else [view]

    for x, y in zip(chain(a), chain(b)):
        if x is y and x.op != "take":
            continue
        if not (x.op == y.op == "slice" and x.attrs.dim == y.attrs.dim):
            return False
        ends = [v.attrs.start + (v.shape[v.attrs.dim] - 1) * v.attrs.step for v in (x, y)]
        gaps = normal(x.attrs.start - ends[1]), normal(y.attrs.start - ends[0])
        return any(isinstance(gap, int) and gap > 0 for gap in gaps)
    return False


def written(view: Value, base: Value, new: Value) -> Value:
    """What `base` holds after `new` is copied into `view`, a chain of views of it."""
    while view is not base:
        parent = view.args[0]
        if view.op == "slice":
            new = put(parent, new, *view.attrs)
        elif view.op == "permute":
            new = permute(new, [view.attrs.index(dim) for dim in range(len(view.attrs))])
        elif view.op == "reshape":
            new = reshape(new, parent.shape)
        else:
            raise Unsupported(f"a write through {view.op}", view)
        view = parent
    return new


# Arithmetic


def cast(x: Value, dtype: torch.dtype) -> Value:
    return x if x.dtype == dtype or x.op in SCALARS else make("cast", (x,), (), x.shape, dtype)


def pointwise(op: str, *operands: Value | float) -> Value:
    """Broadcasts tensor operands, which must share a dtype."""
    args = [x if isinstance(x, Value) else number(x) for x in operands]
    tensors = [x for x in args if x.op not in SCALARS]
    rank = max(len(x.shape) for x in tensors)
    columns = zip(*((1,) * (rank - len(x.shape)) + x.shape for x in tensors))
    shape = tuple(next((size for size in column if size != 1), 1) for column in columns)
    args = [x if x.op in SCALARS else expand(x, shape) for x in args]
    return make(op, args, (), shape, tensors[0].dtype)


def compare(op: str, a: Value, b: Value) -> Value:
    return make(op, (a, b), (), a.shape, torch.bool)


def select(condition: Value, chosen: Value, otherwise: Value) -> Value:
    """Like `torch.where`, with a condition that is known only at run time."""
    return make("select", (condition, chosen, otherwise), (), chosen.shape, chosen.dtype)


def where(
    op: str, a: Value, b: Value | float, chosen: Value | float, other: Value | float
) -> Value:
    """Select by the comparison `op` of `a` with `b`. Numbers and smaller tensors broadcast."""

    def tensor(x: Value | float, dtype: torch.dtype) -> Value:
        return expand(x, a.shape) if isinstance(x, Value) else full(x, a.shape, dtype)

    dtype = next((x.dtype for x in (chosen, other) if isinstance(x, Value)), a.dtype)
    return select(compare(op, a, tensor(b, a.dtype)), tensor(chosen, dtype), tensor(other, dtype))


def times(x: Value, *factors: Value | float) -> Value:
    """The product, from left to right."""
    return functools.reduce(functools.partial(pointwise, "mul"), factors, x)


def reduce(x: Value, combiner: Combiner, order: Any, axes: Sequence[int] = (-1,)) -> Value:
    axes = tuple(axis % len(x.shape) for axis in axes)
    shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    return make("reduce", (x,), Reduction(axes, combiner, order), shape, x.dtype)


def row_length(reduction: Value) -> Size:
    """How many elements each result of a `reduce` combines."""
    return product(reduction.args[0].shape[axis] for axis in reduction.attrs.axes)


def is_product(value: Value) -> bool:
    """Whether it is the `reduce` of a matrix product. Its operand is the `mul` of two factors."""
    return value.op == "reduce" and isinstance(value.attrs.order, Slices)
