"""Whole models train as they do in eager."""

import pytest
import torch

import fuserope

from support.marks import every_other
from support.training import STEPS, assert_follows, assert_fused, causal_lm, loss_curve, task
from support.zoo import CASES


@pytest.mark.parametrize("name", every_other(["qwen3", "flux"]))
def test_the_loss_curve_is_eagers(name, device, deterministic):
    model, _, loss = task(name, device)
    eager = loss_curve(model, loss)
    model, _, loss = task(name, device)
    with fuserope.record() as report:
        curve = loss_curve(torch.compile(model, backend="fuserope"), loss)
    assert_fused(report, 2)
    assert_follows(curve, eager)
    assert torch.equal(curve, eager)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_in_transformers(reentrant, device, deterministic):
    def gradients(backend):
        model, blocks, loss = task("qwen3", device)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for block in blocks if backend else ():
            block.self_attn.compile(backend=backend)
        loss(model).backward()
        return [p.grad for p in model.parameters()]

    with fuserope.record() as report:
        got = gradients("fuserope")
    assert report.fused and not report.missed, str(report)
    torch.testing.assert_close(got, gradients(None), rtol=0, atol=0)


def test_trainer_ends_with_eagers_weights(device, deterministic, tmp_path):
    from transformers import Trainer, TrainingArguments

    def train(**compiling):
        model, prompt = causal_lm(device, torch.bfloat16)
        rows = [{"input_ids": ids, "labels": ids} for ids in prompt.cpu().repeat(4, 1)]
        settings = TrainingArguments(
            tmp_path, max_steps=STEPS, per_device_train_batch_size=4, logging_steps=1,
            learning_rate=1e-3, save_strategy="no", use_cpu=device == "cpu", disable_tqdm=True,
            **compiling,
        )  # fmt: skip
        trainer = Trainer(model, settings, train_dataset=rows)
        trainer.train()
        return [step["loss"] for step in trainer.state.log_history[:-1]], list(model.parameters())

    with fuserope.record() as report:
        losses, weights = train(torch_compile_backend="fuserope")
    want_losses, want_weights = train()
    assert report.fused and report.glue and losses == want_losses and losses[-1] < losses[0]
    assert all(map(torch.equal, weights, want_weights))


def test_a_lora_on_flux_ends_with_eagers_weights(device, deterministic):
    from peft import LoraConfig

    def train(wrap):
        model, _, loss = task("flux", device)
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "proj_mlp"]))
        return [loss_curve(wrap(model), loss), *model.parameters()]

    with fuserope.record() as report:
        got = train(lambda model: torch.compile(model, backend="fuserope"))
    assert report.fused and all(map(torch.equal, got, train(lambda model: model)))


@pytest.mark.parametrize(("name", "dynamic"), [("llama", True), ("gpt2", False), ("wan", False)])
def test_every_gradient_has_eagers_bits(name, dynamic, device, deterministic, caplog):
    model, kwargs = CASES[name].build(torch.bfloat16, device)
    weights = list(model.requires_grad_(True).parameters())

    def gradients(run):
        loss = run(**kwargs)[0].float().square().sum()
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    with fuserope.record() as report, caplog.at_level("INFO", "fuserope"):
        got = gradients(torch.compile(model, backend="fuserope", dynamic=dynamic))
    assert report.glue and not report.missed and "runs unfused" not in caplog.text
    assert all(map(torch.equal, got, gradients(model)))
