"""Functions of a 16-bit number as tables that ATen fills."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fuserope.compat.dispatch import autocast_off, real_execution
from fuserope.ir.primitives import formulas, images
from fuserope.ir.values import Value
from fuserope.kernels.lower import TABLE_SHAPE


def fits_a_table(value: Value) -> bool:
    """Whether this library op has one 16-bit tensor, and otherwise only fixed numbers."""
    x, *rest = value.args
    narrow = x.dtype == value.dtype and x.dtype.itemsize == 2
    pointwise = value.op not in (*formulas.REDUCTIONS, *images.ENTRIES)
    return narrow and pointwise and all(n.op == "number" for n in rest)


def every_pattern(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(*TABLE_SHAPE, device=device).to(torch.int16).view(dtype)


def table_of(value: Value, device: torch.device) -> Tensor:
    return _table(value.op, value.args[1:], value.dtype, device)


@functools.cache  # never dropped, because a CUDA graph may hold its address
def _table(op: str, numbers: tuple[Value, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with real_execution(), autocast_off():
        x = every_pattern(dtype, device)
        table = formulas.ENTRIES[op].reference(
            dtype, x, *(number.attrs.number for number in numbers)
        )
        return table.cpu().to(device)  # the copy waits, so that any stream may read it
