"""Without a GPU, the interpreter must give what ATen's CUDA kernels gave for the same inputs."""

import json
from dataclasses import replace

import pytest
import torch

from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.sizes import Hints
from fuserope.kernels.exact.probes import candidates
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import lower
from fuserope.kernels.schedule import sections
from fuserope.kernels.target import Target, interpreting

from support import recorded

pytestmark = [
    pytest.mark.interpreted,
    pytest.mark.skipif(not interpreting(), reason="runs with TRITON_INTERPRET=1"),
]


def matches(case, monkeypatch, change=lambda order: order):
    """The interpreter has neither of the GPU's approximations, so the recording avoids both."""
    texts = {"exponential": "tl.exp({0}.to(tl.float64)).to({0}.dtype)"}
    for op, text in (texts | ({"rsqrt": "{}"} if case.op == "rms_scale" else {})).items():
        monkeypatch.setitem(PRIMITIVES, op, replace(PRIMITIVES[op], triton={"any": text}))
    known = json.loads(recorded.FILE.read_text())
    plan = recorded.plan_of(case, tensors := recorded.inputs(case, known["exponents"]))
    choice = change(candidates(value := plan.outputs[0].value, Hints(()))[0])
    lowered = lower(plan, (), {value: choice}, Target("interpreter"))
    (result,) = Executable(plan, lowered, torch.device("cpu")).bind(()).call(*tensors)
    bits, bounds = recorded.first_bits(result), torch.tensor(known[str(case)])
    return bool(((bounds[0] <= bits) & (bits <= bounds[-1])).all())


@pytest.mark.parametrize("case", recorded.CASES, ids=str)
def test_a_kernel_adds_in_atens_order(case, monkeypatch):
    assert matches(case, monkeypatch)


@pytest.mark.parametrize(
    "case", [x for x in recorded.CASES if x.shape[-1] in (1024, 1536)], ids=str
)
def test_a_wide_row_has_the_same_order_in_a_loop(case, monkeypatch):
    monkeypatch.setattr(sections, "MAX_LOADS", 0)
    assert matches(case, monkeypatch)


@pytest.mark.parametrize("op", ["sum", "norm2", "rms_scale", "softmax", "nll_loss"])
def test_another_order_is_noticed(op, monkeypatch):
    case = next(case for case in recorded.CASES if case.op == op)
    assert not matches(case, monkeypatch, lambda order: replace(order, folds=order.folds[::-1]))
