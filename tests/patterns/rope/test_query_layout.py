"""Under Inductor, Q is stored so that attention's result needs no copy."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

from fuserope.kernels.codegen import cpp
from fuserope.testing import assert_fuses

from support.programs import rope

pytestmark = pytest.mark.interpreted


@pytest.fixture
def run(device, monkeypatch):
    """Checks a function against eager. Returns, for each attention, whether Q lies by token."""
    monkeypatch.setattr(cpp, "MIN_ELEMENTS", 0)
    by_token = []

    def spy(graph):
        for node in graph.nodes:
            if "_scaled_dot_product" in str(node.target) and "backward" not in str(node.target):
                by_token.append(node.args[0].meta["val"].transpose(1, 2).is_contiguous())

    def run(function, requires_grad=False, **settings):
        # On CUDA, float32 would take the one attention kernel that ignores Q's layout.
        kind = {"device": device, "dtype": torch.bfloat16}
        qkv = torch.randn(2, 6, 3, 4, 32, requires_grad=requires_grad, **kind)
        tables = torch.randn(2, 6, 16, **kind)
        with config.patch(post_grad_custom_post_pass=spy):
            assert_fuses(function, qkv, *tables, count=1, backend="fuserope", **settings)
        return by_token

    return run


def rotated(qkv, cos, sin):
    """The `cat` leaves Q and K head by head."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    q, k = (torch.cat([rope(x[..., :16], cos, sin), x[..., 16:]], -1).type_as(v) for x in (q, k))
    return q, k, v


def attend(*args):
    return F.scaled_dot_product_attention(*rotated(*args))


MERGES = {
    "reshape": lambda y: y.transpose(1, 2).reshape(y.shape[0], y.shape[2], -1),
    "contiguous": lambda y: y.transpose(-2, -3).contiguous().view(-1, 128),
    "permute": lambda y: y.reshape(y.shape).permute(0, 2, 1, 3).flatten(2).mul_(2),
}


@pytest.mark.parametrize("merge", MERGES)
def test_heads_are_merged_without_a_copy(merge, run):
    assert run(lambda *args: MERGES[merge](attend(*args))) == [True]


def test_dynamic_shapes(run):
    assert run(lambda *args: MERGES["reshape"](attend(*args)), dynamic=True) == [True]


def returns_q(*args):
    q, k, v = rotated(*args)
    return MERGES["reshape"](F.scaled_dot_product_attention(q, k, v)), q


def returns_the_result(*args):
    result = attend(*args)
    return MERGES["reshape"](result), result


def keeps_the_order_in_a_clone(*args):
    return attend(*args).transpose(1, 2).clone()


@pytest.mark.parametrize("function", [returns_q, returns_the_result, keeps_the_order_in_a_clone])
def test_strides_that_can_be_seen_stay(function, run):
    assert run(function) == [False]


def test_training_keeps_its_copy(run):
    """The write would otherwise reach the result that attention saves for its backward."""
    assert run(lambda *args: MERGES["permute"](attend(*args)), requires_grad=True) == [False]
