"""See what fuserope does to a model, and why it leaves a faulty RoPE alone. Needs no GPU.

    python examples/inspect_model.py [FOLDER]

With FOLDER, it also saves the report there as a page.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import fuserope

LAYERS, HEADS, HEAD_DIM, TOKENS = 12, 4, 64, 16


def rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def faulty_rope(x, cos, sin):
    """Shifts the channels by one, where it should swap each with its neighbour."""
    shifted = x.roll(1, dims=-1)
    return x * cos + shifted * sin


class Attention(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.rotate = rotate
        self.qkv = nn.Linear(HEADS * HEAD_DIM, 3 * HEADS * HEAD_DIM)
        self.q_norm, self.k_norm = nn.RMSNorm(HEAD_DIM), nn.RMSNorm(HEAD_DIM)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).permute(2, 0, 3, 1, 4).unbind()
        q = self.rotate(self.q_norm(q), cos, sin)
        k = self.rotate(self.k_norm(k), cos, sin)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(map(Attention, [rope] * (LAYERS - 1) + [faulty_rope]))

    def forward(self, x, cos, sin):
        for layer in self.layers:
            x = x + layer(x, cos, sin)
        return x


def main():
    model = Model().bfloat16()
    x = torch.randn(2, TOKENS, HEADS * HEAD_DIM).bfloat16()
    frequencies = 10_000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    angles = torch.outer(torch.arange(TOKENS), frequencies).repeat(1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    with torch.no_grad():
        report = fuserope.explain(model)(x, cos, sin)
    print(report)
    if len(sys.argv) > 1:
        print(f"\nOpen {report.save(sys.argv[1])}")


if __name__ == "__main__":
    main()
