"""Arithmetic between positions and addresses. Through it, no view op needs a rule of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from fuserope.compat.symbols import hint
from fuserope.ir.decode import AXES, BATCH, KEY, VALUE, Digit, DigitIndex, Position

# A kernel's tile spans whole keys and values, and the batch size may change at run time.
_INDIVISIBLE = (BATCH, KEY, VALUE)


class Strided(NamedTuple):
    """Where a tensor lies in its memory, at the sizes being compiled."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: Tensor, offset: int = 0) -> Strided:
        return cls(tuple(map(hint, tensor.shape)), tuple(map(hint, tensor.stride())), offset)

    @classmethod
    def row_major(cls, shape: Sequence[int]) -> Strided:
        strides, step = [], 1
        for size in reversed(shape):
            strides.append(step)
            step *= size
        return cls(tuple(shape), tuple(reversed(strides)))

    def address(self, position: Position) -> DigitIndex:
        pairs = list(zip(position, self.strides, strict=True))
        terms = [(digit, factor * step) for at, step in pairs for digit, factor in at.terms]
        return linear(self.offset + sum(at.offset * step for at, step in pairs), terms)

    def locate(self, address: DigitIndex) -> Position | None:
        """The position at `address`, if every coordinate has one and it is linear."""
        dims = [d for d, size in enumerate(self.shape) if size > 1 and self.strides[d]]
        dims.sort(key=self.strides.__getitem__, reverse=True)
        terms: list[list[tuple[Digit, int]]] = [[] for _ in self.shape]
        pending = list(address.terms)
        while pending:
            digit, factor = pending.pop()
            dim = next((d for d in dims if self.strides[d] <= factor), None)
            if dim is None or factor % self.strides[dim]:
                return None
            step = factor // self.strides[dim]
            if step * (digit.extent - 1) >= self.shape[dim]:
                low = self.shape[dim] // step
                if digit.axis in _INDIVISIBLE or low < 2 or digit.extent % low:
                    return None
                high = Digit(digit.axis, digit.divisor * low, digit.extent // low)
                pending.append((high, factor * low))
                digit = digit._replace(extent=low)
            terms[dim].append((digit, step))
        offsets, rest = [0] * len(self.shape), address.offset - self.offset
        for dim in dims:
            offsets[dim], rest = divmod(rest, self.strides[dim])
        position = tuple(map(linear, offsets, terms))
        inside = all(at.offset >= 0 and at.last < size for at, size in zip(position, self.shape))
        return position if inside and not rest else None

    def misses(self, address: DigitIndex, whole: Strided) -> bool:
        """Whether `address` is known to lie outside this tensor, which is a part of `whole`."""
        everywhere = tuple(along(len(AXES) + dim, size) for dim, size in enumerate(self.shape))
        mine, theirs = whole.locate(self.address(everywhere)), whole.locate(address)
        if mine is None or theirs is None:
            return False
        return any(a.last < b.offset or b.last < a.offset for a, b in zip(mine, theirs))


def along(axis: int, extent: int) -> DigitIndex:
    """The coordinate on an axis."""
    return linear(0, [(Digit(axis, 1, extent), 1)])


def linear(offset: int, terms: Iterable[tuple[Digit, int]]) -> DigitIndex:
    """An index in its one normal form, in which neighbouring digits are joined again."""
    factors: Counter[Digit] = Counter()
    for digit, factor in terms:
        factors[digit] += factor
    joined: list[tuple[Digit, int]] = []
    for digit, factor in sorted(factors.items()):
        if digit.extent == 1 or not factor:
            continue
        if joined:
            low, step = joined[-1]
            above = (low.axis, low.divisor * low.extent, step * low.extent)
            if (digit.axis, digit.divisor, factor) == above:
                joined[-1] = low._replace(extent=low.extent * digit.extent), step
                continue
        joined.append((digit, factor))
    return DigitIndex(offset, tuple(sorted(joined, key=lambda term: -term[1])))


def broadcast(position: Position, shape: Sequence[int]) -> Position:
    """Where an operand of that shape is read for the element of a result at `position`."""
    trailing = position[len(position) - len(shape) :]
    return tuple(at if size > 1 else DigitIndex() for at, size in zip(trailing, shape))


def with_index(position: Position, dim: int, index: DigitIndex) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])
