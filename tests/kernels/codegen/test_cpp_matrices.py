"""Which decode steps get C++ loops on the CPU, and which are left to Inductor."""

import pytest
import torch
from torch.testing import assert_close

import fuserope
from fuserope.kernels.codegen import cpp
from fuserope.kernels.launch import executable
from fuserope.testing import assert_fuses

from support.decode_steps import (
    DELTA_STEPS,
    concatenated,
    conv_inputs,
    delta_inputs,
    drafts,
    normed,
    plain,
    recur,
    rolled,
    values_first,
)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(cpp, "MIN_ELEMENTS", 0)


def in_cpp(step, *args):
    (fused,) = assert_fuses(step, *args, count=1, backend="fuserope").fused
    assert not fused.exact
    return "#pragma omp" in fused.kernel_source


@pytest.mark.parametrize("step", [*DELTA_STEPS, recur])
def test_each_spelling(step, any_size):
    assert in_cpp(step, *delta_inputs("cpu"))


def test_a_state_that_is_read_in_another_order_is_not_overwritten_early(any_size):
    def reversed_keys(q, k, v, gate, beta, state):
        out, new = recur(q, k, v, gate, beta, state)
        state.copy_(new + state.flip(-2))
        return out

    assert not in_cpp(reversed_keys, *delta_inputs("cpu"))


@pytest.mark.parametrize(
    ("dtype", "heads", "expected"),
    [(torch.bfloat16, 8, True), (torch.bfloat16, 2, False), (torch.float16, 8, False)],
)
def test_small_and_float16_steps_go_to_inductor(dtype, heads, expected):
    args = delta_inputs("cpu", 1, heads, 128, 128, dtype, groups=2)
    assert in_cpp(normed, *args) == expected


def test_other_batch_sizes_and_special_values(any_size):
    compiled = torch.compile(plain, backend="fuserope", dynamic=True)
    with fuserope.record() as report:
        for batch in (3, 2, 13):
            _, k, v, gate, _, state = ours = delta_inputs("cpu", batch)
            v[0, 0, 0], k[0, 1, 3], state[1, 0, 2, 5] = torch.inf, torch.nan, -torch.inf
            gate[1, 1] = -torch.inf
            theirs = [x.clone() for x in ours]
            assert_close((compiled(*ours), ours), (plain(*theirs), theirs), equal_nan=True)
    assert ["#pragma omp" in fused.kernel_source for fused in report.fused] == [True]


def test_a_state_inside_a_pool_leaves_its_neighbours_alone(any_size):
    def second_layer(q, k, v, gate, beta, pool):
        return plain(q, k, v, gate, beta, pool[:, 1, :, :16, 3:27])

    assert in_cpp(second_layer, *delta_inputs("cpu")[:5], torch.randn(2, 3, 4, 20, 30))


def test_without_the_loops_inductor_compiles_the_step(any_size, monkeypatch, fresh_verdicts):
    def fail(*args, **kwargs):
        raise OSError("no compiler")

    monkeypatch.setattr(executable, "build", fail)
    assert not in_cpp(plain, *delta_inputs("cpu"))


@pytest.mark.parametrize("step", [values_first, drafts])
def test_a_state_with_adjacent_keys_keeps_its_nodes_unless_strict(step):
    *tokens, state = delta_inputs("cpu")
    args = *tokens, state.mT.contiguous().mT
    report = assert_fuses(step, *args, count=1, backend="fuserope")
    assert [miss.reason for miss in report.missed] == ["left_to_inductor"] and not report.fused
    assert assert_fuses(step, *args, backend="fuserope", options={"fuserope.strict": True}).fused


@pytest.mark.parametrize(
    ("step", "channels", "options", "left"),
    [
        (concatenated, 2048, {}, True),
        (concatenated, 2040, {}, False),
        (concatenated, 2048, {"fuserope.strict": True}, False),
        (concatenated, 2048, {"fuserope.exact": True}, False),
        (rolled, 2048, {}, False),
    ],
)
def test_a_large_call_of_atens_convolution_keeps_its_nodes(step, channels, options, left):
    args = conv_inputs("cpu", 2, channels)
    report = assert_fuses(step, *args, count=1, backend="fuserope", options=options)
    assert [miss.reason for miss in report.missed] == ["left_to_inductor"] * left
