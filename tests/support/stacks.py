"""A stack of equal layers with a RoPE of one's choice, for the tests of the inspection tools."""

import inspect

import torch
from torch import nn

HEADS, TOKENS, DIM = 2, 5, 8


def rope(x, cos, sin):
    lo, hi = x.chunk(2, -1)
    return x * cos + torch.cat((-hi, lo), -1) * sin


def rolled_rope(x, cos, sin):
    """A mistake: a roll by one pairs no two channels."""
    return x * cos + x.roll(1, -1) * sin


def inputs(tokens=TOKENS):
    angles = torch.rand(tokens, DIM)
    return torch.randn(1, HEADS, tokens, DIM), angles.cos(), angles.sin()


def lines_of(function):
    source, first = inspect.getsourcelines(function)
    return range(first, first + len(source))


class Layer(nn.Module):
    def __init__(self, rotate):
        super().__init__()
        self.proj, self.norm, self.rotate = nn.Linear(DIM, DIM), nn.RMSNorm(DIM), rotate

    def forward(self, x, cos, sin):
        return self.rotate(self.norm(self.proj(x)), cos, sin)


class Stack(nn.Module):
    def __init__(self, *rotations):
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, rotations))
        self.requires_grad_(False)

    def forward(self, x, cos, sin):
        for layer in self.layers:
            x = layer(x, cos, sin)
        return x
