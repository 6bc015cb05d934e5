"""A MoonViT-shaped vision tower that rebuilds its tables and `max_seqlen` in each of 27 layers.

The model is written as such towers usually are, and is compiled as it stands. On a GPU it has
MoonViT's width and uses `varlen_attn`. On a CPU it is narrow, and a custom op stands in for that.

    python examples/vision_tower.py
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fuserope

HEAD_SIZE = 72


@torch.library.custom_op("vision_tower::attention", mutates_args=())
def cpu_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> Tensor:
    """Like a real kernel, it looks at no more than `max_seqlen` tokens of an image."""
    output = q.new_zeros(q.shape)
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        image = slice(start, min(end, start + max_seqlen))
        heads = [x[image].transpose(0, 1) for x in (q, k, v)]
        output[image] = F.scaled_dot_product_attention(*heads).transpose(0, 1)
    return output


cpu_attention.register_fake(lambda q, *rest: q.new_empty(q.shape))

if torch.cuda.is_available():
    from torch.nn.attention.varlen import varlen_attn


def rotary_table(positions):
    """One unit complex number per pair of channels; the pairs alternate between the two axes."""
    exponents = torch.arange(0, HEAD_SIZE, 4, device=positions.device) / HEAD_SIZE
    angles = positions[:, None, :].float() / 10_000 ** exponents[:, None]
    return torch.polar(torch.ones_like(angles), angles).flatten(1)


def apply_rope(x, table):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * table[:, None]).flatten(-2).type_as(x)


class Layer(nn.Module):
    def __init__(self, heads, mlp_width):
        super().__init__()
        width = heads * HEAD_SIZE
        self.norm0, self.norm1 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)

    def forward(self, x, positions, cu_seqlens):
        q, k, v = self.qkv(self.norm0(x)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
        table = rotary_table(positions)
        q, k = apply_rope(q, table), apply_rope(k, table)
        max_seqlen = (cu_seqlens[1:] - cu_seqlens[:-1]).max().item()
        if x.is_cuda:
            attended = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
        else:
            attended = cpu_attention(q, k, v, cu_seqlens, max_seqlen)
        x = x + self.out(attended.flatten(1))
        return x + self.down(F.gelu(self.up(self.norm1(x)), approximate="tanh"))


class VisionTower(nn.Module):
    def __init__(self, layers=27, heads=16, mlp_width=4304):
        super().__init__()
        self.width = heads * HEAD_SIZE
        self.layers = nn.ModuleList(Layer(heads, mlp_width) for _ in range(layers))

    def forward(self, x, positions, cu_seqlens):
        cu_seqlens = cu_seqlens.to(x.device)
        for layer in self.layers:
            x = layer(x, positions, cu_seqlens)
        return x

    def inputs(self, *grids):
        """Random patches for images of these (rows, columns), packed into one sequence."""
        weight = self.layers[0].qkv.weight
        cells = [torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids]
        ends = torch.tensor([0, *itertools.accumulate(map(len, cells))], dtype=torch.int32)
        patches = torch.randn(int(ends[-1]), self.width).to(weight)
        return patches, torch.cat(cells).to(weight.device), ends.to(weight.device)


def main():
    if torch.cuda.is_available():
        tower = VisionTower().to("cuda", torch.bfloat16)
    else:
        tower = VisionTower(heads=2, mlp_width=64)
    inputs = tower.inputs((4, 6), (8, 5))
    compiled = torch.compile(tower, backend="fuserope")
    with torch.no_grad(), fuserope.record() as report:
        same = torch.equal(compiled(*inputs), tower(*inputs))
    print(report)
    print("Equal to eager, bit for bit:", same)


if __name__ == "__main__":
    main()
