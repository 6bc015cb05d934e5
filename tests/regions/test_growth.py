"""How far a region grows, and which rotations share a call."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fuserope.graph.node_info import GraphInfo
from fuserope.kernels.target import interpreting
from fuserope.testing import assert_fuses, assert_refuses

from support.programs import rms, rope, rope_qk
from support.spellings import NORMS, ROTATIONS, assigned, rotate_half
from support.variants import with_formulas


@pytest.fixture(
    params=[
        "pytorch",
        pytest.param("kernel", marks=pytest.mark.interpreted),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def randn(request):
    """Draws tensors on which the plan runs as PyTorch ops, in the interpreter, or on a GPU."""
    if request.param != "cuda" and interpreting() != (request.param == "kernel"):
        pytest.skip("runs in the other pass")
    device = "cuda" if request.param == "cuda" else "cpu"
    return lambda *shape, dtype=torch.bfloat16: torch.randn(shape).to(device, dtype)


def remaining(report):
    """The calls that are left in the rewritten graph, besides fused ones and unpacking."""
    calls = re.findall(r"^ +\w+(?:: .*?)? = ([\w.]+)\(", report.graphs[0].after, re.MULTILINE)
    return [
        call for call in calls if not re.fullmatch(r"input|getitem|fuserope\..*|.*\.item", call)
    ]


def assert_one_call_does_all(function, *args, **options):
    report = assert_fuses(function, *args, count=1, **options)
    assert not remaining(report)
    return report


@pytest.mark.parametrize("turn", ROTATIONS)
def test_spelling(turn, randn):
    def function(q, k, cos, sin):
        return turn(q, cos, sin), turn(k, cos, sin)

    assert_fuses(
        function, randn(2, 4, 5, 16), randn(2, 2, 5, 16), randn(5, 8), randn(5, 8), count=1
    )


def with_a_factor(x, cos, sin):
    out = x * cos.repeat(1, 2)
    out[..., :8].addcmul_(x[..., 8:], sin, value=-1)
    out[..., 8:].add_(x[..., :8] * sin, alpha=0.3)
    return out


def viewed_as_complex(x, cos, sin):
    turned = x[..., :8].float().view(torch.complex64) * cos.float().view(torch.complex64)
    return turned.view(torch.float32).type_as(x)


def complex_in_place(x, cos, sin):
    wide, phase = x.float(), torch.view_as_complex(cos.float().unflatten(-1, (4, 2)))
    torch.view_as_complex(wide.unflatten(-1, (8, 2)))[..., :4].mul_(phase)
    return wide.type_as(x)


def after_a_variance(x, cos, sin):
    centred = x.float() - x.float().mean(-1, keepdim=True)
    return rotate_half(centred * torch.rsqrt(centred.var(-1, False, True) + 1e-5), cos, sin)


def after_a_root(x, cos, sin):
    return rotate_half(x * x.square().mean(-1, keepdim=True).add(0.01).pow(-0.5), cos, sin)


@pytest.mark.parametrize(
    "turn", [with_a_factor, viewed_as_complex, complex_in_place, after_a_variance, after_a_root]
)
def test_rarer_spelling(turn, randn):
    assert_one_call_does_all(turn, randn(2, 4, 5, 16), randn(5, 8), randn(5, 8))


def test_a_step_of_a_triangular_solve_is_no_rotation():
    def function(matrix):
        row, block = matrix[..., 2, :2].clone(), matrix[..., :2, :2].clone()
        return (row.unsqueeze(-1) * block).sum(-2)

    assert not assert_refuses(function, torch.randn(3, 4, 5, 5)).missed


def test_a_weighted_sum_is_no_rotation():
    def function(weights, a, b):
        return weights[0] * a + weights[1] * b

    assert not assert_refuses(function, torch.randn(2), torch.randn(4, 8), torch.randn(4, 8)).missed


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_norm(norm, after, randn):
    def function(x, w, cos, sin):
        return norm(rope(x, cos, sin), w) if after else rope(norm(x, w), cos, sin)

    report = assert_one_call_does_all(
        function, randn(3, 5, 16), randn(16), randn(5, 16), randn(5, 16)
    )
    assert report.fused[0].norm.endswith("after the rotation") == after


@pytest.mark.parametrize("heads", [12, 64])
@pytest.mark.parametrize("turn", [rotate_half, assigned])
def test_norm_across_all_heads(turn, heads, randn):
    def function(x, w, cos, sin):
        return turn(F.rms_norm(x, w.shape, w).unflatten(-1, (heads, 128)), cos, sin)

    args = randn(2, heads * 128), randn(heads * 128), randn(2, 1, 64), randn(2, 1, 64)
    report = with_formulas(assert_one_call_does_all, function, *args)
    assert f"over {heads * 128} channels" in report.fused[0].norm


@pytest.mark.parametrize("dynamic", [False, True])
def test_two_streams_with_four_norms(dynamic, randn):
    def function(q, k, text_q, text_k, cos, sin):
        q, k = torch.cat((rms(text_q), rms(q)), 1), torch.cat((rms(text_k), rms(k)), 1)
        return rope_qk(q, k, cos, sin)

    streams = [randn(1, tokens, 3, 16) for tokens in (9, 9, 4, 4)]
    assert_one_call_does_all(
        function, *streams, randn(13, 1, 16), randn(13, 1, 16), dynamic=dynamic
    )


def test_dynamic_sizes_that_only_a_guard_makes_equal(randn):
    def function(x, text, image):
        phase = torch.view_as_complex(torch.cat((text, image)).float())
        return torch.view_as_real(torch.view_as_complex(x.float()) * phase.exp())

    assert_fuses(function, randn(3, 12, 4, 2), randn(5, 4, 2), randn(7, 4, 2), dynamic=True)


@pytest.mark.parametrize("turn", [t for t in ROTATIONS if t.__name__.startswith("matrix")])
def test_a_dynamic_table_width_is_fixed_with_the_head_size(turn, randn):
    args = randn(2, 3, 5, 8), randn(5, 4), randn(5, 4)
    assert_fuses(turn, *args, count=1, dynamic=True)


def test_one_shared_key_head_with_its_cat(randn):
    def function(q, k_rest, k_rope, cos, sin):
        q_rope, k_rope = rope_qk(q[..., 16:], k_rope, cos, sin)
        k = torch.cat((k_rest, k_rope.expand(-1, 3, -1, -1)), -1)
        return torch.cat((q[..., :16], q_rope), -1), k

    args = randn(2, 3, 5, 24), randn(2, 3, 5, 16), randn(2, 1, 5, 8), randn(5, 8), randn(5, 8)
    assert_one_call_does_all(function, *args)


def test_values_too_with_tables_for_each_head(randn):
    def function(q, k, v, cos, sin):
        return *rope_qk(q, k, cos, sin), rope(v, cos, sin)

    assert_one_call_does_all(function, *(randn(2, 3, 5, 8) for _ in range(5)))


def test_a_norm_that_also_feeds_v_becomes_an_output(randn):
    def function(x, weight, cos, sin):
        x = rms(x)
        v = F.linear(x, weight)
        return rope(x, cos, sin), v

    report = assert_fuses(function, randn(5, 8), randn(8, 8), randn(5, 8), randn(5, 8), count=1)
    assert ["linear" in line for line in remaining(report)] == [True]


def by_index_copy(cache, at, k):
    cache.index_copy_(2, at, k)


def by_index(cache, at, k):
    cache[:, :, at] = k


def by_slice(cache, at, k):
    cache[:, :, 3:6] = k


def cached(write):
    def function(q, k, cos, sin, cache, at):
        q, k = rope_qk(rms(q), rms(k), cos, sin)
        write(cache, at, k)
        return q * 0.25

    return function


def cache_arguments(randn, positions):
    q, cache = randn(2, 4, 3, 16), randn(2, 2, 9, 16)
    at = torch.tensor(positions, device=q.device)
    return q, randn(2, 2, 3, 16), randn(3, 16), randn(3, 16), cache, at


@pytest.mark.parametrize("write", [by_index_copy, by_index, by_slice])
def test_scale_and_cache_write_share_the_launch(write, randn):
    report = assert_one_call_does_all(cached(write), *cache_arguments(randn, [8, 0, 4]))
    assert report.fused[0].kernel_source.count("def rope_") == 1


def test_a_negative_position_counts_from_the_end(randn):
    assert_one_call_does_all(cached(by_index), *cache_arguments(randn, [-1, 0, -4]))


@pytest.mark.interpreted
@pytest.mark.parametrize("positions", [[9, 2, 0], [1, 2, -10]])
@pytest.mark.parametrize("write", [by_index_copy, by_index])
def test_a_position_out_of_range_raises_and_spares_the_neighbours(write, positions):
    q, k, cos, sin, _, at = cache_arguments(torch.randn, positions)
    pool = torch.randn(3, 2, 2, 9, 16)
    before = pool.clone()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        torch.compile(cached(write), backend="fuserope")(q, k, cos, sin, pool[1], at)
    assert torch.equal(pool[::2], before[::2])


BAD_POSITION = """
import torch, fuserope
from support.programs import rope

def step(k, cos, sin, cache, at):
    cache.index_copy_(1, at, rope(k, cos, sin))

args = [torch.randn(shape, device="cuda") for shape in ((2, 3, 16), (3, 16), (3, 16), (2, 9, 16))]
compiled = torch.compile(step, backend="fuserope")
for positions in [8, 0, 4], [9, 0, 4]:
    with fuserope.record() as report:
        compiled(*args, torch.tensor(positions, device="cuda"))
    torch.cuda.synchronize()
    print("passed with", *(call.layout for call in report.fused), flush=True)
"""


@pytest.mark.gpu
def test_a_position_out_of_range_asserts_on_the_device():
    """In a process of its own, which can use the GPU no more."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    command, environment = [sys.executable, "-c", BAD_POSITION], os.environ | {"PYTHONPATH": paths}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.count("passed with") == 1 and "in place" in result.stdout, result.stderr
    assert result.returncode and "device-side assert" in result.stderr, result.stderr


@pytest.mark.parametrize(("dim", "launches"), [(32, 1), (72, 2)])
def test_written_back_into_its_input(dim, launches, randn):
    def function(x, cos, sin):
        x[:, 2:] = rope(x[:, 2:], cos, sin)

    report = assert_one_call_does_all(function, randn(3, 7, dim), randn(5, dim), randn(5, dim))
    assert report.fused[0].kernel_source.count("def rope_") == launches


def test_a_written_input_that_overlaps_another_at_run_time(randn):
    def function(x, out, cos, sin):
        out.copy_(rope(x, cos, sin))

    compiled, tables = torch.compile(function, backend="fuserope"), (randn(8), randn(8))
    compiled(randn(4000, 8), randn(4000, 8), *tables)
    ours = randn(4001, 8)
    theirs = ours.clone()
    compiled(ours[:-1], ours[1:], *tables)
    function(theirs[:-1], theirs[1:], *tables)
    assert torch.equal(ours, theirs)


def test_an_index_in_a_buffer(randn):
    def function(x, partner, sign, cos, sin):
        return x * cos + x[..., partner] * sign * sin

    x = randn(3, 5, 8)
    partner = torch.arange(8, device=x.device).roll(4)
    assert_one_call_does_all(function, x, partner, randn(8), randn(5, 8), randn(5, 8))


def test_an_index_as_a_list(randn):
    def function(x, cos, sin):
        return x * cos + x[..., [1, 0, 3, 2]] * sin

    assert_one_call_does_all(function, randn(3, 5, 4), randn(5, 4), randn(5, 4))


def test_reading_only_the_dtype_or_size_keeps_nothing_alive(randn):
    def function(x, y, cos, sin):
        x = rms(x)
        return rope(x, cos, sin), y.type_as(x), y.view(x.size(0), -1)

    args = randn(3, 5, 8), randn(6, dtype=torch.float32), randn(5, 8), randn(5, 8)
    report = assert_fuses(function, *args, count=1, dynamic=True)
    assert not any("rsqrt" in call for call in remaining(report))
    assert report.fused[0].layout.count("bf16[") == 1 and "×" not in report.fused[0].layout


def test_each_attention_gets_its_own_call(randn):
    def function(q, k, other_q, other_k, cos, sin):
        first = F.scaled_dot_product_attention(*rope_qk(q, k, cos, sin), k)
        return first, F.scaled_dot_product_attention(*rope_qk(other_q, other_k, cos, sin), k)

    assert_fuses(
        function, *(randn(1, 2, 5, 8) for _ in range(4)), randn(5, 8), randn(5, 8), count=2
    )


def test_a_sum_of_a_value_with_itself_is_no_rotation():
    def function(x, cos, sin):
        lo, hi = x.chunk(2, -1)
        turned = torch.cat((-hi, lo), -1) * sin
        return rope(x, cos, sin), turned + turned

    assert not assert_fuses(function, *(torch.randn(2, 4, 8) for _ in range(3)), count=1).missed


def test_equal_layers_share_one_op():
    def function(x, weight, cos, sin):
        for _ in range(12):
            x = F.linear(rope(rms(x), cos, sin), weight)
        return x

    report = assert_fuses(function, *(torch.randn(8, 8) for _ in range(4)), count=12)
    assert len({record.op for record in report.fused}) == 1


def test_a_layer_does_not_examine_the_other_users_of_its_tables():
    def examined(layers):
        def function(x, weight, angles):
            cos, sin = (table.to(x.dtype) for table in (angles.cos(), angles.sin()))
            for _ in range(layers):
                x = F.linear(rope(x, cos, sin), weight)
            return x

        args = *torch.randn(2, 8, 8, dtype=torch.bfloat16), torch.randn(8, 8)
        spy = mock.patch.object(
            GraphInfo, "uses_data", autospec=True, side_effect=GraphInfo.uses_data
        )
        with spy as uses_data:
            assert_fuses(function, *args, count=layers)
        return uses_data.call_count

    few, more, most = map(examined, (4, 8, 12))
    assert 0 < most - more <= more - few


def test_a_huge_chain_is_left_alone_and_its_rotation_is_fused():
    def function(x, cos, sin):
        for _ in range(300):
            x = x * 0.999 + 0.001
        return rope(x, cos, sin)

    report = assert_fuses(function, *(torch.randn(4, 8) for _ in range(3)), count=1)
    assert len(report.fused[0].nodes) < 40
