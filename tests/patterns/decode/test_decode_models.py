"""Unmodified transformers models, one decode step after an eager prefill."""

import inspect

import pytest
import torch

import fuserope

from support import zoo
from support.marks import every_other

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "Qwen3_5TextModel": (HYBRID, ["causal_conv", "gated_delta"]),
    "Qwen3NextModel": (HYBRID, ["causal_conv", "gated_delta"]),
    "OlmoHybridModel": (HYBRID, ["causal_conv", "gated_delta"]),
    "KimiLinearModel": (
        HYBRID | {"linear_num_heads": 4, "linear_head_dim": 16},
        ["causal_conv", "gated_delta"],
    ),
    "Lfm2Model": ({"layer_types": ["conv", "full_attention"]}, ["causal_conv"]),
    # Its step size is a matrix product over as many terms as its state has columns.
    "MambaModel": ({"state_size": 4, "time_step_rank": 4}, ["causal_conv"] * 2),
}


def build(name, device):
    model_class = getattr(transformers, name)
    known = inspect.signature(model_class.config_class).parameters
    sizes = {key: value for key, value in SIZES.items() if key in known}
    return model_class(model_class.config_class(**sizes, **FAMILIES[name][0])).to(device).eval()


def decode_step(model, run, tokens):
    output = model(tokens, use_cache=True)
    name, cache = next((name, x) for name, x in output.items() if hasattr(x, "layers"))
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else name
    return zoo.flatten(run(tokens[:, :1].clone(), use_cache=True, **{name: cache}))


def decode_calls(report):
    kinds = (fused.op.partition("_step")[0] for fused in report.fused)
    return [kind for kind in kinds if not kind.startswith("rope")]


@pytest.mark.parametrize("name", every_other(FAMILIES))
@torch.no_grad()
def test_a_decode_step_is_fused_and_keeps_its_bits(name, device):
    model, tokens = build(name, device).bfloat16(), torch.randint(3, 50, (3, 5), device=device)
    with fuserope.record() as report:
        got = decode_step(model, torch.compile(model, backend="fuserope"), tokens)
    torch.testing.assert_close(got, decode_step(model, model, tokens), rtol=0, atol=0)
    assert decode_calls(report) == FAMILIES[name][1]
    assert all("in place" in fused.layout for fused in report.fused if "_step" in fused.op)


@torch.no_grad()
def test_chunked_prefill_is_left_alone():
    mixer = build("Qwen3_5TextModel", "cpu").layers[0].linear_attn
    report = fuserope.explain(mixer)(torch.randn(2, 5, 64))
    assert not decode_calls(report)
