"""Random inputs for a plan, and the comparison of results, for the checks at compile time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints, span
from fuserope.ir.values import in_order
from fuserope.kernels.reference import as_returned


def random_inputs(plan: Plan, hints: Hints, device: torch.device, seed: int = 0) -> list[Tensor]:
    """The same for the same seed. The user's random number generators are not touched."""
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
        shape, strides, dtype = as_returned(layout, hints)
        count = max(span(shape, strides), 0)
        if dtype.is_floating_point or dtype.is_complex:
            data = torch.randn(count, dtype=dtype, device=device, generator=generator)
        else:  # valid indices, and distinct ones while they can be
            limit = limits.get(slot, 3)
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
        if tolerance:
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
    return max(max(torch.finfo(dtype).eps for dtype in floats) * 4, 1e-5)
