"""The checksums, the advice and a GPU's profile, each on data that is made up for it."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from fuserope.comparison.advice import advice_on_difference, advice_on_repeating
from fuserope.comparison.first_module import checksum
from fuserope.comparison.op_times import kind_of, op_times
from fuserope.report.measurements import OpTime


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64]
)
def test_a_checksum_follows_the_values_and_their_order_but_not_the_strides(dtype):
    x = torch.arange(1, 13).view(3, 4).to(dtype)
    assert checksum(x) == checksum(x.t().contiguous().t())
    assert checksum(x[:, 0]) == checksum(x[:, 0].clone())
    assert len({checksum(y) for y in (x, x.flip(0), x + 1, -x)}) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_checksum_sees_the_signs_of_zeros_but_not_of_nans(dtype):
    rows = [0.0, 0.0], [-0.0, 0.0], [0.0, -0.0], [-0.0, -0.0], [math.nan, 0.0], [-math.nan, 0.0]
    sums = [checksum(torch.tensor(row, dtype=dtype)) for row in rows]
    assert len(set(sums)) == 5 and sums[4] == sums[5]


def event(name, id, kernels=0, parent=None, device=DeviceType.CPU):
    made = SimpleNamespace(name=name, id=id, device_type=device, self_device_time_total=kernels)
    made.cpu_parent, made.cpu_children = parent, []
    if parent:
        parent.cpu_children.append(made)
    return made


@pytest.fixture
def gpu_ops():
    frame = event("Torch-Compiled Region: 0/0", 1)
    linear = event("aten::linear", 2, 0, frame)
    attention = event("aten::scaled_dot_product_attention", 4, 0, frame)
    cudnn = event("aten::_scaled_dot_product_cudnn_attention", 5, 0, attention)
    events = [
        frame,
        linear,
        event("aten::addmm", 3, 30, linear),
        event("Activity Buffer Request", 3, 30, linear),
        event("nvjet_tst_64x8", 3, 30, device=DeviceType.CUDA),
        attention,
        cudnn,
        event("aten::_cudnn_attention_forward", 6, 50, cudnn),
        event("fuserope::glue_12ab", 7, 4, frame),
        event("fuserope::glue_12ab", 8, 6, frame),
    ]
    return op_times(events, on_gpu=True)


def test_each_kernel_counts_once_for_the_op_that_launched_it(gpu_ops):
    assert gpu_ops == (
        OpTime("aten::_scaled_dot_product_cudnn_attention", "attention", 1, pytest.approx(50e-6)),
        OpTime("aten::linear", "products", 1, pytest.approx(30e-6)),
        OpTime("fuserope::glue_12ab", "fused regions", 2, pytest.approx(10e-6)),
    )


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("products", "aten::bmm aten::conv2d aten::convolution_backward aten::_scaled_mm"),
        ("attention", "fuserope::segment_attention flash_attn::_flash_attn_forward"),
        ("fused regions", "fuserope::rope_0a fuserope::causal_conv1d"),
        ("other ops", "aten::upsample_linear1d aten::lgamma mine::norm triton_poi_fused_add_0"),
    ],
)
def test_kinds(kind, ops):
    assert set(map(kind_of, ops.split())) == {kind}


def test_the_advice_names_cudnn_only_where_it_ran(gpu_ops):
    setting = "set torch.backends.cuda.enable_cudnn_sdp(False)"
    assert advice_on_repeating(gpu_ops).startswith(setting)
    assert advice_on_difference(gpu_ops, inductor=False).startswith(setting)
    others = advice_on_repeating(gpu_ops[1:])
    assert "cudnn" not in others and "use_deterministic_algorithms" in others


def test_the_advice_names_no_setting_that_is_set(deterministic):
    assert "torch." not in advice_on_repeating([])
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert "without warn_only" in advice_on_repeating([])
