"""A call on a tensor subclass becomes the plain ops that it runs, only where nobody could tell."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops.out_dtype import out_dtype

import fuserope
from fuserope.testing import assert_exact

from support.subclasses import Scaled, quantised

FACTOR, TABLE = 2, torch.ones(1)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def layer(weight):
    """Dynamo leaves the call in its graph, as it does for torchao's weights."""
    linear = nn.Linear(1, 1, bias=False)
    linear.weight = nn.Parameter(weight, requires_grad=False)
    return linear


def tokens(count=3):
    return torch.randn(count, 32).bfloat16()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        h = x * 0.5
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def kept(report):
    return [miss.detail for miss in report.missed if "runs as it is" in miss.detail]


@pytest.mark.parametrize(
    "kind",
    [
        "int8",
        "fp8",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("int8_dynamic", "fp8_weights")),
    ],
)
def test_torchao(kind, device):
    block = quantised(Block().to(device, torch.bfloat16), kind)
    report = assert_exact(block, tokens(24).to(device))
    (graph,) = report.graphs
    if (kind, device) == ("int8_dynamic", "cuda"):  # torchao copies a real weight, but no fake one
        assert kept(report) and all("other ops on fake tensors" in x for x in kept(report))
    else:
        assert not kept(report) and "linear" not in graph.after
    if kind == "fp8":  # the two that share an input share its launch, and the activation has one
        assert sum("float8_e4m3fn" in region.plan for region in report.glue) == 2


class IntegerProduct(Scaled):
    def product(self, x):
        integers = (x * 20).round().to(torch.int8)
        sums = out_dtype(torch.ops.aten.mm.default, torch.int32, integers, self.integers.T)
        return sums.to(x.dtype) * self.scale.T


def test_a_product_of_integers_is_seen_through(device):
    report = assert_exact(layer(IntegerProduct.random(device=device)), tokens(24).to(device))
    assert not kept(report) and "linear" not in report.graphs[0].after


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_follows_the_weights_and_serves_all_lengths(mode):
    model = layer(Scaled.random())
    compiled = torch.compile(lambda x: model(x).relu(), backend="fuserope", dynamic=True)
    changes = [
        lambda: model.weight.scale.mul_(2),
        lambda: setattr(model.weight, "integers", Scaled.random().integers),
        lambda: setattr(model, "weight", layer(Scaled.random()).weight),
        lambda: setattr(model.weight, "shift", 1),
    ]
    with fuserope.record() as report:
        for count, change in enumerate([*changes, bool], 2):
            with mode():
                assert torch.equal(compiled(x := tokens(count)), model(x).relu())
            change()
    assert len(report.graphs) == 2 and not kept(report)
    assert all("'integers'" in graph.after for graph in report.graphs)


def test_a_view_of_it_is_seen_through():
    weight = layer(Scaled.random()).weight
    report = assert_exact(lambda x: F.linear(x, weight[8:]) + 1, tokens())
    assert "'integers'" in report.graphs[0].after and not kept(report)


class Global(Scaled):
    def product(self, x):
        return super().product(x) * FACTOR


class Compiling(Scaled):
    def product(self, x):
        return super().product(x) * (3 if torch.compiler.is_compiling() else 5)


class Long(Scaled):
    def product(self, x):
        long = not torch.compiler.is_compiling() and x.shape[0] > 4
        return super().product(x) * (3 if long else 5)


@pytest.mark.parametrize("kind", [Global, Compiling, Long])
def test_it_takes_the_branch_that_eager_takes(kind, monkeypatch):
    model = layer(kind.random())
    compiled = torch.compile(lambda x: model(x) + 1, backend="fuserope", dynamic=True)
    with fuserope.record() as report:
        for count in (2, 7, 3):
            assert torch.equal(compiled(x := tokens(count)), model(x) + 1)
            monkeypatch.setattr(sys.modules[__name__], "FACTOR", count)
    assert not kept(report) and "'integers'" in report.graphs[0].after


class Counting(Scaled):
    calls = 0

    def product(self, x):
        Counting.calls += 1
        return super().product(x)


class Remembering(Scaled):
    def product(self, x):
        self.latest = x
        return super().product(x)


class Noisy(Scaled):
    def product(self, x):
        return super().product(x) * round(random.random() / 4 + 1)


class Tabled(Scaled):
    def product(self, x):
        return super().product(x) * TABLE.to(x)


class Real(Scaled):
    def product(self, x):
        return super().product(x if type(x) is torch.Tensor else -x)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        (Counting, "changes Python state"),
        (Remembering, "changes Python state"),
        (Noisy, "random"),
        (Tabled, "tensor"),
        (Real, "other ops on fake tensors"),
    ],
)
def test_a_call_that_a_trace_cannot_stand_for_stays(kind, why):
    model = layer(kind.random())
    (detail,) = kept(assert_exact(lambda x: model(x) + 1, tokens()))
    assert kind.__name__ in detail and why in detail


def test_under_autocast_and_with_gradients_it_stays():
    model = layer(Scaled.random())
    with torch.autocast("cpu", torch.float16):
        assert "autocast" in kept(assert_exact(lambda x: model(x) + 1, tokens()))[0]
    with torch.enable_grad():
        assert_exact(lambda x: model(x) + 1, tokens().requires_grad_(), backward=True)
