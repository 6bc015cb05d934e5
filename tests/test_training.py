"""Whole models train as they do in eager."""

import pytest
import torch

import fuserope

from support.training import assert_follows, assert_fused, loss_curve, task


@pytest.mark.parametrize("name", ["qwen3", "flux"])
@pytest.mark.parametrize("backend", ["fuserope_eager", "fuserope"])
def test_the_loss_curve_is_eagers(backend, name, device):
    if (backend, name, device) == ("fuserope", "flux", "cpu"):
        pytest.skip("Inductor takes minutes to build it for the CPU")
    model, _, loss = task(name, device)
    eager = loss_curve(model, loss)
    model, _, loss = task(name, device)
    with fuserope.record() as report:
        curve = loss_curve(torch.compile(model, backend=backend), loss)
    assert_fused(report, 2)
    assert_follows(curve, eager)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_in_transformers(reentrant, device):
    def gradients(backend):
        model, blocks, loss = task("qwen3", device)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for block in blocks if backend else ():
            block.self_attn.compile(backend=backend)
        loss(model).backward()
        return [p.grad for p in model.parameters()]

    with fuserope.record() as report:
        got = gradients("fuserope_eager")
    assert report.fused and not report.missed, str(report)
    torch.testing.assert_close(got, gradients(None), rtol=1e-4, atol=1e-6)
