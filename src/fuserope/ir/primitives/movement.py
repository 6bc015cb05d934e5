"""Primitives that only say where each element comes from."""

from __future__ import annotations

import torch
from torch import Tensor

from fuserope.ir import index
from fuserope.ir.attributes import Axis, Gather, Permutation, Slice
from fuserope.ir.index import Affine, Index, Var
from fuserope.ir.primitives.entry import Elements, Invocation, Movement
from fuserope.ir.sizes import Hints, Shape, dense_strides, normal
from fuserope.ir.values import Unsupported, Value, resized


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
        coordinate = position.attrs.at
    else:
        coordinate = Affine.of(Var(("read", wraps), x.shape[dim], position))
    return x, resized(at, dim, coordinate)


def gather_index(value: Value, x: Tensor, positions: Tensor) -> Tensor:
    """The `positions` of a `take` from `x`, as `gather` and `scatter` need them."""
    dim, wraps = value.attrs
    return (
        torch.where(positions < 0, positions + x.shape[dim], positions) if wraps else positions
    ).long()


def _choose_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    mask, chosen, otherwise = value.args
    on = index.fixed(elements.element(mask, at).attrs.at, elements.hints)
    return chosen if on else otherwise, at


def _cat_source(elements: Elements, value: Value, at: Index) -> tuple[Value, Index]:
    (dim,) = value.attrs
    for part in value.args[:-1]:
        if index.less(at[dim], part.shape[dim], elements.hints):
            return part, at
        at = resized(at, dim, at[dim] + -part.shape[dim])
    return value.args[-1], at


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


ENTRIES = {
    "permute": Movement(_permute_source, lambda _, v, x: x.permute(v.attrs), Permutation),
    "slice": Movement(_slice_source, lambda call, v, x: x[_window(call, v, v)], Slice),
    "reshape": Movement(_reshape_source, lambda call, v, x: x.reshape(call.shape(v))),
    "flip": Movement(_flip_source, lambda _, v, x: x.flip(v.attrs.dim), Axis),
    "expand": Movement(_expand_source, lambda call, v, x: x.expand(call.shape(v))),
    "take": Movement(
        _take_source, lambda _, v, x, at: x.gather(v.attrs.dim, gather_index(v, x, at)), Gather
    ),
    "choose": Movement(_choose_source, lambda _, v, mask, a, b: torch.where(mask != 0, a, b)),
    "cat": Movement(_cat_source, lambda _, v, *xs: torch.cat(xs, v.attrs.dim), Axis),
    "put": Movement(_put_source, _put_reference, Slice),
}
