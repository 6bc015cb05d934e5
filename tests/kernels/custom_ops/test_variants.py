"""No variant of a kernel runs before it is checked, and a fused call raises where eager does."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.ir.primitives import PRIMITIVES
from fuserope.kernels import lower
from fuserope.kernels.exact import formula_choice, verify
from fuserope.kernels.target import Target
from fuserope.patterns.glue.pattern import Glue
from fuserope.testing import assert_fuses

from support.plans import cuda_plan, runner_of
from support.programs import rms, rope
from support.variants import variants


def arguments(device):
    return [torch.randn(shape, device=device) for shape in ((3, 5, 8), (5, 8), (5, 8))]


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def with_gaps(x):
    return x.repeat(1, 1, 2)[..., :8]


@pytest.mark.interpreted
@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.parametrize("change", [misaligned, with_gaps])
def test_another_layout_is_checked_once(change, wrong, device, monkeypatch, fresh_verdicts):
    x, cos, sin = arguments(device)
    run = runner_of(assert_fuses(rope, x, cos, sin).fused[0])
    if wrong:
        monkeypatch.setitem(PRIMITIVES, "add", replace(PRIMITIVES["sub"], simplified=None))
        lower.lowerings.clear()
    monkeypatch.setattr(verify, "_compare", compare := mock.Mock(wraps=verify._compare))
    with variants() as seen:
        for changed in [change(x)] * 2:  # another tensor might be aligned otherwise
            assert torch.equal(run(changed, cos, sin), rope(x, cos, sin))
    assert compare.call_count == 1 and seen == ["original" if wrong else "kernel"]


@pytest.mark.gpu
def test_sizes_at_which_aten_sums_in_another_order_are_checked(monkeypatch, fresh_verdicts):
    compiled, x = torch.compile(rms, backend="fuserope"), torch.randn(300, 256, device="cuda")
    torch._dynamo.mark_dynamic(x, 0)
    compiled(x)
    monkeypatch.setattr("fuserope.kernels.custom_ops.runner.verify", lambda *_: "it differs")
    with variants() as seen:
        for rows in (200, 2):
            x = torch.randn(rows, 256, device="cuda")
            assert torch.equal(compiled(x), rms(x))
    assert seen == ["kernel", "original"]


def test_a_norm_of_a_copy_of_a_misaligned_input(device):
    """The copy is aligned, so ATen sums it in the usual order."""

    def norm(x):
        return F.layer_norm(x.clone(), [512]) * 2

    compiled, x = torch.compile(norm, backend="fuserope"), torch.randn(256, 512, device=device)
    with fuserope.record() as report:
        assert all(torch.equal(compiled(y), norm(y)) for y in (x, misaligned(x)))
    assert len(report.glue) == 1


def test_the_stride_of_an_axis_of_size_1_is_compared():
    x = torch.ones(3, 1, 4)
    assert "strides" in verify.difference([x.as_strided(x.shape, (4, 1, 1))], [x])


def test_an_op_is_named_by_its_plan_and_its_nodes():
    def by_operator(x, cos, sin):
        return x * cos + x.roll(4, -1) * sin

    def by_function(x, cos, sin):
        return torch.add(x * cos, x.roll(4, -1) * sin)

    functions = by_operator, by_operator, by_function
    first, again, other = (assert_fuses(f, *arguments("cpu")).fused[0] for f in functions)
    assert runner_of(first).plan == runner_of(other).plan
    assert first.op == again.op != other.op


@pytest.mark.parametrize(("accepted", "probes"), [(True, 1), (False, 2)])
def test_a_probe_runs_only_if_the_ones_before_it_fail(accepted, probes, monkeypatch):
    """SiLU of a 16-bit tensor has a formula, and a table."""
    plan = cuda_plan(lambda x: F.silu(x) * x, torch.randn(4, 8).bfloat16(), pattern=Glue)
    monkeypatch.setattr(Target, "of", lambda device: Target("cuda", 90))
    accepts = mock.Mock(return_value=accepted)
    lowered = formula_choice.lower_exactly(plan, (), torch.device("meta"), accepts=accepts)
    assert accepts.call_count == probes and (lowered.by_aten is None) == accepted


@pytest.mark.interpreted
@pytest.mark.parametrize("good_calls", [0, 2])
def test_a_write_to_an_inference_tensor_raises(good_calls, device):
    def store(x, cos, sin, cache):
        cache.copy_(rope(x, cos, sin))

    args, compiled = arguments(device), torch.compile(store, backend="fuserope")
    for _ in range(good_calls):
        compiled(*args, torch.zeros_like(args[0]))
    with torch.inference_mode():
        cache = torch.zeros_like(args[0])
    for run in (store, compiled):
        with pytest.raises(RuntimeError, match="update to inference tensor outside InferenceMode"):
            run(*args, cache)


@pytest.mark.interpreted
@torch.no_grad()
def test_decoding_past_the_end_of_a_static_cache_raises():
    from transformers import LlamaConfig, LlamaModel, StaticCache

    sizes = {"vocab_size": 9, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(num_hidden_layers=1, **sizes)).eval()
    with fuserope.record() as report:
        for run in (model, torch.compile(model, backend="fuserope")):
            cache = StaticCache(config=model.config, max_cache_len=6)
            model(torch.tensor([[1, 2, 3, 4]]), past_key_values=cache)
            for _ in range(2):
                run(torch.tensor([[5]]), past_key_values=cache)
            with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
                run(torch.tensor([[5]]), past_key_values=cache)
    assert "in place" in report.fused[0].layout
