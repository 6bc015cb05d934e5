"""The programs of which tests/deploy/saved_1 holds what fuserope 0.1 has saved."""

import torch
import torch.nn.functional as F


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def layer(x, cos, sin, cache):
    cache[1:] = (y := rope(F.rms_norm(x, [8]), cos, sin))
    return (y.cumsum(0) * x + 1).relu()


def layer_inputs(tokens=5):
    return tuple(torch.randn(*lead, tokens, 8) for lead in ((3,), (), (), (4,)))


def segments(x, lengths):
    pieces = [torch.split(y, lengths.tolist(), dim=2) for y in (x, x.cos(), x + 1)]
    outputs = [F.scaled_dot_product_attention(*qkv).transpose(1, 2) for qkv in zip(*pieces)]
    return torch.cat(outputs, 1)


def segments_inputs():
    return torch.randn(1, 2, 9, 8), torch.tensor([4, 2, 3])


class Layer(torch.nn.Module):
    def forward(self, x, cos, sin, cache):
        return layer(x, cos, sin, cache)
