"""A region grows through a custom op that has been defined, if the definition is right."""

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.passes import definitions
from fuserope.testing import assert_fuses, assert_glue

from support.programs import rope


def norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


@torch.library.custom_op("tests::own_norm", mutates_args=())
def own_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return norm(x, weight, eps)


def doubled(out, x):
    out.copy_(x * 2)


@torch.library.custom_op("tests::scale_into", mutates_args=("out",))
def scale_into(out: torch.Tensor, x: torch.Tensor) -> None:
    doubled(out, x)


own_norm.register_fake(lambda x, weight, eps: torch.empty_like(x))


@pytest.fixture(autouse=True)
def no_definitions(monkeypatch):
    monkeypatch.setattr(definitions, "_FUNCTIONS", {})


def layer(x, weight, cos, sin):
    return rope(own_norm(x, weight, 1e-5), cos, sin)


def arguments(device="cpu"):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (8,), (5, 8), (5, 8))]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", [own_norm, torch.ops.tests.own_norm])
def test_the_norm_joins_the_rotation(op, dynamic, device):
    fuserope.define(op, norm)
    report = assert_fuses(layer, *arguments(device), count=1, dynamic=dynamic)
    assert "RMSNorm" in report.fused[0].norm and not report.missed and not report.outside


@pytest.mark.parametrize(
    "function", [lambda x, weight, eps: norm(x, weight, 2 * eps), lambda x, weight: x]
)
def test_a_wrong_definition_leaves_the_op(function):
    fuserope.define(own_norm, function)
    report = assert_fuses(layer, *arguments(), count=1)
    assert "own_norm" in report.graphs[0].after and not report.fused[0].norm
    assert any("differs from its definition" in miss.detail for miss in report.missed)


@torch.library.custom_op("tests::own_rope", mutates_args=())
def own_rope(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    return rope(q, cos, sin), rope(k, cos, sin)


own_rope.register_fake(lambda q, k, *_: (torch.empty_like(q), torch.empty_like(k)))


def test_a_rotation_inside_an_op_is_found(device):
    def attention(x, weight, cos, sin):
        return own_rope(norm(x, weight, 1e-6), x + 1, cos, sin)

    fuserope.define(own_rope, lambda q, k, *tables: (rope(q, *tables), rope(k, *tables)))
    assert assert_fuses(attention, *arguments(device), count=1).fused[0].norm


def test_an_op_that_writes(device):
    def function(x, *_):
        scale_into(out := torch.empty_like(x), x + 1)
        return out.relu()

    fuserope.define(scale_into, doubled)
    assert_glue(function, *arguments(device), count=1, outside=0)


@pytest.mark.parametrize(
    ("op", "function"), [(norm, norm), (torch.ops.aten.relu, F.relu), (own_norm, 3)]
)
def test_bad_arguments(op, function):
    with pytest.raises(TypeError, match="define needs"):
        fuserope.define(op, function)
