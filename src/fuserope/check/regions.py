"""One small model for each kind of region. Each maker takes the number of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

HEADS, CHANNELS, WIDTH = 16, 128, 3072


class Sample(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]
    shapes: Callable[[int], list[tuple[int, ...]]]
    written: int = 0
    """How many of the last arguments it reads and writes in place, in float32."""
    classes: bool = False
    """Whether a last argument follows, with an index into each row of the first."""
    timed: bool = True
    """False where arithmetic, not memory, bounds its time."""


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    upcast = x.float()
    return weight * (upcast * torch.rsqrt(upcast.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rope(q: Tensor, k: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def turn(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    return turn(_rms(q, weight)), turn(_rms(k, weight))


def _complex_rope(x: Tensor, table: Tensor) -> tuple[Tensor]:
    pairs, turns = (torch.view_as_complex(t.float().unflatten(-1, (-1, 2))) for t in (x, table))
    return (torch.view_as_real(pairs * turns).flatten(-2).type_as(x),)


def _add_rms(x: Tensor, delta: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (x := x + delta), _rms(x, weight)


def _modulated(x: Tensor, delta: Tensor, embedding: Tensor) -> tuple[Tensor, ...]:
    gate, scale, shift = embedding.chunk(3)
    return (x := x + gate * delta), F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def _delta(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, state: Tensor) -> tuple[Tensor]:
    q, k = q.float()[..., None], k.float()[..., None]
    decayed = state * gate.float().exp()[..., None, None]
    new = decayed + k * (v.float() - (decayed * k).sum(-2))[..., None, :]
    state.copy_(new)
    return ((new * q).sum(-2).to(v.dtype),)


def _convolution(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor]:
    window = torch.cat([state, x.float()], -1)
    state.copy_(window[..., 1:])
    return (F.silu(F.conv1d(window, weight.float(), groups=len(weight))).to(x.dtype),)


def _attention_weights(scores: Tensor, mask: Tensor) -> tuple[Tensor]:
    masked = (scores * 0.125).masked_fill(mask > 1, -torch.inf)
    return (masked.softmax(-1, dtype=torch.float32).to(scores.dtype),)


def _log_probs(logits: Tensor, classes: Tensor) -> tuple[Tensor]:
    capped = torch.tanh(logits.float() / 30) * 30
    return (capped.log_softmax(-1).gather(-1, classes[:, None]),)


def _loss(logits: Tensor, classes: Tensor) -> tuple[Tensor]:
    return (F.cross_entropy(logits.float(), classes, ignore_index=0),)


def _greedy(logits: Tensor) -> tuple[Tensor, ...]:
    scaled = logits.float() / 0.7
    return scaled.logsumexp(-1), *scaled.max(-1)


def _softmax_backward(gradient: Tensor, weights: Tensor) -> tuple[Tensor]:
    slope = torch.ops.aten._softmax_backward_data(gradient, weights, -1, weights.dtype)
    return (slope * 0.125,)


def _group_norm(x: Tensor, time: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
    return (F.silu(F.group_norm(x + time[:, None, None], 32, weight, bias, 1e-6)),)


def _pooled(x: Tensor, mean: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
    normed = F.batch_norm(x, mean, weight * weight, weight, bias)
    return (F.max_pool2d(normed.relu(), 3, 2, 1),)


def _channel_norm(x: Tensor, weight: Tensor) -> tuple[Tensor]:
    return (F.silu(F.normalize(x, dim=1) * weight[:, None, None]),)


def _resampled(x: Tensor, delta: Tensor) -> tuple[Tensor]:
    return (F.pad(F.interpolate(x + delta, scale_factor=2.0), (0, 1, 0, 1)),)


def _residual_block(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor]:
    return (F.silu(x + F.conv2d(F.silu(x), weight, bias, padding=1)),)


def _projections(
    x: Tensor, weight: Tensor, gate: Tensor, up: Tensor, bias: Tensor
) -> tuple[Tensor]:
    normed = _rms(x, weight)
    return (F.silu(F.linear(normed, gate)) * F.linear(normed, up, bias),)


def _decode_attention(q: Tensor, k: Tensor, v: Tensor, padding: Tensor) -> tuple[Tensor]:
    filled = torch.arange(k.shape[2], device=k.device) < k.shape[2] - 7
    return (F.scaled_dot_product_attention(q, k, v, filled & (padding < 2)),)


def _logits(tokens: int) -> Any:
    return [(tokens // 4, 8 * tokens)]


def _image(tokens: int) -> Any:
    return 2, CHANNELS, tokens // 16, tokens // 16


def _heads(tokens: int) -> Any:
    return tokens, HEADS, CHANNELS


SAMPLES = {
    "norm and RoPE": Sample(
        _rope, lambda n: [_heads(n), _heads(n), (CHANNELS,), (n, 1, CHANNELS), (n, 1, CHANNELS)]
    ),
    "complex RoPE": Sample(_complex_rope, lambda n: [_heads(n), (n, 1, CHANNELS)]),
    "add and RMSNorm": Sample(_add_rms, lambda n: [(n, WIDTH), (n, WIDTH), (WIDTH,)]),
    "modulated LayerNorm": Sample(_modulated, lambda n: [(n, WIDTH), (n, WIDTH), (3 * WIDTH,)]),
    "SwiGLU": Sample(lambda gate, up: (F.silu(gate) * up,), lambda n: [(n, WIDTH)] * 2),
    "GELU into cat": Sample(
        lambda a, x: (torch.cat([a, F.gelu(x, approximate="tanh")], -1),),
        lambda n: [(n, WIDTH)] * 2,
    ),
    "gated delta step": Sample(
        _delta,
        lambda n: [*[_heads(n // 64)] * 3, (n // 64, HEADS), (*_heads(n // 64), CHANNELS)],
        1,
    ),
    "convolution step": Sample(
        _convolution, lambda n: [(n // 16, WIDTH, 1), (WIDTH, 1, 4), (n // 16, WIDTH, 3)], 1
    ),
    "products of one row": Sample(
        _projections, lambda n: [(1, n), (n,), (WIDTH, n), (WIDTH, n), (WIDTH,)]
    ),
    "decode attention": Sample(
        _decode_attention,
        lambda n: [(4, HEADS, 2, CHANNELS), *[(4, HEADS, n // 4, CHANNELS)] * 2, (4, 1, 1, n // 4)],
    ),
    "masked softmax": Sample(_attention_weights, lambda n: [(HEADS, n // 4, n // 4), (n // 4,)]),
    "softmax backward": Sample(_softmax_backward, lambda n: [(n, WIDTH)] * 2),
    "log-probabilities": Sample(_log_probs, _logits, classes=True),
    "cross-entropy": Sample(_loss, _logits, classes=True),
    "logsumexp and max": Sample(_greedy, _logits),
    "GroupNorm and SiLU": Sample(_group_norm, lambda n: [_image(n), *[(CHANNELS,)] * 3]),
    "InstanceNorm": Sample(lambda x: (F.instance_norm(x).relu(),), lambda n: [_image(n)]),
    "BatchNorm and pooling": Sample(_pooled, lambda n: [_image(n), *[(CHANNELS,)] * 3]),
    "norm along channels": Sample(_channel_norm, lambda n: [_image(n), (CHANNELS,)]),
    "upsampling and padding": Sample(_resampled, lambda n: [_image(n // 2)] * 2),
    "convolution and bias": Sample(
        _residual_block, lambda n: [_image(n), (CHANNELS, CHANNELS, 3, 3), (CHANNELS,)], timed=False
    ),
}
