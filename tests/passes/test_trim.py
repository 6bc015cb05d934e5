"""Calls that do nothing, or repeat a small one, are gone."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import assert_as_eager


def glue(x):
    return x.neg() * 3 + 1


def calls(function, name, *args):
    report = assert_as_eager(lambda run: run(*(x.clone() for x in args)), function)
    lines = report.graphs[0].after.splitlines()
    return sum(f"{name}(" in line for line in lines if "#" not in line)


@pytest.mark.parametrize(("training", "left"), [(False, 0), (True, 1)])
def test_only_an_idle_dropout_goes(training, left, device):
    def model(x):
        return glue(F.dropout(x @ x, 0.5, training) @ x)

    assert calls(model, "dropout", torch.randn(8, 8, device=device)) == left


def test_a_change_of_layout_stays_although_its_example_needs_none(device):
    def model(x):
        return glue(x.cumsum(0).to(memory_format=torch.contiguous_format).cumsum(1))

    assert calls(model, "to", torch.randn(8, 8, device=device)) == 1


@pytest.mark.parametrize(("writes", "left"), [(False, 1), (True, 2)])
def test_a_small_value_is_computed_once_unless_its_input_changes(writes, left, device):
    def model(x, w):
        first = F.silu(x) @ w
        if writes:
            x.cumsum_(0)
        return glue(F.silu(x) @ first)

    assert calls(model, "silu", *torch.randn(2, 8, 8, device=device)) == left
