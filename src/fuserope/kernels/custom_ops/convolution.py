"""A convolution of channels-last operands with the bits that contiguous ones give.

cuDNN transposes contiguous operands in and out, and then mostly runs the same kernel. But it picks
that by shape, so each shape is checked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuserope import conditions
from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions, layout
from fuserope.ir.sizes import dense_strides
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops.library import define
from fuserope.kernels.exact.samples import CANCELLING, noise_like
from fuserope.kernels.exact.verify import known_verdict, verify

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=CHANNELS_LAST[x.dim()])


def keeps_its_bits(operands: Sequence[Tensor], settings: Sequence[Any], relaid: bool) -> bool:
    """Whether the bias may be added afterwards, and with `relaid`, the operands be channels-last.

    `operands` are the input, the weight and any bias, in the layouts that eager has.
    """

    def as_eager(given: list[Tensor]) -> list[Tensor]:
        x, weight, bias = *given[:2], given[2] if given[2:] else None
        return [torch.convolution(x, weight, bias, *settings).flatten()]

    def in_parts(given: list[Tensor]) -> list[Tensor]:
        x, weight = map(channels_last, given[:2]) if relaid else given[:2]
        y = torch.convolution(x, weight, None, *settings)
        return [(y + given[2].view(-1, *(1 for _ in y.shape[2:])) if given[2:] else y).flatten()]

    def draw(seed: int) -> list[Tensor]:
        x, *others = noise_like(operands, seed)
        if seed == CANCELLING:  # a kernel that pads with zeros turns an infinity into NaNs
            x[:1, -1].movedim(0, -1)[tuple(size // 2 for size in x.shape[2:])] = torch.inf
        return [x, *others]

    assumed = Conditions.now(("convolution", repr(settings), relaid), operands[0].device, *operands)
    timed = torch.backends.cudnn.benchmark  # each process then picks its kernels anew
    if is_capturing():
        return known_verdict(assumed, not timed) == ""
    return not verify(assumed, in_parts, as_eager, draw, persist=not timed)


_exact_shapes: LruCache[bool] = LruCache(1024)


def _run(x: Tensor, weight: Tensor, bias: None, *settings: Any) -> Tensor:
    """Convolve channels-last if that is exact for these sizes, unknown when compiling."""
    key = layout(x), layout(weight), repr(settings), repr(conditions.settings(x.device))
    if (exact := _exact_shapes.get(key)) is None:
        contiguous = [y.as_strided(y.shape, dense_strides(tuple(y.shape))) for y in (x, weight)]
        exact = keeps_its_bits(contiguous, settings, relaid=True)
        if not is_capturing():
            _exact_shapes.put(key, exact)
    if not exact:
        x, weight = (y.clone(memory_format=torch.contiguous_format) for y in (x, weight))
    return channels_last(torch.convolution(x, weight, bias, *settings))


checked_convolution = define(
    "convolution",
    "(Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
    "bool transposed, int[] output_padding, int groups) -> Tensor",
    _run,
    lambda *args: channels_last(torch.convolution(*args)),
    torch.Tag.needs_exact_strides,
)
