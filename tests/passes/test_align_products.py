"""A product with odd rows is padded only where a check shows the same bits."""

import pytest
import torch
import torch.nn.functional as F

from fuserope.passes import align_products
from fuserope.testing import assert_glue


def mlp(x, gate, up, down, bias):
    return F.linear(F.silu(F.linear(x, gate, bias)) * F.linear(x, up), down)


def inputs(rows, width, inner, device, draw):
    shapes = (rows, width), (inner, width), (inner, width), (width, inner), (inner,)
    return [draw(shape).to(device, torch.bfloat16) for shape in shapes]


@pytest.mark.parametrize("same_bits", [False, True])
def test_the_check_decides(same_bits, kernel_device, monkeypatch):
    monkeypatch.setattr(align_products, "MIN_SIZE", 8)
    monkeypatch.setattr(align_products, "_keeps_its_bits", lambda _: same_bits)
    # Sums of a few small integers are exact in any order.
    args = inputs(9, 16, 20, kernel_device, lambda shape: torch.randint(2, shape))
    report = assert_glue(mlp, *args)
    assert ("[9, 24]" in report.graphs[0].after) == same_bits


def test_the_check_sees_another_order_of_summation(monkeypatch, fresh_verdicts):
    def linear(x, weight):
        parts = 2 if x.shape[-1] % 8 else 1
        return sum(a @ b.T for a, b in zip(x.chunk(parts, 1), weight.chunk(parts, 1)))

    monkeypatch.setattr(F, "linear", linear)
    assert not align_products._keeps_its_bits([torch.empty(32, 20).bfloat16()] * 2)
    assert align_products._keeps_its_bits([torch.empty(32, 24).bfloat16()] * 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width", "inner"), [(4096, 1280, 3420), (1024, 1030, 9001)])
def test_real_sizes_keep_their_bits(rows, width, inner):
    assert_glue(mlp, *inputs(rows, width, inner, "cuda", torch.randn))
