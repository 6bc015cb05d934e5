"""Ways to write a rotation, a norm and an extent, and a seeded composer of whole programs."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange


def doubled(table):
    return torch.cat((table, table), -1)


def interleaved(table):
    return table.repeat_interleave(2, -1)


# Each takes x[..., D], and cos and sin of shape [..., D / 2].


def rotate_half(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * doubled(cos) + torch.cat((-hi, lo), -1) * doubled(sin)


def inverse(x, cos, sin):
    half = x.shape[-1] // 2
    return doubled(cos) * x - doubled(sin) * torch.cat((-x[..., half:], x[..., :half]), -1)


def adjacent(x, cos, sin):
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return x * interleaved(cos) + turned * interleaved(sin)


def two_line_halves(x, cos, sin):
    lo, hi = x.split(x.shape[-1] // 2, -1)
    return torch.cat((lo * cos - hi * sin, hi * cos + lo * sin), -1)


def two_line_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def deinterleaved(x, cos, sin):
    return rotate_half(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2), cos, sin)


def assigned(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    out[..., 1::2] = x[..., 0::2] * sin + x[..., 1::2] * cos
    return out


def accumulated(x, cos, sin):
    half = x.shape[-1] // 2
    out = x * doubled(cos)
    out[..., :half] -= x[..., half:] * sin
    out[..., half:] += x[..., :half] * sin
    return out


def addcmul(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    out = x * doubled(cos)
    out[..., : lo.shape[-1]].addcmul_(hi, -sin)
    out[..., lo.shape[-1] :].addcmul_(lo, sin)
    return out


def rolled(x, cos, sin):
    return x * doubled(cos) + x.roll(x.shape[-1] // 2, -1) * torch.cat((-sin, sin), -1)


def flipped(x, cos, sin):
    swapped = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
    return x * interleaved(cos) + swapped * torch.stack((-sin, sin), -1).flatten(-2)


def gathered(x, cos, sin):
    slot = torch.arange(x.shape[-1], device=x.device)
    return x * interleaved(cos) + x[..., slot ^ 1] * (interleaved(sin) * (slot % 2 * 2 - 1))


def masked(x, cos, sin):
    half = x.shape[-1] // 2
    first = torch.arange(2 * half, device=x.device) < half
    other = x.roll(half, -1)
    return x * doubled(cos) + torch.where(first, -other, other) * doubled(sin)


def with_einops(x, cos, sin):
    even, odd = rearrange(x, "... (d r) -> ... d r", r=2).unbind(-1)
    turned = rearrange(torch.stack((-odd, even), -1), "... d r -> ... (d r)")
    return x * interleaved(cos) + turned * interleaved(sin)


def _matrices(cos, sin):
    return torch.stack((cos, -sin, sin, cos), -1).unflatten(-1, (2, 2))


def matrix_columns(x, cos, sin):
    turn, pairs = _matrices(cos, sin), x.unflatten(-1, (-1, 1, 2))
    return (turn[..., 0] * pairs[..., 0] + turn[..., 1] * pairs[..., 1]).flatten(-2)


def matrix_sum(x, cos, sin):
    return (_matrices(cos, sin) * x.unflatten(-1, (-1, 1, 2))).sum(-1).flatten(-2)


def matrix_einsum(x, cos, sin):
    turn = _matrices(cos, sin).to(x.dtype)
    return torch.einsum("...ij,...j->...i", turn, x.unflatten(-1, (-1, 2))).flatten(-2)


def complex_product(x, cos, sin):
    z = torch.view_as_complex(x.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(z * torch.complex(cos.float(), sin.float())).flatten(-2)


def complex_conjugate(x, cos, sin):
    z = torch.complex(*x.double().chunk(2, -1)) * torch.complex(cos.double(), sin.double()).conj()
    return torch.cat((z.real, z.imag), -1)


def padded(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    turned = F.pad(-hi, (0, lo.shape[-1])) + F.pad(lo, (lo.shape[-1], 0))
    return x * doubled(cos) + turned * doubled(sin)


def from_zero(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return sum([x * doubled(cos), torch.cat((0 - hi, lo), -1) * doubled(sin)])


def taken_along(x, cos, sin):
    partner = (torch.arange(x.shape[-1], device=x.device) ^ 1).view(1, 1, 1, -1)
    swapped = torch.take_along_dim(x, partner, -1)
    return x * interleaved(cos) + swapped * torch.stack((-sin, sin), -1).flatten(-2)


def scattered(x, cos, sin):
    swapped = torch.empty_like(x)
    swapped[..., torch.arange(x.shape[-1], device=x.device).roll(x.shape[-1] // 2)] = x
    return x * doubled(cos) + swapped * torch.cat((-sin, sin), -1)


def imaginary_unit(x, cos, sin):
    lo, hi = x.float().chunk(2, -1)
    z = (lo + 1j * hi) * (cos.float() + 1j * sin.float())
    return torch.cat((z.real, z.imag), -1)


def windows(x, cos, sin):
    """Its views stay outside, so it takes no norm in."""
    shape, strides = (*x.shape[:-1], x.shape[-1] // 2), (*x.stride()[:-1], 2)
    even, odd = (x.as_strided(shape, strides, start) for start in (0, 1))
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


ROTATIONS = [
    rotate_half, inverse, adjacent, two_line_halves, two_line_pairs, deinterleaved, assigned,
    accumulated, addcmul, rolled, flipped, gathered, masked, with_einops, matrix_columns,
    matrix_sum, matrix_einsum, complex_product, complex_conjugate, padded, from_zero, taken_along,
    scattered, imaginary_unit,
]  # fmt: skip


def uneven_cut(x, cos, sin):
    return x * doubled(cos) + torch.cat((-x[..., 1:], x[..., :1]), -1) * doubled(sin)


def unswapped(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * doubled(cos) + torch.cat((-lo, hi), -1) * doubled(sin)


def squashed(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * doubled(cos) + torch.cat((-hi, lo), -1).tanh() * doubled(sin)


NEAR_MISSES = [uneven_cut, unswapped, squashed]


# Each takes x[..., D] and a weight of shape [D].


def library_rms(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


def round_then_weigh(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def one_plus_weight(x, w):
    wide = x.float()
    scaled = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)
    return (scaled * (1 + w.float())).type_as(x)


def in_own_precision(x, w):
    return x / ((x * x).mean(-1, keepdim=True) + 1e-3).sqrt()


def sum_of_squares(x, w):
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + 1e-3) * w


def l2(x, w):
    return F.normalize(x, dim=-1)


def layer_norm(x, w):
    return F.layer_norm(x, w.shape, w, w * 0.5)


def layer_norm_by_hand(x, w):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return (centred * (centred.pow(2).mean(-1, keepdim=True) + 1e-5).pow(-0.5) * w).to(x.dtype)


def by_var_mean(x, w):
    variance, mean = torch.var_mean(x.float(), -1, keepdim=True)
    return ((x - mean) * torch.rsqrt(variance + 1e-5)).type_as(x) * w


def clipped(x, w):
    size = torch.maximum(x.abs().mean(-1, keepdim=True), w[:1].abs())
    return (x / size).clamp(-2, 2)


NORMS = [
    library_rms, round_then_weigh, one_plus_weight, in_own_precision, sum_of_squares, l2,
    layer_norm, layer_norm_by_hand, by_var_mean, clipped,
]  # fmt: skip


# Each applies `turn` to part of x[batch, heads, tokens, D]. The tables are cut to fit.


def everything(turn, x, cos, sin):
    return turn(x, cos, sin)


def leading_channels(turn, x, cos, sin):
    n = max(x.shape[-1] // 8, 2)
    turned = turn(x[..., : 2 * n], cos[..., :n], sin[..., :n]).to(x.dtype)
    return torch.cat((turned, x[..., 2 * n :]), -1)


def trailing_channels_in_place(turn, x, cos, sin):
    n, x = max(x.shape[-1] // 4, 2), x.clone()
    x[..., -2 * n :] = turn(x[..., -2 * n :], cos[..., :n], sin[..., :n])
    return x


def later_tokens(turn, x, cos, sin):
    turned = turn(x[:, :, 1:], cos[..., 1:, :], sin[..., 1:, :]).type_as(x)
    return torch.cat((x[:, :, :1], turned), 2)


def axial(turn, x, cos, sin):
    chunks = zip(x.chunk(2, -1), cos.chunk(2, -1), sin.chunk(2, -1))
    return torch.cat([turn(*chunk) for chunk in chunks], -1)


EXTENTS = [
    everything,
    everything,
    leading_channels,
    trailing_channels_in_place,
    later_tokens,
    axial,
]


def _heads(layout, shape, dtype, device):
    b, h, s, d = shape
    if layout == "packed":
        return torch.randn(b, s, 3, h, d).to(device, dtype)[:, :, 1].transpose(1, 2)
    if layout == "transposed":
        return torch.randn(b, s, h, d).to(device, dtype).transpose(1, 2)
    if layout == "spaced":
        return torch.randn(b, h, s, 2 * d).to(device, dtype)[..., ::2]
    return torch.randn(shape).to(device, dtype)


@dataclass
class Program:
    function: object
    args: tuple
    rotates: bool
    description: str


def compose(seed, device):
    """A random program on Q and K. Equal seeds give equal programs."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    turn = rng.choice(ROTATIONS if rng.random() < 0.85 else NEAR_MISSES)
    extent, norm = rng.choice(EXTENTS), rng.choice([None, None, *NORMS])
    norm_last, scale = rng.random() < 0.25, rng.choice([None, None, 0.3])
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    layout = rng.choice(["contiguous", "transposed", "packed", "spaced"])
    b, h, s, d = (
        rng.randint(1, 2),
        rng.randint(1, 3),
        rng.randint(3, 5),
        rng.choice([8, 24, 64, 72]),
    )
    table_shape = rng.choice([(s, d // 2), (b, 1, s, d // 2), (1, 1, s, d // 2)])
    table_dtype = rng.choice([dtype, torch.float32])

    def one(x, w, cos, sin):
        x = norm(x, w) if norm and not norm_last else x
        x = extent(turn, x, cos, sin).to(dtype)
        return norm(x, w) if norm and norm_last else x

    def function(q, k, w, cos, sin):
        q, k = one(q, w, cos, sin), one(k, w, cos, sin)
        return q * scale if scale else q, k

    q, k = (_heads(layout, (b, n, s, d), dtype, device) for n in (h * rng.randint(1, 2), h))
    tables = (torch.randn(table_shape).to(device, table_dtype) for _ in range(2))
    args = q, k, torch.randn(d).to(device, dtype), *tables
    names = [part.__name__ for part in (turn, extent, norm) if part]
    traits = [*names, norm_last, scale, dtype, table_dtype, layout, q.shape, table_shape]
    return Program(function, args, turn in ROTATIONS, " ".join(map(str, traits)))
