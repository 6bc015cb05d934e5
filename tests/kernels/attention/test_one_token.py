"""Attention of one token is as close to float64 as ATen's, and reads no hidden place."""

import pytest
import torch
import torch.nn.functional as F

from fuserope.kernels.attention import op
from fuserope.kernels.target import Target


def operands(device, dtype, batch, heads, group, places, channels):
    q = torch.randn(batch, 1, heads * group, channels).transpose(1, 2)
    k, v = torch.randn(2, batch, heads, places, channels)
    filled = torch.randint(1, places + 1, (batch, 1, 1, 1))
    return *(x.to(device, dtype) for x in (q, k, v)), (torch.arange(places) < filled).to(device)


def error(got, want):
    return (got.double() - want).norm()


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("sizes", [(1, 2, 4, 300, 128), (3, 1, 1, 7, 80), (2, 2, 20, 2100, 8)])
def test_the_error_is_no_larger_than_atens(sizes, additive, kernel_device):
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float16
    q, k, v, seen = operands(kernel_device, dtype, *sizes)
    mask = torch.where(seen, torch.randn_like(seen, dtype=dtype), -torch.inf) if additive else seen
    wide = [x.double() if x.is_floating_point() else x for x in (q, k, v, mask)]
    want = F.scaled_dot_product_attention(*wide, enable_gqa=True)
    theirs = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    k, v = (x.masked_fill(~seen.mT, torch.nan) for x in (k, v))
    assert error(op.attend_one_token(q, k, v, mask, None), want) <= 1.1 * error(theirs, want)
    assert not op._FALLBACK.broken


def test_a_query_that_sees_nothing_gets_zeros(kernel_device):
    q, k, v, seen = operands(kernel_device, torch.float16, 2, 2, 2, 70, 16)
    assert not op.attend_one_token(q, k, v, torch.zeros_like(seen), 0.3).any()


@pytest.mark.parametrize(
    "target", [Target("cuda", 80), Target("cuda", 90), Target("hip", "gfx942")]
)
def test_it_builds(target):
    pytest.importorskip("triton")
    q, *rest = operands("cpu", torch.bfloat16, 16, 8, 4, 512, 128)
    for request in op.requests(q.contiguous(), q, *rest, None):
        assert request.kernel().compile(target).kernel
