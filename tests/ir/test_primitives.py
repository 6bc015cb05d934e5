"""Each entry of the table has all its parts, and they agree with each other."""

from dataclasses import fields, replace

import pytest
import torch

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import PRIMITIVES, arithmetic, logic
from fuserope.ir.primitives.entry import Arithmetic
from fuserope.ir.sizes import Hints, dense_strides
from fuserope.kernels import reference
from fuserope.kernels.launch.executable import Executable

LEAVES = {"input", "argument", "number", "table", "full", "nothing", "iota"}
STEPPED = {"lookup", *logic.ENTRIES} - {"select"}
"""Their results are masks, integers or bit patterns, which have no gradient."""
SHAPE = (4, 8)


def missing_parts(name, entry):
    optional = {"simplified", "variants"} | ({"derivative"} if name in LEAVES | STEPPED else set())
    lacking = [
        f.name for f in fields(entry) if f.name not in optional and not getattr(entry, f.name)
    ]
    return lacking + ["triton"] * (isinstance(entry, Arithmetic) and "any" not in entry.triton)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_an_entry_has_all_its_parts(name):
    assert not missing_parts(name, PRIMITIVES[name])


@pytest.mark.parametrize("lack", [{"cpp": ""}, {"derivative": None}, {"triton": {"hip": "{}"}}])
def test_a_missing_part_is_noticed(lack):
    assert missing_parts("neg", replace(PRIMITIVES["neg"], **lack)) == list(lack)


def alone(name):
    """A plan that applies one operation to its inputs, and such inputs."""
    cpp = arithmetic.ENTRIES[name].cpp
    count = cpp.count("{}") or sum(f"{{{n}}}" in cpp for n in range(3))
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
    kernels = Executable(plan, FormulaChoice(False, ()).lower, lambda _: None)
    torch.testing.assert_close(kernels.run(inputs), reference.run(plan, inputs))


@pytest.mark.parametrize("name", arithmetic.ENTRIES)
def test_the_derivative_agrees_with_autograd(name):
    plan, inputs = alone(name)
    incoming = torch.randn_like(inputs[0])
    got = reference.run(backward_plan(plan, [True] * len(inputs), Hints(())), [*inputs, incoming])
    (result,) = reference.run(plan, [x.requires_grad_() for x in inputs], traced=True)
    want = torch.autograd.grad(result, inputs, incoming, materialize_grads=True)
    torch.testing.assert_close(got, want)
