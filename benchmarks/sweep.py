"""Eight kinds of region at six lengths. Head size, dtype and shape mode rotate through them."""

from functools import partial

import torch
import torch.nn.functional as F

from benchmarks import cases, regions
from benchmarks.cases import Region, half_tables, qk, rope_halves, weights
from benchmarks.networks import rand

TOKENS = (1, 16, 256, 2048, 16384, 131072)
HEAD_SIZES = (64, 72, 80, 96, 128, 256)
DTYPES = (torch.bfloat16, torch.float16)


def partial_rotary(q, k, cos, sin):
    def rope(x):
        turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        return torch.cat([rope_halves(turned, cos, sin), rest.transpose(1, 2)], -1)

    return rope(q), rope(k)


def mla(q, k_plain, k_turned, cos, sin):
    plain = k_plain.shape[-1]
    q_turned, k_turned = cases.llama(q[..., plain:], k_turned, cos, sin)
    shared = k_turned.expand(-1, k_plain.shape[2], -1, -1)
    return (
        torch.cat([q[..., :plain].transpose(1, 2), q_turned], -1),
        torch.cat([k_plain.transpose(1, 2), shared], -1),
    )


def layer_norm(q, k, cos, sin, wq, bq, wk, bk):
    width = q.shape[-1:]
    return cases.llama(F.layer_norm(q, width, wq, bq), F.layer_norm(k, width, wk, bk), cos, sin)


def cache_write(q, k, cos, sin, positions, cache):
    q, k = cases.llama(q, k, cos, sin)
    cache.index_copy_(2, positions, k)
    return (q,)


KINDS = {
    "gqa": Region("", None, cases.llama, others=cases.LIGER_HALVES),
    "gqa + rms": Region("", None, cases.qwen3, others=cases.LIGER_HALVES),
    "pairs + rms": Region("", None, cases.longcat_single, others=cases.LIGER_PAIRS),
    "complex": Region("", None, cases.moonvit, others=cases.LIGER_COMPLEX),
    "partial": Region("", None, partial_rotary),
    "mla": Region("", None, mla),
    "layer norm": Region("", None, layer_norm),
    "cache write": Region("", None, cache_write, unread=(5,), written=cases.bytes_of(1)),
}


def _tensors(kind, tokens, heads, dim, dtype):
    grouped, equal = partial(qk, tokens, heads, heads // 4), partial(qk, tokens, heads, heads)
    match kind:
        case "gqa":
            return *grouped(dim, dtype), *half_tables(tokens, dim, dtype)
        case "gqa + rms":
            return *_tensors("gqa", tokens, heads, dim, dtype), *weights(2, dim, dtype)
        case "pairs + rms":
            return *equal(dim, dtype), *cases.pair_tables(tokens, dim), *weights(2, dim, dtype)
        case "complex":
            return *equal(dim, dtype), cases.phases(tokens, dim)
        case "partial":
            return *grouped(dim, dtype), *half_tables(tokens, dim // 2, dtype)
        case "mla":
            shapes = (heads, dim + 64), (heads, dim), (1, 64)
            parts = [rand(1, tokens, *shape, dtype=dtype) for shape in shapes]
            return *parts, *half_tables(tokens, 64, dtype)
        case "layer norm":
            return *equal(dim, dtype), *half_tables(tokens, dim, dtype), *weights(4, dim, dtype)
    cache = rand(1, heads // 4, tokens + 64, dim, dtype=dtype)
    return *_tensors("gqa", tokens, heads, dim, dtype), torch.arange(tokens) + 7, cache


def inputs(kind, tokens, dim, dtype, dynamic):
    """The longest sequences have fewer heads, so that all workers fit on one card."""
    heads = 32 if tokens * dim <= 2**20 else 16 if tokens * dim <= 2**22 else 4
    tensors = _tensors(kind, tokens, heads, dim, dtype)
    if dynamic:
        with torch.device("meta"):
            longer = _tensors(kind, tokens + 1, heads, dim, dtype)
        for x, other in zip(tensors, longer):
            for axis in (axis for axis in range(x.ndim) if x.shape[axis] != other.shape[axis]):
                torch._dynamo.maybe_mark_dynamic(x, axis)
    return tensors


def sweep():
    for row, (kind, region) in enumerate(KINDS.items()):
        for column, tokens in enumerate(TOKENS):
            dim, dtype = HEAD_SIZES[(row + column) % 6], DTYPES[(row // 2 + column) % 2]
            dynamic = tokens > 1 and (row + column // 2) % 2 == 1
            name = f"{kind}, {tokens}x{dim}, {str(dtype)[6:]}, {'dynamic' if dynamic else 'static'}"
            make = partial(inputs, kind, tokens, dim, dtype, dynamic)
            yield region._replace(name=name, inputs=make)


def jobs():
    names = ("inductor", "inductor tuned", "fuserope")
    return [partial(regions.measure, region, names) for region in sweep()]
