"""Whole models in their loops: `generate`, and a training step."""

import os
from functools import partial

import torch

from benchmarks.decode import hybrid_model
from benchmarks.models import compare, compiled
from benchmarks.networks import build
from benchmarks.timing import DEVICE

TOKENS = 256
CONTENDERS = "eager", "inductor", "fuserope_eager"


def generate(family):
    """The time of `TOKENS` steps, and the logits of all of them."""
    from transformers import AutoModelForCausalLM, CompileConfig

    body = build("qwen3_decode", 28)[0] if family == "qwen3-0.6b" else hybrid_model()
    prompt = torch.arange(3, 19, device=DEVICE)[None]

    def contender(backend):
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(body.config, dtype=torch.bfloat16).eval()
        model.model, model.lm_head.weight = body, body.embed_tokens.weight
        settings = {"compile_config": CompileConfig(backend=backend)}
        return lambda: model.generate(
            prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False,
            cache_implementation="static", output_logits=True, return_dict_in_generate=True,
            **{"disable_compile": True} if backend == "eager" else settings,
        ).logits  # fmt: skip

    calls = {backend: contender(backend) for backend in CONTENDERS[1:]}
    yield from compare(f"generate, {family}", calls, contender("eager")(), 1, 2, profiled=False)


def training_step(name):
    """Forward and backward with deterministic algorithms. The results are the gradients."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    network, inputs = build(name)
    inputs.pop("attention_mask", None)
    weights = list(network.requires_grad_(True).parameters())

    @torch.enable_grad()
    def step(run):
        loss = run(**inputs)[0].float().square().sum()
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    calls = {contender: partial(step, compiled(network, contender)) for contender in CONTENDERS}
    yield from compare(f"training, {name}", calls, step(network), repeats=1, rounds=6)


def jobs():
    generations = [partial(generate, family) for family in ("qwen3-0.6b", "qwen3.5")]
    return [*generations, *(partial(training_step, name) for name in ("qwen3_prefill", "longcat"))]
