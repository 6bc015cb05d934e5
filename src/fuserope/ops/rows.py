"""What both public ops share: the metadata of a batch's rows, the checks, and the op's body."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.compat.dispatch import mark_written
from fuserope.ir.sizes import byte_length
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.launch.fallback import Fallback
from fuserope.kernels.launch.specialise import LaunchRequest, launch
from fuserope.kernels.target import runs_kernels

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INTEGERS = (torch.int32, torch.int64)
FLAGS = (torch.bool, torch.uint8, torch.int8, torch.int16, *INTEGERS)
_SCHEMA = (
    "Tensor? query_start_loc=None, Tensor? cache_indices=None, Tensor? has_initial_state=None, "
    "Tensor? num_accepted_tokens=None, int pad_slot_id=-1"
)


def expect(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[Any],
    dtypes: Collection[torch.dtype],
    device: torch.device | None,
    *,
    optional: bool = False,
) -> None:
    """Check an argument. A string in `shape`, or a `device` of None, matches anything."""
    if tensor is None and optional:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    sizes = zip(shape, tensor.shape)
    if tensor.ndim != len(shape) or any(not isinstance(n, str) and n != m for n, m in sizes):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if device and tensor.device != device:
        raise ValueError(
            f"{name} must be on {device}, like the first argument, not on {tensor.device}"
        )


class Row(NamedTuple):
    """A row that is neither padding nor empty."""

    number: int
    start: int
    """Its first token among all tokens; 0 without `query_start_loc`."""
    length: int
    slots: list[int | None]
    """None for one that is padding, or outside the pool."""
    accepted: int
    has_state: bool


class Rows(NamedTuple):
    query_start_loc: Tensor | None = None
    cache_indices: Tensor | None = None
    has_initial_state: Tensor | None = None
    num_accepted_tokens: Tensor | None = None
    pad_slot_id: int = -1

    def count(self, batch: int) -> int:  # type: ignore[override]
        return batch if self.query_start_loc is None else self.query_start_loc.shape[0] - 1

    def check(self, batch: int, pool_name: str, pool: Tensor, snapshots: bool = False) -> None:
        if_given = functools.partial(expect, device=pool.device, optional=True)
        if_given("query_start_loc", self.query_start_loc, ["rows + 1"], INTEGERS)
        rows = self.count(batch)
        if rows < 0:
            raise ValueError("query_start_loc must have at least one entry")
        slots = [rows, "snapshots"] if snapshots else [rows]
        if_given("cache_indices", self.cache_indices, slots, INTEGERS)
        if_given("has_initial_state", self.has_initial_state, [rows], FLAGS)
        if_given("num_accepted_tokens", self.num_accepted_tokens, [rows], INTEGERS)
        if any(size > 1 and stride == 0 for size, stride in zip(pool.shape, pool.stride())):
            raise ValueError(f"{pool_name} is written in place, so it cannot be an expanded tensor")
        if self.cache_indices is None and pool.shape[0] < rows:
            raise ValueError(
                f"without cache_indices, {pool_name} needs a slot for each of the {rows} rows, "
                f"but it has {pool.shape[0]}"
            )

    def programs(self, batch: int) -> int:
        """The rows to launch. With `query_start_loc`, two more clear the tokens of no row."""
        return self.count(batch) + 2 * (self.query_start_loc is not None)

    def arguments(self, batch: int, tokens: int, slots: int) -> list[Any]:
        """The last run-time arguments of both kernels."""
        tensors = self[:4]
        strides = [0 if x is None else x.stride(0) for x in tensors]  # type: ignore[union-attr]
        return [*tensors, *strides, self.count(batch), tokens, slots, self.pad_slot_id]

    def on_host(self, batch: int, tokens: int, slots: int) -> Iterator[Row]:
        """Read the rows back from the device, for the PyTorch references."""
        starts, indices, has_state, accepted = (x if x is None else x.tolist() for x in self[:4])  # type: ignore[union-attr]
        for row in range(self.count(batch)):
            start, end = 0, tokens
            if starts is not None:
                start, end = (min(max(n, 0), tokens) for n in starts[row : row + 2])
            mine: list[int | None] = [row]
            if indices is not None:
                given = indices[row] if isinstance(indices[row], list) else [indices[row]]
                mine = [n if 0 <= n < slots and n != self.pad_slot_id else None for n in given]
            count = 1 if accepted is None else accepted[row]
            if end > start and count >= 1:
                yield Row(
                    row, start, end - start, mine, count, has_state is None or bool(has_state[row])
                )


def unalias_from_state(given: Any, rows: Rows) -> tuple[Any, Rows]:
    """The arguments, with a copy of each tensor that the update of `given.state` might change."""
    start = given.state.data_ptr()
    end = start + byte_length(given.state)

    def apart(x: Any) -> Any:
        overlaps = isinstance(x, Tensor) and start - byte_length(x) < x.data_ptr() < end
        return x.clone() if overlaps else x

    others = given._make(map(apart, given._replace(state=None)))
    return others._replace(state=given.state), Rows(*map(apart, rows))


def define_op(
    name: str,
    parameters: str,
    arguments: Any,
    check: Callable[[Any, Rows], None],
    request: Callable[[Any, Rows, Tensor], LaunchRequest],
    reference: Callable[[Any, Rows, Tensor], Tensor],
) -> Any:
    """Define an op that takes the `parameters` of the named tuple `arguments`, then the `Rows`."""
    count = len(arguments._fields)

    def checked(values: Sequence[Any]) -> tuple[Any, Rows]:
        given, rows = arguments(*values[:count]), Rows(*values[count:])
        check(given, rows)
        return given, rows

    def run(*values: Any) -> Tensor:
        given, rows = unalias_from_state(*checked(values))
        out: Tensor = given.new_output()
        if not (runs_kernels(out.device) and out.numel()):
            return reference(given, rows, out)
        mark_written([given.state])
        op.fallback.run(lambda *args: launch(request(*args)), reference, given, rows, out)
        return out

    schema = f"({parameters}, {_SCHEMA}) -> Tensor"
    op = define(name, schema, run, lambda *values: checked(values)[0].new_output())
    op.fallback = Fallback()
    return op
