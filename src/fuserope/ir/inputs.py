"""What a rewrite has assumed of its graph's inputs, for `runtime.guard` to check."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class InputMemory:
    """The memory of one tensor that a graph takes."""

    position: int
    """Among the graph's arguments."""
    part: int | None
    """For a wrapper such as a DTensor, the place among its inner tensors."""
    storage: int
    """Equal for inputs that shared memory while tracing. The rewrite has allowed for those."""
    written: bool
    length: int | None
    """In bytes. None if it depends on dynamic sizes."""
