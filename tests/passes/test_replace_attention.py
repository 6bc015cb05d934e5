"""The attention of a decode step runs as our kernel, with cuDNN's bits."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope
from fuserope.kernels.custom_ops.decode_attention import by_kernel, request_for
from fuserope.kernels.target import HAS_TRITON, Target
from fuserope.testing import assert_exact

from support.plans import keeps_the_order_of_its_dots


def operands(
    device, mask, rows=2, length=300, channels=128, batch=2, group=1, dtype=torch.bfloat16
):
    q = torch.randn(batch, rows, 2 * group, channels, device=device).transpose(1, 2)
    k, v = torch.randn(2, batch, 2, length, channels, device=device)
    place, row = torch.arange(length, device=device), torch.arange(rows, device=device)[:, None]
    window = ((place > 130) & (place < length - 40)).expand(batch, 1, 1, length)
    masks = {
        "none": None,
        "window": window,
        "causal": (place <= 127 + row)[None, None],
        "blind row": (window & (row > 0)),
        "bias": torch.randn_like(window, dtype=dtype).masked_fill(~window, -math.inf),
    }
    return q.to(dtype), k.to(dtype), v.to(dtype), masks[mask]


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] > k.shape[1])


def by_our_kernel(*args, masked_score=-math.inf):
    settings = {"scale": args[0].shape[-1] ** -0.5, "masked_score": masked_score}
    return by_kernel(*args, strides=args[0].stride(), **settings)(*args)


def calls(report):
    return sum(region.op == "decode_attention" for region in report.glue)


@pytest.fixture
def cudnn():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the order is that of cuDNN's kernel for Hopper")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("mask", "sizes"),
    [
        ("none", {"group": 2, "channels": 80, "batch": 1}),
        ("window", {"channels": 64}),
        ("causal", {"rows": 3, "channels": 64, "batch": 1}),
        ("blind row", {"channels": 64, "batch": 1}),
        ("bias", {"dtype": torch.float16, "channels": 64, "batch": 1}),
    ],
)
def test_the_kernel_is_right(mask, sizes, kernel_device):
    args = operands(kernel_device, mask, **sizes)
    want = attend(*(x.float() if x is not None and x.is_floating_point() else x for x in args))
    torch.testing.assert_close(by_our_kernel(*args).float(), want, atol=4e-3, rtol=1e-2)


def test_hidden_tiles_are_not_read(kernel_device):
    q, k, v, mask = operands(kernel_device, "window", length=400, channels=64, batch=1)
    want = by_our_kernel(q, k, v, mask, masked_score=-65504.0)
    v[:, :, :128] = v[:, :, 384:] = math.nan
    assert torch.equal(by_our_kernel(q, k, v, mask, masked_score=-65504.0), want)


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
@pytest.mark.parametrize(("channels", "batch", "mask"), [(256, 64, "causal"), (80, 1, "none")])
def test_it_builds_for_hopper(channels, batch, mask):
    q, k, v, mask = operands("cpu", mask, 16, 130, channels, batch)
    kernel = request_for(q, k, v, q, mask, 1.0, -math.inf).kernel()
    compiled = kernel.compile(Target("cuda", 90))
    assert compiled.metadata.shared <= 227 * 1024 and keeps_the_order_of_its_dots(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mask", "sizes"),
    [
        ("none", {"group": 4, "rows": 4}),
        ("window", {"length": 4096, "batch": 64}),
        ("window", {"channels": 256, "rows": 16}),
        ("causal", {"rows": 5, "channels": 64, "dtype": torch.float16}),
        ("blind row", {"channels": 96}),
        ("bias", {"length": 512}),
    ],
)
def test_it_has_the_bits_of_cudnn(mask, sizes, cudnn):
    report = assert_exact(attend, *operands("cuda", mask, **sizes))
    assert calls(report) == 1, report.outside


@pytest.mark.gpu
def test_denormal_weights_and_special_values_are_as_in_cudnn(cudnn):
    q, k, v, mask = operands("cuda", "bias", batch=6)
    mask[0, ..., 140], v[0, :, 140] = 90, 0
    q[1, 0, 0, 0], v[2, 0, 200, 0], k[3, 0, 200, 0], mask[4] = math.nan, math.inf, math.inf, -3e38
    assert calls(assert_exact(attend, q, k, v, mask)) == 1


@pytest.mark.gpu
def test_a_cache_of_a_new_length_is_checked_without_a_compile(cudnn):
    compiled = torch.compile(attend, backend="fuserope", mode="reduce-overhead")
    with fuserope.record() as report:
        for length in (300, 320, 333, 1000):
            args = operands("cuda", "window", length=length)
            assert all(torch.equal(compiled(*args), attend(*args)) for _ in range(3))
    assert len(report.graphs) == calls(report) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "rows"), [(SDPBackend.CUDNN_ATTENTION, 1), (SDPBackend.EFFICIENT_ATTENTION, 2)]
)
def test_another_kernel_stays_and_the_report_says_so(backend, rows):
    with sdpa_kernel(backend), torch.no_grad():
        report = assert_exact(attend, *operands("cuda", "window", rows, 320))
    assert not calls(report) and "order of cuDNN's kernel" in report.outside[0].why
