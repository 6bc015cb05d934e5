"""The kernels compile for each kind of GPU, and move memory 16 bytes at a time."""

import pytest
import torch

from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.target import Target
from fuserope.ops import conv, delta
from fuserope.ops.rows import Rows
from fuserope.patterns.decode.pattern import CausalConv, GatedDelta

from support.decode_ops import delta_tokens
from support.decode_steps import concatenated, conv_inputs, delta_inputs, gated_norm, normed
from support.plans import cuda_plan, machine_code, programs

pytest.importorskip("triton")

TARGETS = [Target("cuda", 80), Target("cuda", 90), Target("cuda", 120), Target("hip", "gfx942")]


def generated(function, args, pattern, target):
    """The kernel that a GPU would get."""
    (program,) = programs(cuda_plan(function, *args, pattern=pattern), target)
    return kernel_of(program)


def exact_delta(target, step=normed):
    args = delta_inputs("cpu", 1, 4, 128, 128, torch.bfloat16, groups=2)
    return generated(step, args, GatedDelta, target)


def with_its_norm(target):
    return exact_delta(target, gated_norm)


def exact_conv(target):
    args = conv_inputs("cpu", 64, 4096, dtype=torch.bfloat16)
    return generated(concatenated, args, CausalConv, target)


def public_delta(*_):
    tokens = delta_tokens(1, 4, "cpu", torch.bfloat16, keys=128, values=128)
    slots = torch.zeros(3, 2, dtype=torch.int32)
    rows = Rows(torch.zeros(4, dtype=torch.int64), slots, slots[:, 0] == 0, slots[:, 0])
    given = delta.Arguments(*tokens, torch.zeros(3, 2, 128, 128), None, True)
    return delta.request(given, rows, tokens[2]).kernel()


def public_conv(*_):
    x, slots = torch.zeros(64, 1024, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.int32)
    rows = Rows(torch.zeros(4, dtype=torch.int64), slots, slots == 0, slots)
    given = conv.Arguments(x, torch.zeros(3, 1024, 5), x[:4].t(), x[0], "silu")
    return conv.request(given, rows, x).kernel()


@pytest.mark.parametrize(
    "make", [exact_delta, with_its_norm, exact_conv, public_delta, public_conv]
)
def test_builds_everywhere_with_wide_accesses(make):
    for target in TARGETS:
        compiled = make(target).compile(target)
        if target.backend == "cuda":
            assert "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]


@pytest.mark.parametrize("make", [exact_delta, with_its_norm, public_delta])
def test_the_state_stays_in_registers(make, tmp_path):
    target = Target("cuda", 90)
    compiled = make(target).compile(target)
    assert compiled.metadata.shared <= 2048 and "STL" not in machine_code(compiled, tmp_path)


def test_blackwells_assembler_contracts_nothing_in_an_exact_step(tmp_path):
    target = Target("cuda", 100)
    compiled = exact_delta(target).compile(target)
    assert machine_code(compiled, tmp_path).count("FFMA2") <= compiled.asm["ptx"].count(
        "fma.rn.f32x2"
    )
