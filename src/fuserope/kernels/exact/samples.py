"""Random inputs for a plan, and the comparison of results, for the checks at compile time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints, span
from fuserope.ir.values import FLOAT8, in_order
from fuserope.kernels.target import interpreting

ENOUGH_NARROWED = 2**19
"""One wrong float32 rounding changes about one 16-bit result in 50,000."""
ENOUGH = 2**12
MAX_DRAWS = 256
MAX_ELEMENTS = 2**23
"""Of all draws together: a small result beside a large one must not multiply the large one."""
_MAGNITUDE = 0.7853982  # one that needs all its bits

Run = Callable[[list[Tensor]], Sequence[Tensor]]
Draw = Callable[[int], list[Tensor]]
"""Gives the same inputs for the same seed, and never touches the user's random numbers."""
CANCELLING = -1
"""The seed for numbers of nearly one magnitude. Sums of them cancel, and leave their roundings."""


def compare(ours: Run, theirs: Run, draw: Draw, narrows: bool, tolerance: float = 0) -> str | None:
    """How the two differ, or None. Both return all the tensors that they make or write.

    Bits are compared on as many draws as it takes to see one wrong rounding, however few tokens
    were traced. `narrows` says that results are rounded to 16 bits from a wider type.
    """
    got, want = ours(draw(0)), theirs(draw(0))
    if (problem := difference(got, want, tolerance)) or tolerance:
        return problem
    sizes = [max(x.numel(), 1) for x in want] or [1]
    draws = -(-(ENOUGH_NARROWED if narrows else ENOUGH) // min(sizes))
    draws = min(draws, MAX_DRAWS, -(-MAX_ELEMENTS // sum(sizes)))
    # The interpreter is slow, and has no compiler that could change a rounding.
    seeds = [CANCELLING, *range(1, 1 if interpreting() else draws)]
    del got, want
    results = [[run(draw(seed)) for seed in seeds] for run in (ours, theirs)]
    with autocast_off():
        got, want = ([torch.stack(x) for x in zip(*side)] for side in results)
    return difference(got, want)


def random_numbers(count: int, dtype: torch.dtype, generator: torch.Generator, seed: int) -> Tensor:
    if dtype in FLOAT8:
        return random_numbers(count, torch.float32, generator, seed).to(dtype)
    data = torch.randn(count, dtype=dtype, device=generator.device, generator=generator)
    if seed != CANCELLING:
        return data
    real = torch.view_as_real(data) if data.is_complex() else data
    real.copy_(real.sign() * _MAGNITUDE + real * 2**-19)
    return data


def noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """With the strides and the alignment of `x`. Integers and masks stay as they are."""
    if not (x.is_floating_point() or x.is_complex()):
        return x
    shift = x.data_ptr() % 16 // x.itemsize
    data = random_numbers(shift + max(span(x.shape, x.stride()), 0), x.dtype, generator, 0)
    return data.as_strided(x.shape, x.stride(), shift)


def random_inputs(plan: Plan, hints: Hints, device: torch.device, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    limits = {
        source.attrs[0]: hints.of(value.args[0].shape[value.attrs[0]])
        for value in plan.values
        if value.op == "take"
        for source in in_order(value.args[1:])
        if source.op == "input"
    }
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
        tensors.append(data.as_strided(shape, strides))
    return tensors


def difference(got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float = 0) -> str | None:
    """How the results differ, or None. `tolerance` is relative; 0 asks for the same bits."""
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"result {number} is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
        if any(size > 1 and x != y for size, x, y in zip(a.shape, a.stride(), b.stride())):
            return f"result {number} has strides {a.stride()}, not {b.stride()}"
        a, b = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in (a, b))
        a, b = (x.float() if x.dtype in FLOAT8 else x for x in (a, b))
        if tolerance and a.is_floating_point():
            a, b = (x.nan_to_num(0, 0, 0) for x in (a, b))
            size = float(torch.linalg.vector_norm(b, dtype=torch.float64))
            error = float(torch.linalg.vector_norm(a - b, dtype=torch.float64))
            if not error <= tolerance * size:
                return f"result {number} is off by {error / (size or 1):.1e} of its norm"
        elif count := int(
            (((a != b) | (a.signbit() != b.signbit())) & ~(a.isnan() & b.isnan())).sum()
        ):
            return f"{count} of the {b.numel()} elements of result {number} differ"
    return None


def tolerance(plan: Plan) -> float:
    """Far above what another order of summation costs, and far below any wrong element."""
    floats = [value.dtype for value in plan.values if value.dtype.is_floating_point]
    if any(value.op in ("matmul", "depthwise") for value in plan.values):
        floats.append(torch.float16)  # eager may use TF32, which has that precision
    return max([1e-5, *(4 * torch.finfo(dtype).eps for dtype in floats)])


def narrows(plan: Plan) -> bool:
    sizes = {value.dtype.itemsize for value in plan.values}
    return 2 in sizes and len(sizes) > 1
