"""A transposed residual stream is stored row by row, unless that could be seen."""

import pytest
import torch
import torch.nn.functional as F

from fuserope.patterns.glue import costs
from fuserope.testing import assert_glue


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(costs, "LARGE", 64)


def stream(patches, weight):
    x = (patches * 2).transpose(1, 2)
    for _ in range(2):
        x = F.dropout(x + 0.5 * (F.layer_norm(x, [72]) @ weight), training=False).to(x.dtype)
    return x


def blocks(*args):
    return F.layer_norm(stream(*args), [72])


def joined(patches, weight):
    return torch.cat([stream(patches, weight), weight[None]], 1)


def multiplied(patches, weight):
    return stream(patches, weight) @ weight


def summed(*args):
    return stream(*args).sum(-1)


def written(*args):
    return F.layer_norm(stream(*args).mul_(2), [72])


@pytest.mark.parametrize("model", [blocks, joined, stream, multiplied, summed, written])
def test_only_norms_and_cat_may_see_the_stream(model, kernel_device):
    args = torch.randn(1, 72, 70, device=kernel_device), torch.randn(72, 72, device=kernel_device)
    report = assert_glue(model, *args)
    calls = [name for region in report.glue for name in region.formula.split(", ")]
    # Where the stream stays transposed, each norm gets eager's copy of it.
    assert ("contiguous" in calls) == (model not in (blocks, joined))


@pytest.mark.parametrize("shape", [(2, 64, 128), (1, 250, 70), (3, 65, 129)])
def test_a_transposition_goes_by_square_tiles(shape, kernel_device):
    x = torch.randn(shape, device=kernel_device)
    (call,) = assert_glue(lambda x, y: y + x.mT * 2, x, x.mT.contiguous(), count=1).glue
    assert all(f"tl.arange(0, 64){x}" in call.kernel_source for x in ("[:, None]", "[None, :]"))
