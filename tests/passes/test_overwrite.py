"""A lone activation works in place where nothing can tell."""

import pytest
import torch
import torch.nn.functional as F

import fuserope

CASES = {
    "dead": (lambda x, w: F.gelu(x @ w, approximate="tanh") @ w, True),
    "an input": (lambda x, w: F.gelu(x) @ w, False),
    "returned": (lambda x, w: torch.mm(F.gelu(h := x @ w) @ w, h.T[:, :4]), False),
    "a part": (lambda x, w: F.gelu((x @ w)[1:]) @ w, False),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_only_a_dead_input_is_overwritten(name, device):
    function, overwrites = CASES[name]
    args = torch.randn(4200, 64, device=device), torch.randn(64, 64, device=device)
    with fuserope.record() as report:
        got = torch.compile(function, backend="fuserope")(*args)
    assert torch.equal(got, function(*args))
    assert ("gelu_(" in report.graphs[0].after) == overwrites
