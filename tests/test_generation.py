"""The documented recipes for `generate`: few graphs, and eager's bits in each way of decoding."""

import functools
import random
import re
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    CompileConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
)

import fuserope

from support.compare import reasons
from support.marks import slow

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text(encoding="utf-8")
WHOLE, STEPS = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.partition("growing cache")[2])[:2]
# The batch, the length, and the padding of the last row. Some equal the model's own sizes.
USUAL = [(1, 16, 0), (1, 9, 0), (1, 2, 0), (1, 120, 0), (2, 2, 0), (4, 16, 0), (3, 64, 0)]
USUAL += [(16, 16, 5), (2, 4, 1), (4, 7, 6), (5, 70, 40)]
RARE = [(1, 9, 3), (1, 40, 1), (1, 1, 0), (3, 1, 0)]
SAMPLING = dict(do_sample=True, top_k=20, top_p=0.9, temperature=0.7)


def build(device, family="qwen3", layers=1):
    sizes = dict(hidden_size=64, intermediate_size=128, head_dim=16, vocab_size=200)
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    config = AutoConfig.for_model(family, num_hidden_layers=layers, **sizes, **heads)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


def follow(recipe, model):
    exec(recipe, {"model": model, "torch": torch, "functools": functools})
    return model


def generate(model, batch, length, padding, tokens=4, **settings):
    prompt = torch.arange(batch * length, device=model.device).view(batch, length) % 5 * 7 + 3
    mask = torch.ones_like(prompt)
    mask[-1, :padding] = 0
    torch.manual_seed(1)
    output = model.generate(
        prompt, attention_mask=mask, max_new_tokens=tokens, min_new_tokens=tokens, pad_token_id=0,
        output_logits=True, return_dict_in_generate=True, **settings,
    )  # fmt: skip
    return [output.sequences, *output.logits]


def report_if_exact(scenario):
    """Runs it uncompiled and then compiled, and compares the bits."""
    with torch.compiler.set_stance("force_eager"):
        want = scenario()
    with fuserope.record() as report:
        got = scenario()
    assert len(got) == len(want) > 0
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(got, want))
    assert report.fused and reasons(report) <= {"graph_break", "no_cuda_graph"}, str(report)
    return report


def graphs(recipe, requests, model, seed):
    follow(recipe, model)
    requests = random.Random(seed).sample(requests, len(requests))
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        report = report_if_exact(lambda: [x for r in requests for x in generate(model, *r)])
    assert all(graph.broken_at is None for graph in report.graphs)
    return len(report.graphs)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_six_graphs_serve_single_prompts_batches_and_padded_batches(family, device):
    assert graphs(WHOLE, USUAL, build(device, family, 2), seed=family) == 6


@pytest.mark.parametrize("family", ["llama", *slow(["qwen3"])])
def test_four_graphs_serve_the_steps_of_every_request(family, device):
    assert graphs(STEPS, USUAL + RARE, build(device, family), seed=family) == 4


def static(**settings):
    config = CompileConfig(backend="fuserope", **settings)
    config._compile_all_devices = True  # otherwise not on the CPU
    return config


def test_sampling_with_a_static_cache(device):
    settings = dict(cache_implementation="static", compile_config=static(), **SAMPLING)
    report_if_exact(lambda: generate(build(device), 2, 7, 2, 8, **settings))


WAYS = {
    "sampling": SAMPLING,
    "beams": dict(num_beams=3, num_return_sequences=2),
    "sampled beams": dict(num_beams=3, **SAMPLING),
    "beams in a static cache": dict(num_beams=3, cache_implementation="static"),
}


@pytest.mark.parametrize("way", ["beams", *slow(sorted(WAYS.keys() - {"beams"}))])
def test_a_way_of_decoding(way, device):
    model = follow(STEPS if way == "beams" else WHOLE, build(device))
    report_if_exact(lambda: generate(model, 2, 7, 2, 8, **WAYS[way]))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, SAMPLING], ids=["greedy", "sampling"])
def test_assisted_decoding(settings, device):
    def scenario():
        model, assistant = (follow(WHOLE, build(device, layers=n)) for n in (2, 1))
        assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
        return generate(model, 1, 7, 0, 12, assistant_model=assistant, **settings)

    report_if_exact(scenario)


@pytest.mark.slow
def test_prompt_lookup(device):
    model = follow(WHOLE, build(device))
    report_if_exact(lambda: generate(model, 1, 12, 0, 12, prompt_lookup_num_tokens=3))


@pytest.mark.slow
@pytest.mark.parametrize("compiled_by", ["the user", "the library"])
def test_generate_batch(compiled_by, device):
    def scenario():
        model, config = build(device), None
        if compiled_by == "the user":
            follow(WHOLE, model)
        else:
            config = static(mode="default", dynamic=True)
        batching = ContinuousBatchingConfig(
            page_size=16, num_blocks=16, max_batch_tokens=64, max_requests_per_batch=4, seed=0,
            return_logprobs=True, use_cuda_graph=False, auto_switch_to_flash=False,
            varlen_compile_config=config, decode_compile_config=config,
        )  # fmt: skip
        settings = GenerationConfig(max_new_tokens=6, do_sample=True, eos_token_id=-1)
        prompts = [list(range(3, 3 + n)) for n in (5, 9, 20)]
        found = model.generate_batch(prompts, settings, batching, warmup=False)
        assert [len(x.generated_tokens) for x in found.values()] == [6, 6, 6]
        return [torch.tensor([x.generated_tokens, x.logprobs]) for _, x in sorted(found.items())]

    report_if_exact(scenario)
