"""The regions between the matrix products, from one token to a video's worth of them."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import regions
from benchmarks.cases import Region, weights
from benchmarks.networks import rand

ROWS = 1, 64, 4096, 32768
MAX_ELEMENTS = 2**27


def rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms(x, delta, weight):
    x = x + delta
    return x, rms(x, weight)


def add_library_rms(x, delta, weight):
    x = x + delta
    return x, F.rms_norm(x, weight.shape, weight, 1e-6)


def modulated(x, delta, embedding):
    gate, scale, shift = embedding.chunk(3, -1)
    x = x + gate * delta
    return x, F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


def affine(x, weight, bias):
    return (F.layer_norm(x, weight.shape, weight, bias),)


def swiglu(gate, up):
    return (F.silu(gate) * up,)


def gelu_into_cat(attention, hidden):
    return (torch.cat([attention, F.gelu(hidden, approximate="tanh")], -1),)


def two_norms(x, delta, first, second, gate, scale):
    x = x + gate * rms(delta, first)
    return x, rms(x, second) * scale


def _inputs(tensors, vectors, rows, width):
    return *(rand(1, rows, width) for _ in range(tensors)), *weights(vectors, width)


def _modulated(rows, width):
    return *_inputs(2, 0, rows, width), rand(1, 1, 3 * width)


def _cat(rows, width):
    return rand(1, rows, width // 5), rand(1, rows, width - width // 5)


FAMILIES = [
    ("add + RMSNorm", add_rms, partial(_inputs, 2, 1), (1024, 2560, 4096, 8192)),
    ("add + F.rms_norm", add_library_rms, partial(_inputs, 2, 1), (1024, 4096, 8192)),
    ("modulated LayerNorm", modulated, _modulated, (1152, 3072, 5120)),
    ("affine LayerNorm", affine, partial(_inputs, 1, 2), (768, 1280)),
    ("SwiGLU", swiglu, partial(_inputs, 2, 0), (3072, 14336)),
    ("GELU into cat", gelu_into_cat, _cat, (15360,)),
    ("two norms", two_norms, partial(_inputs, 2, 4), (3840,)),
]
REGIONS = [
    Region(f"{name} {rows}×{width}", partial(inputs, rows, width), function)
    for name, function, inputs, widths in FAMILIES
    for width in widths
    for rows in ROWS
    if rows * width <= MAX_ELEMENTS
]


def jobs():
    return [partial(regions.measure, region, ("fuserope",)) for region in REGIONS]
