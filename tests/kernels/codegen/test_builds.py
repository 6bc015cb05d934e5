"""Kernels built for real GPUs, without one. The interpreter cannot show these faults."""

import os
import re
from dataclasses import replace

import pytest
import torch

import fuserope
from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.target import HAS_TRITON, Target
from fuserope.patterns.glue.pattern import Glue
from fuserope.testing import assert_glue

from support import glue, spellings
from support.plans import cuda_plan, machine_code, programs, runner_of

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
TARGETS = [*(Target("cuda", arch) for arch in (80, 90, 100, 120)), Target("hip", "gfx942")]
HOPPER = Target("cuda", 90)


def plan_of(turn, norm=None, tables=torch.bfloat16, tokens=1024, dim=128):
    def function(q, k, w, cos, sin):
        q, k = (norm(x, w) if norm else x for x in (q, k))
        return turn(q, cos, sin).type_as(q), turn(k, cos, sin).type_as(k)

    q, k = (torch.randn(1, tokens, heads, dim).bfloat16() for heads in (8, 2))
    cos, sin = (torch.randn(tokens, 1, dim // 2).to(tables) for _ in range(2))
    return cuda_plan(function, q, k, torch.randn(dim).bfloat16(), cos, sin)


def assembly(plan, target):
    (program,) = programs(plan, target)
    return kernel_of(program).compile(target).asm["ptx" if target.backend == "cuda" else "amdgcn"]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))
def test_no_product_is_contracted_into_a_sum(target):
    code = assembly(plan_of(spellings.rotate_half, tables=torch.float32), target)
    assert re.search(r"\b(mul\.rn\.f32|v_(pk_)?mul_f32)", code)
    assert not re.search(r"\b(fma\.rn\.f32|v_(pk_)?(fma|fmac|mac)_f32)", code)


@pytest.mark.parametrize("target", TARGETS[:-1], ids=lambda target: str(target.arch))
@pytest.mark.parametrize("turn", [spellings.matrix_columns, spellings.rolled, spellings.flipped])
def test_the_assembler_contracts_nothing_either(turn, target, tmp_path):
    (program,) = programs(plan_of(turn, tables=torch.float32), target)
    code = machine_code(kernel_of(program).compile(target), tmp_path)
    assert "FMUL" in code and "FFMA" not in code


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))
def test_a_norm_builds(target):
    plan = plan_of(spellings.rotate_half, spellings.round_then_weigh)
    (program,) = programs(plan, target)
    assert kernel_of(program).compile(target).kernel


@pytest.mark.parametrize("norm", spellings.NORMS)
def test_a_statistic_meets_half_of_the_channels_in_its_own_dtype(norm):
    code = assembly(plan_of(spellings.matrix_columns, norm, dim=64), HOPPER)
    assert "shfl.sync" in code and "mul.rn.bf16x2" in code


@pytest.mark.parametrize("norm", [None, spellings.library_rms, spellings.round_then_weigh])
@pytest.mark.parametrize("turn", [spellings.rotate_half, spellings.assigned])
def test_stores_are_16_bytes_wide_and_nothing_goes_through_shared_memory(turn, norm):
    code = assembly(plan_of(turn, norm), HOPPER)
    assert set(re.findall(r"st\.global\S*", code)) == {"st.global.v4.b32"}
    assert "ld.global.v4.b32" in code and "st.shared" not in code


def test_a_small_region_is_spread_over_twice_the_threads():
    code = assembly(plan_of(spellings.rotate_half, tokens=16), HOPPER)
    assert set(re.findall(r"st\.global\S*", code)) == {"st.global.v2.b32"}


@pytest.mark.parametrize("damaged", ["*.cubin", "rope*.json", "__grp__*.json"])
def test_a_truncated_cache_file_is_passed_over(damaged, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (program,) = programs(plan_of(spellings.rotate_half), HOPPER)
    whole = kernel_of(program).compile(HOPPER).kernel
    (path,) = tmp_path.rglob(damaged)
    os.truncate(path, path.stat().st_size - 9)
    with kernel_of(program).built(HOPPER) as compiled:
        assert len(compiled.kernel) == len(whole)
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path)


def test_bfloat16_arithmetic_is_packed_where_the_gpu_has_it():
    plan = plan_of(spellings.rotate_half)
    assert "mul.rn.bf16x2" in assembly(plan, HOPPER)
    assert "mul.rn.bf16x2" not in assembly(plan, Target("cuda", 80))


@pytest.mark.parametrize("name", ["l2", "modulated", "two norms"])
def test_a_wide_row_builds_with_whole_vectors(name):
    (region,) = fuserope.explain(glue.NORMS[name])(*glue.inputs(3, 1152, torch.bfloat16)).glue
    plan = replace(runner_of(region).plan, device="cuda")
    assert "st.global.v2" in assembly(plan, HOPPER)


CASTS = {
    "int64 to bfloat16": (torch.int64, lambda x: x.bfloat16(), "f32.s64"),
    "int32 to bfloat16": (torch.int32, lambda x: x.bfloat16(), "f32.s32"),
    "int64 through float32": (torch.int64, lambda x: x.float().half(), "f32.s64"),
    "int64 through float64": (torch.int64, lambda x: x.double().float(), "f64.s64"),
}


@pytest.mark.parametrize("name", CASTS)
def test_an_integer_is_rounded_at_each_step_of_a_cast(name):
    dtype, cast, first = CASTS[name]
    x = torch.ones(64, 64, dtype=dtype)
    code = assembly(cuda_plan(lambda x: cast(torch.where(x > 0, x, -x)), x, pattern=Glue), HOPPER)
    assert set(re.findall(r"cvt\.rn\.(\w+\.s\d+)", code)) == {first} and "add.rn.f" not in code


@pytest.mark.parametrize("name", CASTS)
def test_an_integer_just_above_a_tie_has_eagers_bits(name, kernel_device):
    dtype, cast, _ = CASTS[name]
    ties = [2**24 + 2**16 + 1, *[2**60 + 2**36 + 1] * (dtype == torch.int64)]
    x = torch.tensor(ties * 64, dtype=dtype, device=kernel_device)
    assert_glue(lambda x: cast(torch.where(x > 0, x, -x)), x, count=1)
