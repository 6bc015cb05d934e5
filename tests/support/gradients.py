"""Small functions of `x` and `w`, and ways to differentiate them."""

import torch
import torch.nn.functional as F
from torch.autograd import grad
from torch.autograd.graph import saved_tensors_hooks

from support.marks import every_other
from support.programs import rms, rope


def tanh(x, w):
    return torch.tanh(x * w + 1)


def gate(x, w):
    return F.silu(x * 1.5) * w * x


def block(x, w):
    h = x + (x @ w.diag()).tanh()
    normed = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * w
    return h + F.gelu(normed @ w.diag()) * h.detach()


def rotation(x, w):
    return rope(F.layer_norm(x, w.shape, w), w.cos(), w.sin()).sigmoid()


def written(x, w):
    y = x * w
    y[:, :4] = rms(x[:, 4:]).exp()
    return y.relu_() * x


def linear(x, w):
    return x.flip(-1) + w - x


def imaginary(x, w):
    return ((x + 1j * x.flip(-1)) * (w + 1j * w)).imag * x


FUNCTIONS = every_other([tanh, written, block, linear, gate, rotation]) + every_other(
    [imaginary], 1
)


def leaves(device, rows=6, dtype=torch.float32):
    return [torch.randn(n, device=device, dtype=dtype, requires_grad=True) for n in ((rows, 8), 8)]


def is_fused(report):
    return bool(report.fused or report.glue)


def penalised(run, args):
    loss = run(*args).square().sum()
    (slope,) = grad(loss, args[0], create_graph=True)
    return slope, grad(loss + slope.square().sum(), args)


def narrowing():
    return saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float)
