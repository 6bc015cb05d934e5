"""The attention of a decode step runs as our kernel where that has the library's bits."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuserope
from fuserope import conditions
from fuserope.compat.settings import attention_library
from fuserope.kernels.cache import LruCache
from fuserope.kernels.custom_ops import decode_attention
from fuserope.kernels.exact import attention, speed
from fuserope.kernels.exact.verify import difference
from fuserope.kernels.schedule.attention_orders import AttentionOrder, attention_order
from fuserope.kernels.target import interpreting
from fuserope.passes import replace_attention
from fuserope.testing import assert_exact

from support.attention import attend, in_order, interpret_tensor_cores, operands

SMALL = {"length": 200, "channels": 64, "batch": 1}
FLASH, EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION


def calls(report):
    return sum(region.op == "decode_attention" for region in report.glue)


def reason(report):
    (why,) = {x.why for x in report.outside if "attention" in x.op}
    return why


@pytest.fixture(autouse=True)
def no_known_layouts(monkeypatch):
    for name in ("_by_layout", "_recent_lengths"):
        monkeypatch.setattr(decode_attention, name, LruCache(getattr(decode_attention, name).limit))


@pytest.fixture
def ampere(monkeypatch, fresh_verdicts):
    """The CPU passes for a GPU on which ATen picks FlashAttention."""

    def order(library, q, k):
        return attention_order(library, q.shape, k.shape, 80, 108)

    monkeypatch.setattr(attention, "order_on_device", order)
    monkeypatch.setattr(replace_attention, "_is_on_gpu", lambda x: True)
    monkeypatch.setattr(conditions, "alignment", lambda x: 16)  # the CPU's varies beyond that
    with torch.no_grad():
        yield


@pytest.fixture
def build(ampere, monkeypatch):
    """Its kernel is ATen's own, so it matches."""
    monkeypatch.setattr(attention, "by_kernel", mock.Mock(return_value=mock.Mock(wraps=attend)))
    return attention.by_kernel


def test_only_the_order_that_eager_picks_is_built(build):
    args = operands("cpu", "none", 1, 600, 64, group=2)
    assert calls(assert_exact(attend, *args)) == 1
    assert {call.args[0] for call in build.call_args_list} == {AttentionOrder("flash", 256, 3)}
    assert torch.equal(build.return_value.call_args.args[0], args[0])


def test_the_library_follows_sdpa_kernel():
    args = operands("cpu", "none", **SMALL)
    for backend, name in ((FLASH, "flash"), (SDPBackend.MATH, "math")):
        with sdpa_kernel(backend):
            assert attention_library(*args) == name


def test_without_a_known_order_nothing_is_built(build):
    with sdpa_kernel(SDPBackend.MATH):
        report = assert_exact(attend, *operands("cpu", "none", **SMALL))
    assert "the order of the math backend is not known" in reason(report)
    report = assert_exact(attend, *operands("cpu", "none", dtype=torch.float32, **SMALL))
    assert "the order of FlashAttention is not known" in reason(report) and not build.called


def test_heads_that_broadcast_are_not_taken_for_a_group(build):
    args = operands("cpu", "none", heads=1, group=2, **SMALL)
    report = assert_exact(lambda *args: F.scaled_dot_product_attention(*args), *args)
    assert "broadcast" in reason(report) and not build.called


def test_a_cache_that_grows_by_a_token_costs_no_build(build):
    def step(q, k, v, _):
        k, v = (torch.cat([x, q[:, :2]], 2).repeat_interleave(2, 1) for x in (k, v))
        return attend(q, k, v, None)

    def rotated(q, k, v, _):
        return attend(q, torch.cat([-k[..., 32:], k[..., :32]], -1), v, None)

    args = operands("cpu", "none", 1, group=2, **SMALL)
    assert "cache grows" in reason(assert_exact(step, *args)) and not build.called
    assert calls(assert_exact(rotated, *args)) == 1


def test_a_slice_of_a_dynamic_length_is_not_checked(build):
    q, k, v, _ = operands("cpu", "none", **SMALL)
    step = torch.compile(lambda n: attend(q, k[:, :, :n], v[:, :, :n], None), backend="fuserope")
    step(100)
    build.reset_mock()
    with fuserope.record() as report:
        assert torch.equal(step(103), attend(q, k[:, :, :103], v[:, :, :103], None))
    assert "cache grows" in reason(report) and not build.called


def test_new_lengths_are_checked_unless_the_caller_adds_a_key_at_each_step(build):
    compiled = torch.compile(attend, backend="fuserope")
    with fuserope.record() as report:
        for length in (100, 101, 102, 103, 104, 150):
            args = operands("cpu", "none", 16, length, 64, heads=16)
            assert torch.equal(compiled(*args), attend(*args))
    assert len(report.graphs) == calls(report) == 2
    assert {call.args[2].shape[2] for call in build.call_args_list} == {100, 101, 150}


def test_keys_without_heads_and_a_full_gpu_leave_the_library(build, monkeypatch):
    q, k, v, _ = operands("cpu", "none", **SMALL)
    report = assert_exact(lambda *x: F.scaled_dot_product_attention(*x), q, k[0, 0], v[0, 0])
    assert not calls(report) and not report.missed
    monkeypatch.setattr(
        replace_attention, "real_zeros", mock.Mock(side_effect=torch.OutOfMemoryError)
    )
    assert "no memory" in reason(assert_exact(attend, q, k, v, None))


def ignores_the_mask(q, k, v, mask):
    return attend(q, k, v, None)


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"side_effect": RuntimeError("no room")}, "does not build or run: no room"),
        ({"return_value": mock.Mock(side_effect=RuntimeError("no launch"))}, "run: no launch"),
        ({"return_value": ignores_the_mask}, "no kernel has the bits of FlashAttention"),
    ],
)
def test_a_failure_leaves_the_library_and_a_reason(fault, why, build):
    build.configure_mock(**fault)
    report = assert_exact(attend, *operands("cpu", "window", **SMALL))
    assert not calls(report) and not report.missed and why in reason(report)


@pytest.mark.parametrize("mask", ["window", "bias"])
def test_a_faster_library_stays_and_is_not_timed_again(mask, build, monkeypatch):
    def times(calls, device):
        ours, theirs = calls
        assert torch.equal(ours(), theirs()) and theirs.args[3].dtype == torch.bfloat16
        assert (theirs.args[3] == 0).sum() == 100
        return [9.0, 6.0]

    monkeypatch.setattr(speed, "device_times", timer := mock.Mock(wraps=times))
    for _ in range(2):
        torch.compiler.reset()
        report = assert_exact(attend, *operands("cpu", mask, **SMALL))
        assert reason(report) == "FlashAttention is faster for it: 6.0 us against 9.0"
    assert timer.call_count == build.call_count == 1


def test_a_new_layout_runs_the_library_during_a_capture(build, monkeypatch):
    args = operands("cpu", "none", **SMALL)
    for module in (attention, decode_attention):
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    got = decode_attention.decode_attention(*args, 0.125, -math.inf, 0)
    assert torch.equal(got, attend(*args)) and not build.called and not decode_attention._by_layout


def test_values_that_cancel_show_another_order():
    q, k, v, _ = operands("cpu", "none", 16, 512, 64, batch=1, heads=1)

    def differ(k, v):
        order = AttentionOrder("flash", 512)
        a, b = (in_order(order, q, *x, None, 0.125) for x in ((k, v), (k.flip(2), v.flip(2))))
        return (a.bfloat16() != b.bfloat16()).float().mean()

    assert differ(k, v) < 0.01 and differ(*attention.cancelling(k, v)) > 0.5


@pytest.mark.interpreted
@pytest.mark.skipif(not interpreting(), reason="runs with TRITON_INTERPRET=1")
@pytest.mark.parametrize(("tile", "count"), [(256, 1), (128, 0)])
def test_the_kernel_runs_only_if_the_library_has_its_order(tile, count, ampere, monkeypatch):
    def library(q, k, v, mask, scale):
        result = in_order(AttentionOrder("flash", tile, 2), q, k, v, mask, scale)
        return torch.empty_like(attend(q, k, v, mask)).copy_(result)

    interpret_tensor_cores(monkeypatch)
    monkeypatch.setattr(attention, "by_library", library)
    args = operands("cpu", "none", 2, 300, 64, batch=1, heads=1)
    with fuserope.record() as report:
        got = torch.compile(attend, backend="fuserope")(*args)
    assert calls(report) == count
    assert not difference([got], [library(*args, 0.125) if count else attend(*args)])


@pytest.fixture
def nvidia():
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the orders are those of NVIDIA's GPUs from sm_80 on")


@pytest.fixture
def untimed(nvidia, monkeypatch, fresh_verdicts):
    """Our kernel runs wherever it matches."""
    monkeypatch.setattr(speed, "device_times", lambda calls, device: [])
    with torch.no_grad():
        yield


@pytest.fixture
def cudnn(untimed):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the order is that of cuDNN's kernel for Hopper")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mask", "sizes"),
    [
        ("none", {"group": 4, "rows": 4}),
        ("window", {"length": 4096, "batch": 64}),
        ("window", {"channels": 256, "rows": 16}),
        ("causal", {"rows": 5, "channels": 64, "dtype": torch.float16}),
        ("blind row", {"channels": 96}),
        ("bias", {"length": 512}),
    ],
)
def test_it_has_the_bits_of_cudnn(mask, sizes, cudnn):
    report = assert_exact(attend, *operands("cuda", mask, **sizes))
    assert calls(report) == 1, report.outside


@pytest.mark.gpu
def test_denormal_weights_and_special_values_are_as_in_cudnn(cudnn):
    q, k, v, mask = operands("cuda", "bias", batch=6)
    mask[0, ..., 140], v[0, :, 140] = 90, 0
    q[1, 0, 0, 0], v[2, 0, 200, 0], k[3, 0, 200, 0], mask[4] = math.nan, math.inf, math.inf, -3e38
    assert calls(assert_exact(attend, q, k, v, mask)) == 1


@pytest.mark.gpu
def test_a_cache_of_a_new_length_is_checked_without_a_compile(cudnn):
    compiled = torch.compile(attend, backend="fuserope", mode="reduce-overhead")
    with fuserope.record() as report:
        for length in (300, 320, 333, 1000):
            args = operands("cuda", "window", length=length)
            assert all(torch.equal(compiled(*args), attend(*args)) for _ in range(3))
    assert len(report.graphs) == calls(report) == 2


@pytest.mark.gpu
def test_cudnn_keeps_a_single_row_and_the_report_says_so(cudnn):
    report = assert_exact(attend, *operands("cuda", "window", 1, 320))
    assert not calls(report) and "can change between runs" in reason(report)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "mask", "sizes"),
    [
        (FLASH, "none", {"rows": 1, "group": 4, "length": 4096}),
        (FLASH, "none", {"rows": 1, "channels": 64, "length": 1500, "heads": 20}),
        (FLASH, "none", {"rows": 5, "channels": 80, "dtype": torch.float16}),
        (FLASH, "none", {"channels": 256, "length": 8192, "batch": 1}),
        (FLASH, "none", {"batch": 256}),
        (EFFICIENT, "window", {"length": 1024, "batch": 16}),
        (EFFICIENT, "none", {"rows": 1, "channels": 64}),
        (EFFICIENT, "causal", {"rows": 16, "channels": 256}),
        (EFFICIENT, "blind row", {"channels": 96}),
        (EFFICIENT, "bias", {"dtype": torch.float16}),
    ],
)
def test_it_has_the_bits_of_the_other_libraries(backend, mask, sizes, untimed):
    with sdpa_kernel(backend):
        report = assert_exact(attend, *operands("cuda", mask, **sizes))
    assert calls(report) == 1, report.outside


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "mask"), [(FLASH, "none"), (EFFICIENT, "bias")])
def test_special_values_and_replays_are_as_in_the_other_libraries(backend, mask, untimed):
    q, k, v, _ = args = operands("cuda", mask, length=600, batch=4)
    q[0] *= 40  # for denormal weights
    q[1, 0, 0, 0], v[2, 0, 200, 0], k[3, 0, 200, 0] = math.nan, math.inf, math.inf
    compiled = torch.compile(attend, backend="fuserope", mode="reduce-overhead")
    with sdpa_kernel(backend), fuserope.record() as report:
        assert not any(difference([compiled(*args)], [attend(*args)]) for _ in range(4))
    assert calls(report) == 1, report.outside


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [FLASH, EFFICIENT])
def test_with_real_times_the_result_is_exact_whoever_wins(backend, nvidia):
    with sdpa_kernel(backend), torch.no_grad():
        report = assert_exact(attend, *operands("cuda", "none", length=640))
    assert calls(report) or "is faster for it" in reason(report)
