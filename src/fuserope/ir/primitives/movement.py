"""Primitives that only say where each element comes from."""

from __future__ import annotations

import torch
from torch import Tensor

from fuserope.ir import index, values
from fuserope.ir.index import Affine, Index, Var
from fuserope.ir.primitives.entry import Elements, Invocation, Movement
from fuserope.ir.sizes import Hints, Shape, dense_strides, normal
from fuserope.ir.values import Unsupported, Value, pointwise, resized


def _permute_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    source = tuple(at[value.attrs.index(dim)] for dim in range(len(at)))
    return value.args[0], source


def _slice_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    dim, start, step = value.attrs
    return value.args[0], resized(at, dim, at[dim] * step + start)


def _window(call: Invocation, value: Value, part: Value) -> tuple[slice, ...]:
    """The index of `part` in the tensor that `value` slices or writes to."""
    dim, start, step = value.attrs
    start, length = call.sizes.of(start), call.sizes.of(part.shape[dim])
    return *[slice(None)] * dim, slice(start, start + (length - 1) * step + 1, step)


def _flip_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (dim,) = value.attrs
    return value.args[0], resized(at, dim, at[dim] * -1 + (value.shape[dim] - 1))


def _expand_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (x,) = value.args
    return x, tuple(Affine() if n == 1 else c for c, n in zip(at, x.shape))


def _expand_derivative(value: Value, gradient: Value, _: int) -> Value:
    """Sizes other than 1 are not broadcast: they differ in spelling, and a guard equates them."""
    shape = value.args[0].shape
    dims = [dim for dim, size in enumerate(shape) if size == 1 != value.shape[dim]]
    last = len(value.shape) - 1
    if dims and dims[-1] >= last - 2 and value.shape[dims[-1]] == 2:  # within a pair of channels
        gradient = pointwise("add", *values.components(gradient, dims.pop()))
    if last in dims and isinstance(value.shape[last], int):
        gradient = values.reduce(gradient)
        dims.remove(last)
    return values.expand(values.total(gradient, dims) if dims else gradient, shape)


def _reshape_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    first = value
    while first.args[0].op == "reshape":
        (first,) = first.args
    (x,) = first.args
    try:
        source = _reshaped(at, value.shape, x.shape, elements.hints)
    except Unsupported as problem:
        problem.value = first  # the one that a region can do without
        raise
    return x, source


def _reshaped(at: Index, shape: Shape, source: Shape, hints: Hints) -> Index:
    """The index in `source` of the element that is at `at` in `shape`."""
    given = [(coordinate, size) for coordinate, size in zip(at, shape) if size != 1]
    wanted = [dim for dim, size in enumerate(source) if size != 1]
    result = [Affine()] * len(source)
    for end in (0, -1):  # dimensions that stay as they are need no arithmetic
        while given and wanted and given[end][1] == source[wanted[end]]:
            result[wanted.pop(end)] = given.pop(end)[0]
    flat = index.dot((c for c, _ in given), dense_strides(tuple(size for _, size in given)))
    for dim in reversed(wanted[1:]):
        flat, result[dim] = index.divide(flat, source[dim], hints)
    if wanted:
        result[wanted[0]] = flat
    return tuple(result)


def _take_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (x, positions), (dim, wraps) = value.args, value.attrs
    position = elements.element(positions, at)
    if position.op == "known":
        coordinate = position.attrs[0]
    else:
        coordinate = Affine.of(Var(("read", wraps), x.shape[dim], position))
    return x, resized(at, dim, coordinate)


def gather_index(value: Value, x: Tensor, positions: Tensor) -> Tensor:
    """The `positions` of a `take` from `x`, as `gather` and `scatter` need them."""
    dim, wraps = value.attrs
    return (
        torch.where(positions < 0, positions + x.shape[dim], positions) if wraps else positions
    ).long()


def _take_derivative(value: Value, gradient: Value, _: int) -> Value:
    (x, positions), (dim, _wraps) = value.args, value.attrs
    entries = next((v.attrs for v in values.in_order([positions]) if v.op == "table"), None)
    if entries is None or x.shape != value.shape or sorted(entries) != list(range(x.shape[dim])):
        raise Unsupported("only a constant permutation of channels has a gradient here", value)
    inverse = sorted(range(len(entries)), key=entries.__getitem__)
    shape = [size if d == dim else 1 for d, size in enumerate(x.shape)]
    positions = values.expand(values.table(inverse, tuple(shape)), x.shape)
    return values.take(gradient, dim, positions, wraps=False)


def _choose_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    mask, chosen, otherwise = value.args
    on = index.fixed(elements.element(mask, at).attrs[0], elements.hints)
    return chosen if on else otherwise, at


def _choose_derivative(value: Value, gradient: Value, position: int) -> Value:
    branches = (gradient, _zeros(value, gradient))
    return values.choose(value.args[0], *(branches if position == 1 else branches[::-1]))


def _cat_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (dim,) = value.attrs
    for part in value.args[:-1]:
        if index.less(at[dim], part.shape[dim], elements.hints):
            return part, at
        at = resized(at, dim, at[dim] + -part.shape[dim])
    return value.args[-1], at


def _cat_derivative(value: Value, gradient: Value, position: int) -> Value:
    (dim,) = value.attrs
    start = normal(sum(part.shape[dim] for part in value.args[:position]))
    return values.narrow(gradient, dim, start, value.args[position].shape[dim])


def _put_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (base, part), (dim, start, step) = value.args, value.attrs
    place, phase = index.divide(at[dim] + normal(-start), step, elements.hints)
    inside = (
        index.fixed(phase, elements.hints) == 0
        and not index.less(place, 0, elements.hints)
        and index.less(place, part.shape[dim], elements.hints)
    )
    return (part, resized(at, dim, place)) if inside else (base, at)


def _put_reference(call: Invocation, value: Value, base: Tensor, part: Tensor) -> Tensor:
    result = base.clone()
    result[_window(call, value, value.args[1])] = part
    return result


def _put_derivative(value: Value, gradient: Value, position: int) -> Value:
    part, (dim, start, step) = value.args[1], value.attrs
    if position == 0:
        return values.put(gradient, _zeros(part, gradient), dim, start, step)
    return values.narrow(gradient, dim, start, part.shape[dim], step)


def _zeros(like: Value, gradient: Value) -> Value:
    return values.nothing(like.shape, gradient.dtype)


ENTRIES = {
    "permute": Movement(
        source=_permute_source,
        reference=lambda _, v, x: x.permute(v.attrs),
        derivative=lambda v, g, _: values.written(v, v.args[0], g),
    ),
    "slice": Movement(
        source=_slice_source,
        reference=lambda call, v, x: x[_window(call, v, v)],
        derivative=lambda v, g, _: values.put(_zeros(v.args[0], g), g, *v.attrs),
    ),
    "reshape": Movement(
        source=_reshape_source,
        reference=lambda call, v, x: x.reshape(call.shape(v)),
        derivative=lambda v, g, _: values.reshape(g, v.args[0].shape),
    ),
    "flip": Movement(
        _flip_source, lambda _, v, x: x.flip(v.attrs), lambda v, g, _: values.flip(g, *v.attrs)
    ),
    "expand": Movement(
        _expand_source, lambda call, v, x: x.expand(call.shape(v)), _expand_derivative
    ),
    "take": Movement(
        _take_source,
        lambda _, v, x, at: x.gather(v.attrs[0], gather_index(v, x, at)),
        _take_derivative,
    ),
    "choose": Movement(
        _choose_source, lambda _, v, mask, a, b: torch.where(mask != 0, a, b), _choose_derivative
    ),
    "cat": Movement(_cat_source, lambda _, v, *xs: torch.cat(xs, v.attrs[0]), _cat_derivative),
    "put": Movement(_put_source, _put_reference, _put_derivative),
}
