"""Each entry of the table has all its parts, and they agree with each other."""

from dataclasses import fields, replace

import pytest
import torch

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import PRIMITIVES, arithmetic
from fuserope.ir.primitives.entry import Arithmetic
from fuserope.ir.sizes import dense_strides
from fuserope.ir.values import Unsupported
from fuserope.kernels.reference import Reference
from fuserope.kernels.target import interpreting

from support.plans import run_unchecked

SHAPE = (4, 8)


def missing_parts(name, entry):
    optional = {"simplified", "variants", "widens", "cpp"}
    lacking = [
        f.name for f in fields(entry) if f.name not in optional and not getattr(entry, f.name)
    ]
    return lacking + ["triton"] * (isinstance(entry, Arithmetic) and "any" not in entry.triton)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_an_entry_has_all_its_parts(name):
    assert not missing_parts(name, PRIMITIVES[name])


@pytest.mark.parametrize("lack", [{"reference": None}, {"triton": {"hip": "{}"}}])
def test_a_missing_part_is_noticed(lack):
    assert missing_parts("neg", replace(PRIMITIVES["neg"], **lack)) == list(lack)


def alone(name):
    """A plan that applies one operation to its inputs, and such inputs."""
    text = arithmetic.ENTRIES[name].triton["any"]
    text = text if isinstance(text, str) else text.text
    count = text.count("{}") or sum(f"{{{n}}}" in text for n in range(3))
    layout = Layout(SHAPE, dense_strides(SHAPE), torch.float64)
    operands = [values.tensor_input(slot, SHAPE, layout.dtype) for slot in range(count)]
    result = Output(values.pointwise(name, *operands), layout)
    inputs = [torch.rand(SHAPE, dtype=layout.dtype) + 0.25 for _ in operands]
    return Plan("cpu", (layout,) * count, 0, 0, (result,)), inputs


@pytest.mark.interpreted
@pytest.mark.parametrize("name", arithmetic.ENTRIES)
def test_the_code_agrees_with_the_reference(name):
    """As C++ in the first pass, and as Triton in the second."""
    plan, inputs = alone(name)
    if interpreting() or arithmetic.ENTRIES[name].cpp:
        torch.testing.assert_close(run_unchecked(plan, inputs), Reference(plan)(*inputs))
    else:
        with pytest.raises(Unsupported, match=f"have no {name}"):
            run_unchecked(plan, inputs)
