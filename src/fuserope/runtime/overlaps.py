"""Finds the calls in which an input that is written overlaps another, unlike while tracing."""

from __future__ import annotations

import itertools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fuserope.compat.dispatch import same_addresses
from fuserope.compat.tracing import FakeTensor
from fuserope.ir.sizes import byte_length
from fuserope.runtime.spec import InputMemory

OVERLAP = "it writes to an input that overlaps another one"
MAX_MOVING = 16


def overlap_test(inputs: Sequence[InputMemory]) -> Callable[[Sequence[Any]], bool]:
    """A function that tells from the arguments whether a call is one of these."""
    possible = len(inputs) > 1 and any(x.written for x in inputs)
    return _Overlaps(inputs).occur_in if possible else lambda _: False


class Spans(NamedTuple):
    """Ranges of addresses. Both lists are sorted."""

    starts: list[int]
    ends: list[int]

    @classmethod
    def at(cls, starts: Sequence[int], lengths: Sequence[int]) -> Spans:
        return cls(sorted(starts), sorted(map(operator.add, starts, lengths)))

    @classmethod
    def of(cls, tensors: Sequence[Tensor]) -> Spans:
        return cls.at([x.data_ptr() for x in tensors], list(map(byte_length, tensors)))

    def meet(self, start: int, length: int) -> int:
        """How many of them meet this range."""
        return max(bisect_left(self.starts, start + length) - bisect_right(self.ends, start), 0)


class _Cleared:
    """The memory of a call without an overlap. The first `written` inputs are the written ones.

    A later call is as harmless if only the `moving` inputs lie elsewhere, away from all writes.
    """

    def __init__(
        self, starts: list[Any], lengths: list[int], written: int, earlier: _Cleared | None
    ) -> None:
        self.starts, self.lengths, self.moving = starts, lengths, set[int]()
        if earlier and starts[:written] == earlier.starts[:written]:
            now, before = zip(starts, lengths), zip(earlier.starts, earlier.lengths)
            moved = itertools.compress(itertools.count(), map(operator.ne, now, before))
            moving = earlier.moving.union(i for i in moved if i >= written)
            self.moving = moving if len(moving) <= MAX_MOVING else set()
        self.steady = list(range(len(starts)))
        for i in sorted(self.moving, reverse=True):
            del self.steady[i]
        self.writes = Spans.at(starts[:written], lengths)

    def covers(self, tensors: list[Any], lengths: list[int]) -> bool:
        expected = self.lengths.copy()
        for i in self.moving:
            expected[i] = lengths[i]
            if self.writes.meet(tensors[i].data_ptr(), lengths[i]):
                return False
        return lengths == expected and same_addresses(tensors, self.starts, self.steady)


class _Overlaps:
    """A model has hundreds of inputs, so the usual case runs no Python loop over them."""

    def __init__(self, inputs: Sequence[InputMemory]) -> None:
        self.inputs = sorted(inputs, key=lambda x: not x.written)
        self.written = sum(x.written for x in inputs)
        self.pick = operator.itemgetter(*(x.position for x in self.inputs))
        self.parts = [(i, operator.attrgetter(x.part)) for i, x in enumerate(self.inputs) if x.part]
        self.lengths = [x.length or 0 for x in self.inputs]
        self.dynamic = [i for i, x in enumerate(self.inputs) if x.length is None]
        self.cleared: _Cleared | None = None

    def occur_in(self, args: Sequence[Any]) -> bool:
        tensors = list(self.pick(args))
        for i, part in self.parts:
            tensors[i] = part(tensors[i])
        if isinstance(tensors[0], FakeTensor):  # DDP runs each piece once while it compiles
            return False
        lengths, cleared = self.lengths.copy(), self.cleared
        for i in self.dynamic:
            lengths[i] = byte_length(tensors[i])
        if cleared and cleared.covers(tensors, lengths):
            return False
        starts = list(map(Tensor.data_ptr, tensors))
        if self._intersect(starts, lengths):
            return True
        self.cleared = _Cleared(starts, lengths, self.written, cleared)
        return False

    def _intersect(self, starts: list[int], lengths: list[int]) -> bool:
        spans = Spans.at(starts, lengths)
        for x, start, length in zip(self.inputs[: self.written], starts, lengths):
            if spans.meet(start, length) > 1 and any(  # it meets itself
                other.storage != x.storage and max(start, low) < min(start + length, low + size)
                for other, low, size in zip(self.inputs, starts, lengths)
            ):
                return True
        return False
