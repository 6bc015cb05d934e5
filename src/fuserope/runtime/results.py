"""Hands out the results of a replay as eager would: new memory, or views of the arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.cuda_graphs import unowned
from fuserope.compat.tracing import storage_key

_Maker = Callable[[Sequence[Any], dict[int, Any]], Any]
"""Takes the arguments, and the memory that has been copied for this call so far."""


class Results:
    """Made from what the recorded run has taken and returned. It keeps none of that alive."""

    def __init__(self, args: Sequence[Any], returned: Sequence[Any]) -> None:
        self.kind: Any = type(returned)
        distinct = {id(value): value for value in returned}
        self.order = [list(distinct).index(id(value)) for value in returned]
        memories = [storage_key(x) for x in distinct.values() if isinstance(x, Tensor)]
        self.makers = [_maker(value, args, memories) for value in distinct.values()]

    def __call__(self, args: Sequence[Any]) -> Any:
        copied: dict[int, Any] = {}
        values = [make(args, copied) for make in self.makers]
        return self.kind(values[place] for place in self.order)


def _maker(value: Any, args: Sequence[Any], memories: list[int]) -> _Maker:
    if isinstance(value, (int, float, torch.Size, type(None))):
        return lambda *_: value
    if type(value) not in (Tensor, torch.nn.Parameter) or value.is_conj() or value.is_neg():
        raise TypeError(f"it returns a {type(value).__name__} that cannot be copied as it is")
    memory, shape, strides = storage_key(value), value.shape, value.stride()
    owners = [n for n, x in enumerate(args) if isinstance(x, Tensor) and storage_key(x) == memory]
    if (place := next((n for n in owners if args[n] is value), None)) is not None:
        return lambda given, _: given[place]
    if owners:
        if len(owners) > 1 or args[owners[0]].dtype != value.dtype:
            raise TypeError("it returns a view of an argument that cannot be made again")
        shift = value.storage_offset() - args[owner := owners[0]].storage_offset()
        return lambda given, _: (
            given[owner].detach().as_strided(shape, strides, given[owner].storage_offset() + shift)
        )
    source, offset = unowned(value), value.storage_offset()
    if memories.count(memory) == 1 and value.nbytes == value.untyped_storage().nbytes():
        return lambda *_: source.new_empty_strided(shape, strides).copy_(source)

    def view(_: Sequence[Any], copied: dict[int, Any]) -> Tensor:
        if memory not in copied:
            copied[memory] = source.untyped_storage().clone()
        return source.new_empty(0).set_(copied[memory], offset, shape, strides)

    return view
