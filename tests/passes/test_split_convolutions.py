"""A convolution's transpositions and bias join the glue, where that keeps its bits."""

import re

import pytest
import torch
from torch import nn

import fuserope
from fuserope.passes import split_convolutions
from fuserope.testing import assert_exact

pytestmark = pytest.mark.filterwarnings("error:fuserope")


class Block(nn.Module):
    def __init__(self, width, convolution=nn.Conv2d):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = (
            convolution(width, width, 3, padding=1),
            convolution(width, width, 1),
        )

    def forward(self, x):
        h = self.first(nn.functional.silu(self.norm(x)))
        h += x
        return self.second(self.norm(h)).relu_(), h


def convolutions(report):
    return re.findall(r"= ([\w.]*conv[\w.]*)\(", report.graphs[0].after)


@pytest.fixture
def cpu_has_kernels(monkeypatch):
    monkeypatch.setattr(split_convolutions, "MIN_ELEMENTS", 1)
    monkeypatch.setattr(split_convolutions, "runs_kernels", lambda device: True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_every_other_node_keeps_its_layout(dynamic, cpu_has_kernels, monkeypatch):
    monkeypatch.setattr(split_convolutions, "keeps_its_bits", lambda *_: True)
    model, x = Block(8), torch.randn(2, 8, 6, 5)
    with torch.no_grad(), fuserope.record() as report:
        got = torch.compile(model, backend="fuserope", dynamic=dynamic)(x)
        torch.testing.assert_close(got, model(x), check_stride=True)
    first, second = convolutions(report)
    assert "conv2d" not in first + second and ("fuserope.convolution" in first) == dynamic


def test_a_convolution_whose_bits_would_change_stays(cpu_has_kernels):
    """On the CPU, the bias is where the sum begins."""
    with torch.no_grad():
        report = assert_exact(Block(64), torch.randn(2, 64, 6, 5))
    assert any("conv2d" in line for line in convolutions(report))


def test_an_infinity_spreads_as_in_eager(cpu_has_kernels, device):
    model = nn.Conv2d(3, 3, 3, padding=1, bias=False).to(device, torch.bfloat16)
    x = torch.randn(3, 3, 8, 8).to(device, torch.bfloat16)
    x.diagonal(0, 0, 1)[4, 4] = torch.inf
    with torch.no_grad():
        assert_exact(lambda x: model(x * 2) + x, x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("convolution", "dtype", "last"),
    [
        (nn.Conv2d, torch.bfloat16, False),
        (nn.Conv2d, torch.float16, True),
        (nn.Conv2d, torch.float32, False),
        (nn.Conv3d, torch.bfloat16, False),
        (nn.ConvTranspose2d, torch.bfloat16, False),
    ],
)
def test_a_block_has_eagers_bits(convolution, dtype, last):
    model = Block(64, convolution).to("cuda", dtype)
    x = torch.randn(2, 64, *[4] * (convolution is nn.Conv3d), 32, 24, device="cuda", dtype=dtype)
    with torch.no_grad():
        report = assert_exact(model, x.to(memory_format=torch.channels_last) if last else x)
    assert all("convolution" in line for line in convolutions(report))


@pytest.mark.gpu
def test_sizes_may_change_under_autocast():
    model = Block(64).cuda()
    compiled = torch.compile(model, backend="fuserope")
    for sides in [(32, 32), (40, 48), (33, 35), (128, 96), (40, 48)]:
        x = torch.randn(2, 64, *sides, device="cuda")
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            torch.testing.assert_close(compiled(x), model(x), rtol=0, atol=0, check_stride=True)
