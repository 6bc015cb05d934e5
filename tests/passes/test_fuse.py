"""A new pattern gets growth, the check, an op and a report from the one fusing pass."""

import operator
from dataclasses import replace

import pytest
import torch

from fuserope.ir.primitives import PRIMITIVES
from fuserope.passes import fuse
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Seed
from fuserope.testing import assert_fuses, assert_refuses


class Square(Pattern):
    """`x * x`, with whatever grows around it."""

    kind = noun = "square"

    def seeds(self):
        for node in self.flow.graph.nodes:
            if "mul" in self.info.of(node).ops and len(sources := self.info.sources(node)) == 1:
                yield Seed((node,), sources[0], frozenset([node]))

    def describe(self, found):
        return Words(f"a square among {len(found.region.nodes)} nodes", "", "x * x")


@pytest.fixture(autouse=True)
def with_the_pattern(monkeypatch):
    monkeypatch.setattr(fuse, "PATTERNS", [*fuse.PATTERNS, Square])


def model(x, shift):
    wide = x.float()
    return (wide * wide + shift).to(x.dtype)


def arguments(device="cpu"):
    return torch.randn(5, 16, device=device).bfloat16(), torch.randn(16, device=device)


@pytest.mark.interpreted
def test_it_is_fused_run_and_reported(device):
    report = assert_fuses(model, *arguments(device), count=1)
    (fused,) = report.fused
    assert fused.op.startswith("square_") and fused.exact and "def square_" in fused.kernel_source
    assert "a square among 4 nodes" in str(report) and "wide * wide" in fused.location.code


def test_it_has_a_backward():
    x, shift = (tensor.double().requires_grad_() for tensor in arguments())
    compiled = torch.compile(lambda x, shift: x * x + shift, backend="fuserope")
    assert "FusedRegion" in compiled(x, shift).grad_fn.name()
    assert torch.autograd.gradcheck(compiled, (x, shift))


def test_it_is_checked_against_eager(monkeypatch, fresh_verdicts):
    monkeypatch.setitem(PRIMITIVES, "add", replace(PRIMITIVES["add"], reference=operator.sub))
    with pytest.warns(RuntimeWarning, match="mismatch"):
        assert_refuses(model, *arguments(), reason="mismatch")
