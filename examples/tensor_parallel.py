"""Trains one attention with its heads sharded over the ranks. Each rank fuses its own heads.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fuserope

WIDTH, HEAD_DIM, TOKENS = 256, 32, 24


def rope(x, cos, sin):
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, cos, sin):
        projected = self.q(x), self.k(x), self.v(x)
        q, k, v = (y.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for y in projected)
        q, k = (rope(F.rms_norm(y, (HEAD_DIM,)), cos, sin) for y in (q, k))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def main():
    ranks = int(os.environ["WORLD_SIZE"])
    device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (ranks,))

    torch.manual_seed(0)
    plan = {name: ColwiseParallel() for name in "qkv"} | {"out": RowwiseParallel()}
    model = parallelize_module(Attention().to(device), mesh, plan)
    model.compile(backend="fuserope")
    x, angles = torch.randn(2, TOKENS, WIDTH).to(device), torch.rand(TOKENS, HEAD_DIM).to(device)

    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    with fuserope.record() as report:
        for _ in range(10):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x, angles.cos(), angles.sin()), x)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())

    if dist.get_rank() == 0:
        print(f"{report}\n\nThe loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
