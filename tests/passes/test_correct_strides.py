"""A region's result has eager's real strides, also where fake tensors have others."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fuserope.testing import assert_exact

from support.fallbacks import watching
from support.marks import every_other


def attention(x):
    tokens = x.flatten(2).transpose(1, 2)[:, None].contiguous()
    mixed = F.scaled_dot_product_attention(tokens, tokens, tokens).transpose(1, 2).flatten(2)
    return (mixed.transpose(1, 2).reshape(x.shape) + x) / 2


def after_attention(x, weight):
    """At batch 1, the stride of the batch decides whether the convolution is channels-last."""
    image = attention(x)
    return image, F.conv2d(F.silu(F.group_norm(image, 4)) * 2, weight, padding=1)


def after_group_norm(x, weight):
    image = F.silu(F.group_norm(x.transpose(2, 3), 4)) * 2
    return image, F.conv2d(image, weight, padding=1)


def with_axes_of_size_1(x, weight):
    pixel = F.silu(x[:, :, :1, :1].permute(0, 1, 3, 2) + 1) * 2
    return pixel, F.conv2d(pixel, weight, padding=1)


@pytest.mark.parametrize("batch", every_other([1, 2]))
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("function", [after_attention, after_group_norm, with_axes_of_size_1])
def test_results_keep_their_strides(function, layout, batch, device):
    x = torch.randn(batch, 16, 4, 6, device=device).bfloat16().to(memory_format=layout)
    weight = torch.randn(8, 16, 3, 3, device=device).bfloat16()
    report = assert_exact(function, x, weight, dynamic=batch > 1)
    assert report.glue and not report.missed


@pytest.mark.parametrize("place", [0, 1], ids=["out of", "into"])
def test_strides_pass_through_a_checkpoint(place, device):
    """Else a kernel is planned for other strides, and is refused when it first runs."""
    stages = [attention, lambda image: F.silu(F.group_norm(image, 4)) * 2 + 1]
    stages[place] = partial(checkpoint, stages[place], use_reentrant=False)
    x = torch.randn(1, 16, 4, 6, device=device).bfloat16().requires_grad_()
    with watching() as (_, failures):
        report = assert_exact(lambda x: stages[1](stages[0](x)), x, backward=True)
    assert report.glue and not failures


def test_a_backward_pass_knows_the_strides_of_a_saved_result(device):
    def block(x, weight):
        image = x * 2
        normed = F.silu(F.normalize(image.float(), dim=1).bfloat16())
        return F.conv3d(image, weight) + F.conv3d(normed, weight)

    x = torch.randn(1, 1, 16, 4, 8, device=device).bfloat16().transpose(1, 2).requires_grad_()
    weight = torch.randn(4, 16, 1, 1, 1, device=device).bfloat16()
    with watching() as (_, failures):
        report = assert_exact(block, x, weight, backward=True)
    assert report.glue and not failures


@torch.no_grad()
def test_a_vae_at_batch_1_keeps_its_bits(device):
    from diffusers.models.autoencoders.vae import Decoder

    model = Decoder(16, 3, ("UpDecoderBlock2D",) * 2, (32, 32), layers_per_block=1)
    latents = torch.randn(1, 16, 4, 4, device=device).bfloat16()
    assert assert_exact(model.to(device, torch.bfloat16).eval(), latents).glue


def test_an_einsum_with_an_axis_of_size_one():
    def scores(q, k, bias):
        return (torch.einsum("...qhd,...khd->...hqk", q, k) * bias).float() + 1

    args = torch.randn(3, 1, 8, 4, 16), torch.randn(3, 1, 12, 4, 16), torch.randn(())
    with watching() as (report, failures):
        assert_exact(scores, *(x.bfloat16() for x in args))
    assert report.glue and not failures
