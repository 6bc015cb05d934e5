"""Hands out the results of a replay as eager would: new memory, or views of the arguments."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.cuda_graphs import copier, unowned
from fuserope.compat.dispatch import allocator
from fuserope.compat.tracing import storage_key

_Maker = Callable[[Sequence[Any], list[Tensor]], Any]
"""Takes the arguments, and the copies of `Results.sources`."""


class Results:
    """Made from what the recorded run has taken and returned. It keeps none of that alive."""

    def __init__(
        self, args: Sequence[Any], returned: Sequence[Any], counters: Sequence[tuple[int, int, int]]
    ) -> None:
        self.kind: Any = type(returned)
        self.counters = counters
        self.sources: dict[int, Tensor] = {}
        """The recording's memory that the results show, by storage."""
        distinct = {id(value): value for value in returned}
        self.order = [list(distinct).index(id(value)) for value in returned]
        users = Counter(storage_key(x) for x in distinct.values() if isinstance(x, Tensor))
        self.makers = [self._maker(value, args, users) for value in distinct.values()]
        self.layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in self.sources.values()]
        self.copiers = [(copier(x), x) for x in self.sources.values()]
        self.empty = allocator(self.copiers[0][1].device) if self.copiers else None

    def allocate(self) -> list[Tensor]:
        """Before the replay, so that a lack of memory shows while nothing is written yet."""
        return [self.empty(*layout) for layout in self.layouts] if self.empty else []

    def __call__(self, args: Sequence[Any], copies: list[Tensor]) -> Any:
        for target, (copy, source) in zip(copies, self.copiers):
            copy(target, source)
        values = [make(args, copies) for make in self.makers]
        results = [values[place] for place in self.order]
        for place, position, step in self.counters:
            results[place] = args[position] + step
        return self.kind(results)

    def _maker(self, value: Any, args: Sequence[Any], users: Counter[int]) -> _Maker:
        if isinstance(value, (int, float, torch.Size, type(None))):
            return lambda *_: value
        if type(value) not in (Tensor, torch.nn.Parameter) or value.is_conj() or value.is_neg():
            raise TypeError(f"it returns a {type(value).__name__} that cannot be copied as it is")
        key, source = storage_key(value), unowned(value)
        owners = [n for n, x in enumerate(args) if isinstance(x, Tensor) and storage_key(x) == key]
        if owners:
            return _view_of_argument(value, args, owners)
        storage, layout = (
            source.untyped_storage(),
            (value.storage_offset(), value.shape, value.stride()),
        )
        alone = users[key] == 1 and value.is_contiguous() and value.nbytes == storage.nbytes()
        self.sources[key] = (
            source if alone else source.new_empty(0, dtype=torch.uint8).set_(storage)
        )
        place = list(self.sources).index(key)
        if alone:
            return lambda _, copies: copies[place]
        return lambda _, copies: source.new_empty(0).set_(copies[place].untyped_storage(), *layout)


def _view_of_argument(value: Tensor, args: Sequence[Any], owners: list[int]) -> _Maker:
    """`owners` are the places of the arguments that share its memory."""
    if (place := next((n for n in owners if args[n] is value), None)) is not None:
        return lambda given, _: given[place]
    if len(owners) > 1 or args[owner := owners[0]].dtype != value.dtype:
        raise TypeError("it returns a view of an argument that cannot be made again")
    shape, strides = value.shape, value.stride()
    shift = value.storage_offset() - args[owner].storage_offset()
    return lambda given, _: (
        given[owner].detach().as_strided(shape, strides, given[owner].storage_offset() + shift)
    )
