"""The kernels compile for each kind of GPU, and move memory 16 bytes at a time."""

import pytest
import torch

from fuserope.ir.decode import StepPlan
from fuserope.kernels.custom_ops import prepare as preparing
from fuserope.kernels.decode.emit import Stage, StepPrinter
from fuserope.kernels.decode.orders import Method, sum_order
from fuserope.kernels.decode.program import choose_tile, make_kernel
from fuserope.kernels.decode_ops import conv, delta
from fuserope.kernels.decode_ops.rows import Rows
from fuserope.kernels.target import Target

from support.decode_ops import delta_tokens
from support.decode_steps import concatenated, conv_inputs, delta_inputs, normed
from support.plans import machine_code

pytest.importorskip("triton")

TARGETS = [Target("cuda", 80), Target("cuda", 90), Target("cuda", 120), Target("hip", "gfx942")]


def generated(function, args, monkeypatch, target):
    """The kernel that a GPU would get under `fuserope_eager`, for the plan found on the CPU."""
    requests, prepare = [], preparing.prepare
    monkeypatch.setattr(preparing, "prepare", lambda *x: requests.append(x[0]) or prepare(*x))
    torch.compiler.reset()
    outputs = torch.compile(function, backend="fuserope_eager")(*args)
    plan = next(request.plan for request in requests if isinstance(request.plan, StepPlan))
    inputs = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype) for x in plan.inputs]
    choices = {}
    for call in plan.calls:
        layout = call.buffers[0].layout
        is_sum = call.op.startswith("sum")
        choices[call] = (
            sum_order(layout.shape, layout, dict(call.arguments)["dim"][0])
            if is_sum
            else Method.FORMULA
        )
    (output,), tile = plan.outputs, choose_tile(plan, plan.extents[0])
    layout = output.layout
    tensors = [*inputs, torch.empty_strided(layout.shape, layout.strides, dtype=outputs.dtype)]
    stage = Stage((*((len(inputs), store) for store in output.stores), *plan.updates), {})
    source = StepPrinter(plan, choices, [x.stride() for x in tensors], tile, target, True).emit(
        stage
    )
    return make_kernel(plan, source, tensors, tile, exact=True)


def exact_delta(monkeypatch, target):
    args = delta_inputs("cpu", 1, 4, 128, 128, torch.bfloat16, groups=2)
    return generated(normed, args, monkeypatch, target)


def exact_conv(monkeypatch, target):
    args = conv_inputs("cpu", 2, 1024, dtype=torch.bfloat16)
    return generated(concatenated, args, monkeypatch, target)


def public_delta(*_):
    tokens = delta_tokens(1, 4, "cpu", torch.bfloat16, keys=128, values=128)
    slots = torch.zeros(3, 2, dtype=torch.int32)
    rows = Rows(torch.zeros(4, dtype=torch.int64), slots, slots[:, 0] == 0, slots[:, 0])
    given = delta.Arguments(*tokens, torch.zeros(3, 2, 128, 128), None, True)
    return delta.request(given, rows, tokens[2]).kernel()


def public_conv(*_):
    x, slots = torch.zeros(64, 1024, dtype=torch.bfloat16), torch.zeros(3, dtype=torch.int32)
    rows = Rows(torch.zeros(4, dtype=torch.int64), slots, slots == 0, slots)
    return conv.request(x, x, torch.zeros(3, 1024, 5), x[:4].t(), x[0], "silu", rows).kernel()


@pytest.mark.parametrize("make", [exact_delta, exact_conv, public_delta, public_conv])
def test_builds_everywhere_with_wide_accesses(make, monkeypatch):
    for target in TARGETS:
        compiled = make(monkeypatch, target).compile(target)
        if target.backend == "cuda":
            assert "ld.global.v4" in compiled.asm["ptx"] and "st.global.v4" in compiled.asm["ptx"]


def test_blackwells_assembler_contracts_nothing_in_an_exact_step(monkeypatch, tmp_path):
    target = Target("cuda", 100)
    compiled = exact_delta(monkeypatch, target).compile(target)
    assert machine_code(compiled, tmp_path).count("FFMA2") <= compiled.asm["ptx"].count(
        "fma.rn.f32x2"
    )
