"""Decode steps with random reads, writes and views between their lines still equal eager."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.testing import assert_fuses, assert_refuses

from support.decode_steps import conv_inputs, delta_inputs

DELTA = """q, k, v, gate, beta, state
decay = gate.exp()[..., None, None]
key = k[..., None] * 0.5
old = state * decay
recalled = (old * key).sum(-2)
delta = (v - recalled) * beta[..., None]
new = old + key * delta[..., None, :]
out = torch.zeros_like(v)
out[:] = (new * q[..., None]).sum(-2)
state.copy_(new)
out = out.bfloat16()"""

CONV = """x, weight, bias, state
window = torch.cat([state, x], -1)
kept = window[..., 1:]
state.copy_(kept)
total = F.conv1d(window, weight[:, None], bias, groups=40)
out = F.silu(total[..., -1:])"""

DISTURBANCES = [
    "{}.mul_(0.5)",
    "{}.tanh_()",
    "{}[0].add_(1)",
    "{}[..., 0] = 0.25",
    "{}.transpose(0, -1)[0].neg_()",
    "seen.append({})",
    "seen.append({}[1:])",
    "seen.append({} * 2)",
    "seen.append({}.cumsum(-1))",
    "{0} = {0}.clone()",
    "{0} = {0}.flip(0)",
    "{0} = {0} * {0}.cos().mean()",
]


def disturbed(template, rng):
    parameters, *lines = template.splitlines()
    for _ in range(rng.randint(1, 3)):
        place = rng.randint(0, len(lines))
        names = parameters.split(", ") + re.findall(r"(?m)^(\w+) =", "\n".join(lines[:place]))
        lines.insert(place, rng.choice(DISTURBANCES).format(rng.choice(names)))
    return "\n    ".join([f"def step({parameters}):", "seen = []", *lines, "return out, seen"])


def observe(function, args):
    """The results and arguments, and which of them share memory."""
    args = [x.clone() for x in args]
    out, seen = function(*args)
    tensors = [out, *seen, *args]
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return tensors, [storages.index(storage) for storage in storages]


@pytest.mark.parametrize(
    ("template", "make"), [(DELTA, delta_inputs), (CONV, conv_inputs)], ids=["delta", "conv"]
)
def test_disturbed_steps(template, make, seeds=range(25)):
    fused = 0
    for seed in seeds:
        source, scope, args = (
            disturbed(template, random.Random(seed)),
            {"torch": torch, "F": F},
            make("cpu"),
        )
        exec(source, scope)
        torch.compiler.reset()  # torch 2.11 counts all such functions towards one recompile limit
        with fuserope.record() as report:
            got = observe(torch.compile(scope["step"], backend="fuserope"), args)
        want = observe(scope["step"], args)
        torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True, msg=source)
        bugs = ("internal_error", "mismatch", "kernel_failed")
        assert not [miss.detail for miss in report.missed if miss.reason in bugs], source
        fused += len(report.fused)
    assert fused > len(seeds) / 2


def test_an_unknown_write_whose_result_is_the_state_is_kept(device):
    def step(x, state, weight):
        window = torch.cat((state.cumsum_(-1), x), -1)
        state.copy_(window[..., 1:])
        return torch.conv1d(window, weight, groups=8)

    tensors = [torch.randn(shape, device=device) for shape in ((2, 8, 1), (2, 8, 3), (8, 1, 4))]
    report = assert_fuses(step, *tensors, count=1)
    assert "cumsum_" in report.graphs[0].after and "in place" in report.fused[0].layout


def test_a_mixture_of_two_experts_is_no_convolution():
    def mix(rows, first, second):
        return (rows * torch.cat((first, second), -1).unsqueeze(-1)).sum(1)

    assert not assert_refuses(mix, torch.randn(5, 2, 8), *torch.randn(2, 5, 1)).missed
