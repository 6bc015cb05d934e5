"""An exception of fuserope's is an `internal_error`, and never passes for a reason in `outside`."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.testing import assert_exact


def exceptions_in(records):
    return re.findall(r"\w+Error", str(records))


@pytest.mark.filterwarnings("ignore:fuserope. a region keeps")
@pytest.mark.parametrize(
    "stage",
    [
        "graph.trace.blank_copy",
        "graph.trace.as_traced",
        "graph.trace.Step",
        "graph.translate.Translator.run",
        "patterns.glue.pattern.clusters",
        "regions.pattern.translate",
        "kernels.custom_ops.prepare.verify_plan",
        "kernels.lower.schedule",
        "kernels.lower.emit",
    ],
)
def test_a_bug_at_any_stage_is_reported_as_one(stage):
    x, scale = torch.randn(3, 8), float(len(stage))
    with mock.patch(f"fuserope.{stage}", side_effect=KeyError("planted")):
        report = assert_exact(lambda x: F.silu(x * scale) + x, x)
    assert {miss.reason for miss in report.missed} == {"internal_error"} and not report.glue
    assert "planted" in report.missed[0].detail and not exceptions_in(report.outside)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: -(-x).roll(1, 2), (0, 0, 0)),
        (lambda x: x * torch.add(2, 3.0) + 1, (8,)),
        (lambda x: torch.ones_like(x) + torch.zeros_like(x).mT, (0, 3, 3)),
        (lambda x: x * x.pow(2).mean(1, keepdim=True).rsqrt(), (2, 4, 3, 5)),
    ],
    ids=["empty", "a sum of numbers", "empty factories", "a mean of channels"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_odd_program_raises_nothing_inside(function, shape, dynamic):
    x = torch.randn(shape)
    if x.dim() == 4:
        torch._dynamo.mark_static(x, 1)
    report = assert_exact(function, x, dynamic=dynamic)
    assert not report.missed and not exceptions_in(report.outside)


@pytest.mark.filterwarnings("error:fuserope")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * x).masked_fill(x > 0, 70000.0) + 1,
        lambda x: torch.add(x * x, x, alpha=70000.0),
        lambda x: x.index_copy_(0, torch.arange(3, dtype=torch.int32), x * 2 + 1),
        lambda x: F.batch_norm(x.double(), x[0, :, 0].float(), x[1, :, 0].float()).relu(),
    ],
    ids=["a filled number overflows", "a factor overflows", "int32 index", "mixed dtypes"],
)
def test_what_only_real_tensors_refuse_is_no_internal_error(function):
    x = torch.randn(3, 4, 5).half()
    with pytest.raises(RuntimeError) as wanted:
        function(x)
    with fuserope.record() as report, pytest.raises(RuntimeError) as got:
        torch.compile(function, backend="fuserope")(x)
    assert str(got.value) == str(wanted.value) and report.graphs and not report.missed


def test_a_batch_norm_in_training_at_any_size_leaves_the_rest_fused():
    norm = torch.nn.BatchNorm2d(4)
    report = assert_exact(lambda x: norm(x).relu() * 2 + x, torch.randn(3, 4, 5, 6), dynamic=True)
    assert report.glue and not report.missed


@torch.no_grad()
def test_a_tower_keeps_its_norms_at_a_second_image_size():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = qwen.Qwen2_5_VLVisionConfig(fullatt_block_indexes=[1], **sizes)
    config._attn_implementation = "sdpa"
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    compiled, norms = torch.compile(tower, backend="fuserope"), []
    for height, width in ((8, 12), (14, 6)):
        given = torch.randn(height * width, 1176), torch.tensor([[1, height, width]])
        with fuserope.record() as report:
            assert torch.equal(compiled(*given).pooler_output, tower(*given).pooler_output)
        assert not exceptions_in([report.missed, report.outside])
        norms.append(sum("RMSNorm" in region.norm for region in report.glue))
    assert norms == [5, 5]
