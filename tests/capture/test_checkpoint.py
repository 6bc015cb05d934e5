"""A checkpoint inside a compiled function is the checkpoint that the program asked for."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from transformers import AutoConfig, AutoModel

from support.compare import assert_as_eager, reasons


def save_products(context, op, *args, **kwargs):
    saved = op is torch.ops.aten.mm.default
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, save_products)
OPTIONS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
    "generator not preserved": {"use_reentrant": False, "preserve_rng_state": False},
}


def step(device, autocast=False, needs_gradient=True):
    """The result, the gradients, and the next random number."""

    def scenario(run):
        x = torch.randn(8, 16, device=device, requires_grad=needs_gradient)
        weight = torch.randn(16, 16, device=device, requires_grad=True)
        with torch.autocast(device, torch.bfloat16, enabled=autocast, cache_enabled=False):
            y = run(x, weight)
        (y.float().square().sum() + weight.sum()).backward()
        return y, x.grad, weight.grad, torch.rand(4, device=device)

    return scenario


def layer(x, weight):
    return F.dropout(F.silu(x @ weight) * x + x, 0.5)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", OPTIONS)
def test_dropout_is_recomputed_as_in_eager(kind, autocast, device):
    def model(x, weight):
        for _ in range(2):
            x = checkpoint(functools.partial(layer, weight=weight), x, **OPTIONS[kind])
        return F.dropout(x, 0.2)

    assert_as_eager(step(device, autocast), model, fullgraph=True)


@pytest.mark.slow
def test_a_saved_artifact_keeps_the_checkpoint(tmp_path):
    example = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(checkpointed, backend="fuserope", fullgraph=True)
        compiled.aot_compile((example, {})).save_compiled_function(str(tmp_path / "saved"))
    with open(tmp_path / "saved", "rb") as file:
        loaded = torch.compiler.load_compiled_function(file)
    results = []
    for run in (loaded, checkpointed):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(run(*example).square().sum(), example))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def checkpointed(x, weight):
    return checkpoint(layer, x, weight, use_reentrant=False)


def test_one_checkpoint_inside_another(device):
    def model(x, weight):
        inner = lambda y: checkpoint(torch.mul, layer(y, weight), x, use_reentrant=False)  # noqa: E731
        return checkpoint(inner, x + 1, use_reentrant=False)

    assert_as_eager(step(device), model, fullgraph=True, options={"fuserope.capture": False})


def test_a_reentrant_checkpoint_without_a_tracked_input_gives_no_gradient():
    def model(x, weight):
        return checkpoint(lambda x: layer(x, weight), x + 1, use_reentrant=True)

    with pytest.warns(UserWarning, match="None of the inputs"):
        report = assert_as_eager(step("cpu", needs_gradient=False), model)
    assert "graph_break" in reasons(report)


def test_a_reentrant_checkpoint_runs_first_without_gradients():
    def model(x, weight):
        body = lambda x: x @ weight * (2 if torch.is_grad_enabled() else 3)  # noqa: E731
        return checkpoint(body, x, use_reentrant=True)

    assert_as_eager(step("cpu"), model)


@pytest.mark.parametrize("is_argument", [False, True])
def test_a_reentrant_checkpoint_adds_the_gradients_of_an_input_that_it_returns(is_argument):
    def model(x, weight):
        h = x if is_argument else x.tanh()
        y, same = checkpoint(lambda h: (h.sin() * h, h), h, use_reentrant=True)
        return y + same.exp() + h.cos() + (same is h)

    assert_as_eager(step("cpu"), model)


def test_a_reentrant_checkpoint_may_write_to_a_parameter_in_its_first_run():
    def model(x, weight):
        return checkpoint(lambda x: x @ weight.mul_(2), x, use_reentrant=True)

    def scenario(run):
        x, weight = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
        return run(x, weight), weight

    assert_as_eager(scenario, model)


def test_a_context_may_change_the_computation():
    def contexts():
        return torch.autocast("cpu"), torch.autocast("cpu")

    def model(x, weight):
        return checkpoint(layer, x, weight, use_reentrant=False, context_fn=contexts) + x

    assert_as_eager(step("cpu"), model)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "family, reentrant",
    [
        ("qwen3", False),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("gpt2", False), ("t5", False)]),
        *(pytest.param(x, True, marks=pytest.mark.slow) for x in ("qwen3", "gpt2", "t5")),
    ],
)
def test_gradient_checkpointing_of_transformers(family, reentrant, device, deterministic):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "head_dim": 16}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "attention_dropout": 0.1}
    config = AutoConfig.for_model(family, vocab_size=50, num_decoder_layers=1, d_ff=32, **sizes)
    model = AutoModel.from_config(config).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def scenario(run):
        model.zero_grad()
        ids = torch.randint(1, 50, (2, 6), device=device)
        extra = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
        run(ids, use_cache=False, **extra)[0].square().sum().backward()
        return [x.grad for x in model.parameters()], torch.rand(4, device=device)

    report = assert_as_eager(scenario, model, fullgraph=family != "t5")  # T5 sets `requires_grad`
    assert len(report.fused) == (2 if family == "qwen3" else 0)
