"""How much of a state one program takes. Chosen by rule, so that no start pays for tuning."""

from __future__ import annotations

from typing import NamedTuple

from fuserope.ir.sizes import next_power_of_two


class StepTile(NamedTuple):
    values: int
    """Columns of a state, or channels of a convolution. A tile always spans all keys."""
    warps: int


def state_tile(heads: int, keys: int, values: int) -> StepTile:
    """Narrow while the batch has too few `heads` to fill a GPU, and then long rows of memory."""
    keys, values = next_power_of_two(keys), next_power_of_two(values)
    wanted = 16 if heads * values < 2**15 else 32 if heads * values < 2**17 else 64
    width = min(values, wanted, max(8192 // keys, 4))
    return StepTile(width, min(max(keys * width // 2048, 1), 8))


def channel_tile(channels: int) -> StepTile:
    """Two channels for each thread: their windows of four 16-bit columns are one 16-byte access."""
    width = min(next_power_of_two(channels), 256)
    return StepTile(width, max(width // 64, 1))
