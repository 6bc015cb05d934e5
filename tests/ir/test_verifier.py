"""The verifier accepts a sound plan, and names the fault of a malformed one."""

from dataclasses import replace

import pytest
import torch

from fuserope.ir import values
from fuserope.ir.attributes import Axis, Combiner, Permutation
from fuserope.ir.plan import Layout, Output, Plan, Write
from fuserope.ir.sizes import dense_strides, symbol
from fuserope.ir.verifier import verify_plan

LAYOUT = Layout((4, 8), (8, 1), torch.float32)
X = values.tensor_input(0, LAYOUT.shape, LAYOUT.dtype)


def returning(value):
    layout = Layout(value.shape, dense_strides(value.shape), value.dtype)
    return Plan("cpu", (LAYOUT,), 0, 0, (Output(value, layout),))


def raw(op, args, attrs=(), shape=X.shape):
    return values.make(op, args, attrs, shape, X.dtype)


MALFORMED = [
    (raw("cbrt", [X]), "is no primitive"),
    (values.reduce(X, Combiner.SUM, None), "is no primitive"),
    (raw("flip", [X], Permutation([0, 1])), "needs Axis"),
    (raw("flip", [X, X], Axis(0)), "has 2 arguments"),
    (raw("add", []), "has 0 arguments"),
    (values.times(X, values.argument(0)), "is no number of the call"),
    (values.tensor_input(1, X.shape, X.dtype), "is no tensor of the call"),
    (values.tensor_input(0, X.shape, torch.float16), "is no tensor of the call"),
    (raw("flip", [X], Axis(2)), "names a dimension that it lacks"),
    (raw("permute", [X], Permutation([1, 1])), "is no permutation"),
    (raw("reshape", [X], shape=(5, 8)), "cannot come from an argument of shape"),
    (raw("add", [X, values.narrow(X, 0, 0, 2)]), "cannot come from an argument of shape"),
    (raw("expand", [X], shape=(2, 4, 8)), "cannot come from an argument of shape"),
]


@pytest.mark.parametrize(("value", "words"), MALFORMED, ids=str)
def test_a_malformed_value_is_named(value, words):
    with pytest.raises(ValueError, match=words):
        verify_plan(returning(value))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"outputs": (Output(X, replace(LAYOUT, dtype=torch.int32)),)}, "does not fit"),
        ({"outputs": (Output(X, replace(LAYOUT, shape=(8, 4))),)}, "does not fit"),
        ({"writes": (Write(values.narrow(X, 0, 0, 2), X),)}, "does not fit"),
        ({"inputs": (replace(LAYOUT, strides=(1,)),)}, "lacks a stride"),
    ],
)
def test_a_value_must_fit_its_memory(change, words):
    verify_plan(sound := returning(values.flip(X, 0)))
    with pytest.raises(ValueError, match=words):
        verify_plan(replace(sound, **change))


def test_a_dynamic_size_may_equal_any_other():
    """Dynamo's guards can make the two equal."""
    verify_plan(replace(returning(raw("neg", [X], shape=(symbol(0), 8))), symbols=1))
