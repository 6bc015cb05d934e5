"""Random inputs for the checks against eager. They never touch the user's random numbers."""

from __future__ import annotations

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from fuserope.conditions import MAX_ALIGNMENT, alignment
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints, span
from fuserope.ir.values import FLOAT8, toposort

_MAGNITUDE = 0.7853982  # one that needs all its bits

CANCELLING = -1
"""The seed for numbers of nearly one magnitude. Sums of them cancel, and leave their roundings."""
POSITIVE = -2
"""This seed and all below it give numbers between 0 and 1, which have roots and logarithms."""


def random_numbers(count: int, dtype: torch.dtype, generator: torch.Generator, seed: int) -> Tensor:
    if dtype in FLOAT8:
        return random_numbers(count, torch.float32, generator, seed).to(dtype)
    draw = torch.rand if seed <= POSITIVE else torch.randn
    data = draw(count, dtype=dtype, device=generator.device, generator=generator)
    if seed != CANCELLING:
        return data
    real = torch.view_as_real(data) if data.is_complex() else data
    real.copy_(real.sign() * _MAGNITUDE + real * 2**-19)
    return data


def noise_like(tensors: Sequence[Tensor], seed: int) -> list[Tensor]:
    """Random tensors with the strides and alignment of these. Integers and masks are copied.

    A call site takes the layout of its first call for granted, so no gap may close in a copy.
    """
    generator = torch.Generator(tensors[0].device).manual_seed(seed)

    def noise(x: Tensor) -> Tensor:
        shift, count = alignment(x) % MAX_ALIGNMENT // x.itemsize, max(span(x.shape, x.stride()), 0)
        if x.is_floating_point() or x.is_complex():
            data = random_numbers(count, x.dtype, generator, seed)
        else:
            data = x.as_strided([count], [1])
        return x.new_empty(shift + count)[shift:].copy_(data).as_strided(x.shape, x.stride())

    return list(map(noise, tensors))


def random_inputs(
    plan: Plan,
    hints: Hints,
    device: torch.device,
    seed: int = 0,
    misaligned: Set[int] = frozenset(),
) -> list[Tensor]:
    """The `misaligned` inputs start one element into their memory."""
    generator = torch.Generator(device).manual_seed(seed)
    indices = (
        (source.attrs.slot, hints.of(value.args[0].shape[value.attrs.dim]))
        for value in plan.values
        if value.op == "take"
        for source in toposort(value.args[1:])
        if source.op == "input"
    )
    limits = dict(sorted(indices, reverse=True))  # the least for each
    tensors = []
    for slot, layout in enumerate(plan.inputs):
        shape, strides, dtype = layout.resolved(hints)
        count = max(span(shape, strides), 0)
        if dtype.is_floating_point or dtype.is_complex:
            data = random_numbers(count, dtype, generator, seed)
        elif slot not in limits:  # few values meet in comparisons, and many are rounded in casts
            low, high = (0, 2) if dtype == torch.bool else (-5000, 5000) if seed % 2 else (-1, 3)
            data = torch.randint(low, high, (count,), device=device, generator=generator).to(dtype)
        else:  # valid indices, and distinct ones while they can be
            limit = limits[slot]
            data = torch.randperm(max(count, limit), device=device, generator=generator)
            data = (data[:count] % limit).to(dtype)
        if slot in misaligned:
            data = data.new_empty(count + 1)[1:].copy_(data)
        tensors.append(data.as_strided(shape, strides))
    return tensors
