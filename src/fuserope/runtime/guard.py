"""Runs the original graph for a call that breaks what the rewrite has assumed.

Dynamo's guards miss three things. Inputs that were apart while tracing may overlap in a later call,
so that a write to one changes another. Forward-mode AD may be on, which our ops do not follow. And
saved-tensor hooks may be on, which must get the tensors that eager saves.
"""

from __future__ import annotations

import functools
import itertools
import operator
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.autograd import has_user_hooks, in_dual_level
from fuserope.compat.dispatch import same_addresses
from fuserope.compat.tracing import FakeTensor, inner_tensors
from fuserope.compat.value_guards import can_install_guards, install_guard
from fuserope.conditions import settings
from fuserope.ir.remarks import Location, Missed, Reason
from fuserope.ir.sizes import byte_length
from fuserope.report.recording import publish_late
from fuserope.runtime.spec import InputMemory

Run = Callable[..., Any]

MAX_MOVING = 16


def guarded(
    rewritten: Run,
    original: Callable[[], Run],
    inputs: Sequence[InputMemory],
    saves: Location | None,
) -> Run:
    """`original` makes the function that runs the original nodes, when that is first needed.

    `saves` is the place of a fused call that has a backward pass, if there is one.
    """
    fallback = functools.cache(original)
    overlaps = _Overlaps(inputs) if len(inputs) > 1 and any(x.written for x in inputs) else None

    @functools.cache
    def warn(cause: str) -> None:
        message = f"fuserope: a call runs the original, unfused graph, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    @functools.cache
    def report_hooks(place: Location) -> None:
        detail = "a call runs the original, unfused graph, because saved-tensor hooks are on"
        advice = "Nothing: the hooks get eager's tensors. `torch.utils.checkpoint` stays fused."
        publish_late(Missed(place, "", Reason.GRADIENT_DIFFERS, "", detail, advice))

    def run(*args: Any) -> Any:
        if in_dual_level():
            warn("forward-mode AD is on")
        elif saves and has_user_hooks():
            report_hooks(saves)
        elif overlaps and overlaps.occur_in(args):
            warn("it writes to an input that overlaps another one")
        else:
            return rewritten(*args)
        return fallback()(*args)

    return run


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
        self.first_bytes = sorted(starts[:written])
        self.ends = sorted(map(operator.add, starts[:written], lengths))

    def covers(self, tensors: list[Any], lengths: list[int]) -> bool:
        expected = self.lengths.copy()
        for i in self.moving:
            start, expected[i] = tensors[i].data_ptr(), lengths[i]
            if bisect_left(self.first_bytes, start + lengths[i]) > bisect_right(self.ends, start):
                return False
        return lengths == expected and same_addresses(tensors, self.starts, self.steady)


class _Overlaps:
    """A model has hundreds of inputs, so the usual case runs no Python loop over them."""

    def __init__(self, inputs: Sequence[InputMemory]) -> None:
        self.inputs = sorted(inputs, key=lambda x: not x.written)
        self.written = sum(x.written for x in inputs)
        self.pick = operator.itemgetter(*(x.position for x in self.inputs))
        self.parts = [(i, x.part) for i, x in enumerate(self.inputs) if x.part is not None]
        self.lengths = [x.length or 0 for x in self.inputs]
        self.dynamic = [i for i, x in enumerate(self.inputs) if x.length is None]
        self.cleared: _Cleared | None = None

    def occur_in(self, args: Sequence[Any]) -> bool:
        tensors = list(self.pick(args))
        for i, part in self.parts:
            tensors[i] = inner_tensors(tensors[i])[part]
        if isinstance(tensors[0], FakeTensor):  # DDP runs each piece once while it compiles
            return False
        lengths, cleared = self.lengths.copy(), self.cleared
        for i in self.dynamic:
            lengths[i] = byte_length(tensors[i])
        if cleared and cleared.covers(tensors, lengths):
            return False
        starts = list(map(Tensor.data_ptr, tensors))
        if self._intersect(starts, list(map(operator.add, starts, lengths))):
            return True
        self.cleared = _Cleared(starts, lengths, self.written, cleared)
        return False

    def _intersect(self, starts: list[int], ends: list[int]) -> bool:
        by_start, by_end = sorted(starts), sorted(ends)
        for x, start, end in zip(self.inputs[: self.written], starts, ends):
            meeting = bisect_left(by_start, end) - bisect_right(by_end, start)  # itself included
            if meeting > 1 and any(
                other.storage != x.storage and max(start, low) < min(end, high)
                for other, low, high in zip(self.inputs, starts, ends)
            ):
                return True
        return False


def guard_settings(device: torch.device) -> tuple[str, str] | None:
    """Make Dynamo recompile when a kernel setting changes. If it cannot, return the settings."""
    expected = settings(device)
    if not can_install_guards():
        return str(device), repr(expected)
    why = "a switch that picks a kernel has changed, such as `sdpa_kernel`"
    install_guard("___same_settings", lambda: settings(device) == expected, "", why)
    return None
