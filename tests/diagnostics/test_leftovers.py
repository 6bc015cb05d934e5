"""A norm, a rotation or a cache write that stays outside gets an advisory remark at its line."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuserope
from fuserope.kernels import target

from support.compare import reasons
from support.decode_steps import delta_inputs, plain, recur

STRICT = {"fuserope.strict": True}


def half(x):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1)


@torch.library.custom_op("tests::half", mutates_args=())
def custom_half(x: torch.Tensor) -> torch.Tensor:
    return half(x)


@torch.library.custom_op("tests::rms", mutates_args=())
def custom_norm(x: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(x, (8,))


for op in custom_half, custom_norm:
    op.register_fake(torch.empty_like)


def turn(x, c, s):
    return x * c + half(x) * s


def assigned(x, c):
    y = torch.empty_like(x)
    y[..., c[0].argsort()] = x
    return y


def by_peak(x):
    return x / x.abs().amax(-1, keepdim=True)


def by_polar_form(x, c, s):
    z = torch.polar(x[..., :4], x[..., 4:]) * torch.complex(c[:, :4], s[:, :4])
    return torch.cat([z.real, z.imag], -1)


def broken(x, c, s):
    x = F.rms_norm(x, (8,))
    torch._dynamo.graph_break()
    return turn(x, c, s)


def accumulated(x, c, s, pages, slots):
    pages.index_put_((slots // 2, slots % 2), turn(x, c, s), accumulate=True)


def values_alone(x, c, s, pages, slots):
    pages[1, 0] = x[1] + 1
    return turn(x, c, s)


CASES = {
    "half": ("rotation", lambda x, c, s: x * c + custom_half(x) * s),
    "pad": ("rotation", lambda x, c, s: x * c + F.pad(x[..., :4], (4, 0), "replicate") * s),
    "matmul": ("rotation", lambda x, c, s: x * c + (x @ half(torch.eye(8))) * s),
    "run time": ("rotation", lambda x, c, s: torch.addcmul(x * c, assigned(x, c), s)),
    "polar": ("rotation", by_polar_form),
    "rms": ("norm", lambda x, c, s: turn(custom_norm(x), c, s)),
    "erfc": ("norm", lambda x, c, s: turn(F.rms_norm(x, (8,)).erfc(), c, s)),
    "amax": ("norm", lambda x, c, s: turn(by_peak(x), c, s)),
    "`amax`": ("norm", lambda x, c, s: by_peak(turn(x, c, s))),
    "graph breaks": ("norm", broken),
    "accumulates": ("cache write", accumulated),
    "no result of the rotation": ("cache write", values_alone),
}


def explain(function, *args):
    return fuserope.explain(function, options=STRICT)(*args)


def arguments(device="cpu"):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (5, 8), (5, 8))]


@pytest.mark.parametrize("cause", CASES)
def test_the_remark_names_the_kind_and_the_cause(cause):
    kind, function = CASES[cause]
    cache = (torch.zeros(2, 2, 5, 8), torch.arange(3)) if kind == "cache write" else ()
    (miss,) = explain(function, *arguments(), *cache).missed
    assert miss.reason == "left_outside" and miss.location.file == __file__
    assert kind in miss.detail and cause in miss.detail


def test_a_norm_that_gradients_keep_outside():
    def function(x, c, s):
        x = F.rms_norm(x, (8,))
        x.register_hook(torch.neg)
        return turn(x, c, s)

    x, c, s = arguments()
    (miss,) = explain(function, x.requires_grad_(), c, s).missed
    assert "rms_norm" in miss.location.code and miss.reason == "left_outside"


def test_the_write_back_of_a_decode_step():
    def step(*args):
        out, new = recur(*args)
        args[-1].copy_(new.cumsum(0))
        return out

    report = explain(step, *delta_inputs("cpu"))
    assert len(report.fused) == 1 and reasons(report) == {"left_outside"}


def test_gates_mixes_and_the_norm_before_a_projection_make_no_noise():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.project = nn.LayerNorm(8), nn.Linear(8, 8)
            self.mix = nn.Parameter(torch.rand(1, 1, 8))

        def forward(self, x, c, s):
            x = x * self.mix + F.pad(x, (0, 0, 1, -1)) * (1 - self.mix)
            gate = self.project(x).sigmoid()
            x = x * gate + x.tanh() * (1 - gate)
            q = turn(self.project(self.norm(x)), c, s)
            return F.layer_norm(F.scaled_dot_product_attention(q, q, x), (8,))

    report = explain(Block().requires_grad_(False), *arguments())
    assert len(report.fused) == 1 and not report.missed


def test_a_device_without_kernels_is_not_reported_as_fused():
    for function, args in (turn, arguments("meta")), (plain, delta_inputs("meta")):
        report = explain(function, *args)
        assert not report.fused and reasons(report) == {"no_kernels"}


@pytest.mark.gpu
def test_cuda_without_triton(monkeypatch):
    monkeypatch.setattr(target, "HAS_TRITON", False)
    report = explain(turn, *arguments("cuda"))
    assert not report.fused and "Triton is not installed" in report.missed[0].detail
