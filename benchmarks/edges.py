"""Unusual regions, among them those that `InductorPass` leaves to Inductor.

The default leaves none, so that contender shows what our kernels would have taken.
"""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import regions
from benchmarks.cases import (
    Region,
    half_tables,
    llama,
    longcat_rope,
    pair_tables,
    qk,
    qwen3,
    rand,
    weights,
)
from benchmarks.timing import WITH_INDUCTOR

TOKENS = 4096


def plain(dim=128, k_heads=4, dtype=torch.bfloat16, tokens=TOKENS):
    return *qk(tokens, 16, k_heads, dim, dtype), *half_tables(tokens, dim, dtype)


def channels_first(tables, norms=0):
    q, k = rand(2, 1, 16, 128, TOKENS).permute(0, 1, 4, 2, 3)
    return q, k, *tables(TOKENS), *weights(norms)


def misaligned():
    return *rand(2, 1, TOKENS, 16, 129)[..., 1:], *half_tables(TOKENS)


def with_wide_weights():
    return *plain(k_heads=16), *weights(2, 16 * 128)


def elu_after(*args):
    return [F.elu(x) + 1 for x in llama(*args)]


def relu_before(q, k, *tables):
    return llama(q.relu(), k.relu(), *tables)


def dot_product(*args):
    return [torch.mul(*llama(*args)).sum(-1)]


def repeated_keys(*args):
    q, k = llama(*args)
    return q, k.repeat_interleave(4, 1)


def wide_layer_norm(q, k, cos, sin, *w):
    q, k = (F.layer_norm(x.flatten(2), y.shape, y).view_as(x) for x, y in zip((q, k), w))
    return llama(q, k, cos, sin)


EDGES = [
    Region("float32", partial(plain, dtype=torch.float32), llama),
    Region("float64", partial(plain, dtype=torch.float64), llama),
    *(Region(f"heads of {n}", partial(plain, n, 16, tokens=8192), llama) for n in (8, 20, 42, 100)),
    Region("misaligned", misaligned, llama),
    Region("repeated keys", plain, repeated_keys),
    Region("layer norm over all heads", with_wide_weights, wide_layer_norm),
    Region("channels first, halves", partial(channels_first, half_tables), llama),
    Region("channels first, pairs", partial(channels_first, pair_tables), longcat_rope),
    Region("channels first, rms", partial(channels_first, half_tables, 2), qwen3),
    Region("elu after", plain, elu_after),
    Region("relu before", plain, relu_before),
    Region("dot product after", partial(plain, k_heads=16), dot_product),
]


def jobs():
    names = ("inductor", "fuserope", WITH_INDUCTOR)
    return [partial(regions.measure, region, names) for region in EDGES]
