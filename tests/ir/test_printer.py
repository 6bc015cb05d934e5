"""The plans of a few regions, as the report prints them."""

import textwrap

import torch
import torch.nn.functional as F

import fuserope

from support.programs import rope


def assert_plan(function, args, expected):
    report = fuserope.explain(function)(*args)
    (region,) = *report.fused, *report.glue
    assert region.plan == textwrap.dedent(expected).strip()


def test_a_rotation():
    expected = """
    rope(x0: fp32[8] strides (1,), x1: fp32[8] strides (1,), x2: fp32[8] strides (1,)):
      %0 = mul(x0, x1): fp32[8]
      %1 = slice(x0, dim=0, start=4, step=1): fp32[4]
      %2 = neg(%1): fp32[4]
      %3 = slice(x0, dim=0, start=0, step=1): fp32[4]
      %4 = cat(%2, %3, dim=0): fp32[8]
      %5 = mul(%4, x2): fp32[8]
      %6 = add(%0, %5): fp32[8]
      return %6 strides (1,)
    """
    assert_plan(rope, [torch.randn(8) for _ in range(3)], expected)


def test_a_norm_with_a_dynamic_size():
    def normed(x, weight):
        return F.layer_norm(x.float(), (8,), weight).to(x.dtype)

    x = torch.randn(5, 8).bfloat16()
    torch._dynamo.mark_dynamic(x, 0)
    expected = """
    glue(x0: bf16[s0, 8] strides (8, 1), x1: fp32[8] strides (1,), s0):
      %0 = cast(x0): fp32[s0, 8]
      %1 = layer_norm(%0, x1, 0, 1e-05, strides=[(8, 1)]): fp32[s0, 8]
      %2 = cast(%1): bf16[s0, 8]
      return %2 strides (8, 1)
    """
    assert_plan(normed, [x, torch.randn(8)], expected)


def test_a_write():
    def store(x, cache):
        cache[2:4] = x.t() * 0.5

    expected = """
    glue(x0: fp32[2, 8] strides (1, 2), x1: fp32[6, 8] strides (8, 1)):
      %0 = mul(x0, 0.5): fp32[2, 8]
      %1 = slice(x1, dim=0, start=2, step=1): fp32[2, 8]
      write %0 to %1
    """
    assert_plan(store, [torch.randn(8, 2), torch.zeros(6, 8)], expected)
