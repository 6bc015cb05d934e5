"""A whole decode step of a gated-delta model under CUDA graphs, and one mixer's launches."""

import contextlib
import inspect
from functools import partial
from unittest import mock

import torch

from benchmarks import peers, timing
from benchmarks.models import PRODUCTS, forward
from benchmarks.networks import decode_inputs


def hybrid_model():
    """Four layers at the widths of Qwen3.5-9B: three gated-delta layers, then attention."""
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    config = Qwen3_5TextConfig(
        num_hidden_layers=4, vocab_size=1024, hidden_size=4096, intermediate_size=12288,
        num_attention_heads=16, num_key_value_heads=4, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(timing.DEVICE):
        return Qwen3_5TextModel._from_config(config, dtype=torch.bfloat16).eval()


@contextlib.contextmanager
def recurrence(fla):
    """Chooses the decode step. Left to itself, transformers drops FLA when torch 2.11 traces it."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    chunked, step = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
    chosen = {name: inspect.unwrap(getattr(modeling, name)) for name in (chunked, step)}
    with mock.patch.multiple(modeling, **chosen | ({step: peers.fla_step} if fla else {})):
        yield


def whole_step(batch, contender):
    model, (backend, _, fla) = hybrid_model(), contender.partition(" + ")
    with recurrence(fla=False):
        want = forward(model, decode_inputs(model, batch), "eager")()
    with recurrence(bool(fla)):
        step = forward(model, decode_inputs(model, batch), backend)
        record = {"case": f"qwen3.5 decode, batch {batch}", "contender": contender}
        record |= timing.accuracy(step(), want)
        timing.wall_us({contender: step}, repeats=4, rounds=1)
        yield
        record["us"] = timing.wall_us({contender: step}, repeats=50)[contender]
        yield [record]
        record["launches"] = len(names := timing.launches(step))
    assert any("fused_recurrent" in name for name in names) == bool(fla)


def mixer(batch):
    """Counts the launches of one gated-delta mixer, besides its matrix products."""
    model = hybrid_model()
    x = torch.randn(batch, 1, model.config.hidden_size).to(timing.DEVICE, torch.bfloat16)
    compiled = torch.compile(model.layers[0].linear_attn, backend="fuserope", dynamic=False)
    with recurrence(fla=False):
        call = partial(compiled, x, list(decode_inputs(model, batch)().values())[1])
        call()
        yield
        record = {"case": f"qwen3.5 mixer, batch {batch}", "contender": "fuserope"}
        yield [record]
        names = [name.lower() for name in timing.launches(call)]
    record["launches"] = sum(not PRODUCTS.search(name) for name in names)


def jobs():
    contenders = ["inductor", "fuserope", timing.WITH_INDUCTOR]
    contenders += ["inductor + fla"] * peers.installed("fla")
    steps = [partial(whole_step, batch, name) for batch in (1, 64) for name in contenders]
    return steps + [partial(mixer, batch) for batch in (1, 64)]
