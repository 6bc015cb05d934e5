"""Finds the first module at which two runs differ, from checksums of its inputs and results."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuserope.graph.examples import tensors_in
from fuserope.testing.differences import INTEGERS

_CHUNK = 2**22
_log: list[tuple[int, list[int]]] = []
"""Tags and checksums. `compiled_afresh` lets only one thread compare at a time."""


class Event(NamedTuple):
    module: str
    returned: bool
    """Else it was called."""
    earlier: int
    """How often this has happened before."""


Trace = dict[Event, list[int]]


@torch.library.custom_op("fuserope_compare::note", mutates_args=["tag"])
def _note(tag: Tensor, tensors: list[Tensor]) -> None:
    """It claims to write to `tag`, so that no compiler drops it."""
    _log.append((int(tag), list(map(checksum, tensors))))


def checksum(x: Tensor) -> int:
    """Of the bits, with all NaNs alike. A model's activations would not all fit in memory."""
    x = x.detach().resolve_conj()
    parts = (torch.view_as_real(x) if x.is_complex() else x).flatten().split(_CHUNK)
    generator, total = torch.Generator(x.device).manual_seed(0), 0
    for part in parts:
        if part.is_floating_point() and part.itemsize > 1:
            part = part.masked_fill(part.isnan(), math.nan)
        # In words of 64 bits, two changes of sign would cancel.
        words = part.clone(memory_format=torch.contiguous_format)
        words = words.view(INTEGERS[min(part.itemsize, 4)])
        weights = torch.randint(2**62, words.shape, generator=generator, device=x.device) | 1
        total += int((words * weights).sum())
    return total


def _hook(tag: Tensor, module: nn.Module, *values: Any) -> None:
    """Notes a result, or the arguments and the keyword arguments."""
    parts = [list(x.values()) if isinstance(x, dict) else x for x in values]
    plain = (x for x in tensors_in(parts) if x.layout == torch.strided and not x.is_nested)
    _note(tag, [x.detach() for x in plain])


def _result_hook(tag: Tensor, module: nn.Module, args: Any, result: Any) -> None:
    _hook(tag, module, result)


@contextmanager
def watching(modules: Mapping[str, nn.Module]) -> Iterator[Trace]:
    """Yields a trace, which is filled at the end of the block."""
    names, trace, counts = list(modules), Trace(), Counter[int]()
    with ExitStack() as stack:
        stack.callback(_log.clear)
        for index, module in enumerate(modules.values()):
            called, returned = (torch.tensor(2 * index + n, device="cpu") for n in (0, 1))
            before: Callable[..., None] = functools.partial(_hook, called)
            stack.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            after = functools.partial(_result_hook, returned)
            stack.enter_context(module.register_forward_hook(after))
        yield trace
        for tag, checksums in _log:
            trace[Event(names[tag // 2], bool(tag % 2), counts[tag])] = checksums
            counts[tag] += 1


def first_to_differ(got: Trace, want: Trace) -> tuple[str, str] | None:
    """The path of the module whose own code first gives other bits, and that place in words."""
    running = [""]
    for event, checksums in want.items():
        if got.get(event, checksums) != checksums:
            if event.returned:
                return event.module, f"first in the result of {_name(event.module)}"
            return running[-1], f"first in {_name(running[-1])}, before it calls {event.module}"
        if not event.returned:
            running.append(event.module)
        elif event.module in running[1:]:
            running.pop()
    return None


def _name(path: str) -> str:
    return path or "the outermost function"
