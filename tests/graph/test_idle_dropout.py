"""A dropout that drops nothing returns its argument, though torch's fake one returns a copy."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import assert_as_eager, reasons

IDLE = {
    "eval": lambda x: F.dropout(x, 0.5, training=False),
    "zero": lambda x: F.dropout(x, 0.0),
    "builtin": lambda x: torch.dropout(x, 0.5, False),
}


def read_after_a_write(drop, x, w):
    y = x @ w
    y.add_(x.double().float())
    return drop(torch.cat([x, y])) @ w


def argument_of_an_activation(drop, x, w):
    y = x @ w
    return F.gelu(drop(y)) @ w, y @ w


def written_through(drop, x, w):
    y = x @ w
    before = y * 2 + 1
    drop(y)[1:].t().mul_(3)
    return before * y


def given_a_gradient(drop, x, w):
    y = x @ w.detach()
    drop(y)[0] = w[0]
    return drop(y).sin() * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("program", "idle"),
    [
        (read_after_a_write, "eval"),
        (argument_of_an_activation, "zero"),
        (written_through, "builtin"),
        (given_a_gradient, "eval"),
    ],
)
def test_results_are_eagers(program, idle, dynamic, device):
    def scenario(run):
        x, w = torch.randn(3, 8, device=device), torch.randn(8, 8, device=device)
        if program is not given_a_gradient:
            return run(x, w)
        return torch.autograd.grad(run(x, w.requires_grad_()).sum(), w)

    report = assert_as_eager(scenario, lambda x, w: program(IDLE[idle], x, w), dynamic=dynamic)
    assert reasons(report) <= ({"gradient_differs"} if program is given_a_gradient else set())
