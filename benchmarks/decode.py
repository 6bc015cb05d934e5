"""Gated-delta decoding: the bare recurrence beside the copy floor, and a model's whole step.

python -m benchmarks.decode [regions | step]
"""

import contextlib
import importlib.util
import inspect
import json
import sys
import warnings
from unittest import mock

import torch

import fuserope.ops
from benchmarks.timing import copy_floor_us, device_us, input_sets, launches, wall_ms

BATCHES = (1, 64)
HAS_FLA = importlib.util.find_spec("fla") is not None
MATRIX_PRODUCTS = ("gemm", "gemv", "nvjet", "splitk", "cutlass", "cublas")


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def delta_inputs(batch):
    """Qwen3.5's sizes: 16 key heads, 32 value heads, and a float32 state of 128×128 for each."""
    q, k, v = (rand(batch, 1, heads, 128) for heads in (16, 16, 32))
    gate = -rand(batch, 1, 32, dtype=torch.float32).abs()
    return (
        q,
        k,
        v,
        gate,
        rand(batch, 1, 32).sigmoid(),
        rand(batch, 32, 128, 128, dtype=torch.float32),
    )


def gated_delta(q, k, v, gate, beta, state):
    wide = state.dtype
    q, k = (x[:, 0].repeat_interleave(2, 1).to(wide) for x in (q, k))
    q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    new = state * gate[:, 0].exp()[..., None, None]
    miss = (v[:, 0].to(wide) - (new * k[..., None]).sum(-2)) * beta[:, 0, :, None].to(wide)
    new = new + k[..., None] * miss[..., None, :]
    state.copy_(new)
    return (new * (q / 128**0.5)[..., None]).sum(-2).to(v.dtype)


def with_public_op(*args):
    return fuserope.ops.gated_delta_rule(*args, use_qk_l2norm_in_kernel=True)[:, 0]


def with_fla(q, k, v, gate, beta, state):
    """Returns the new state instead of writing it back, which is in FLA's favour."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule as step

    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return step(q, k, v, g=gate, beta=beta, **options)[0][:, 0]


def region_contenders():
    yield "eager", gated_delta
    for backend in ("inductor", "fuserope", "fuserope_eager"):
        torch.compiler.reset()
        yield backend, torch.compile(gated_delta, backend=backend, dynamic=False)
    yield "fuserope.ops", with_public_op
    if HAS_FLA:
        yield "fla", with_fla


def region(batch):
    first = delta_inputs(batch)
    want = gated_delta(*(x.clone() for x in first))
    exact = gated_delta(*(x.double() for x in first))
    moved = sum(x.nbytes for x in (*first, want, first[-1]))
    sets, floor = input_sets(lambda: delta_inputs(batch), moved), copy_floor_us(moved)
    for name, function in region_contenders():
        got = function(*(x.clone() for x in first))
        time = device_us(function, sets)
        yield {
            "benchmark": f"gated delta {batch}",
            "contender": name,
            "us": time,
            "floor_us": floor,
            "times_floor": time / floor,
            "launches": len(launches(function, sets[0])),
            "differ": float((got != want).float().mean()),
            "error": float((got - exact).norm() / exact.norm()),
        }


def hybrid_model():
    """Four layers at the widths of Qwen3.5-9B: three gated-delta layers, then attention."""
    from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

    config = Qwen3_5TextConfig(
        num_hidden_layers=4, vocab_size=1024, hidden_size=4096, intermediate_size=12288,
        num_attention_heads=16, num_key_value_heads=4, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128,
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device("cuda"):
        return Qwen3_5TextModel._from_config(config, dtype=torch.bfloat16).eval()


@contextlib.contextmanager
def recurrence(fla):
    """transformers picks FLA on import if it is installed. This makes the choice for decoding."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

    names = ["torch_chunk_gated_delta_rule"] + ([] if fla else ["torch_recurrent_gated_delta_rule"])
    with mock.patch.multiple(modeling, **{n: inspect.unwrap(getattr(modeling, n)) for n in names}):
        yield


def prefilled(model, batch):
    """The arguments of a decode step, with room in the cache for every step that is timed."""
    from transformers import StaticCache

    tokens = torch.arange(batch * 9, device="cuda").view(batch, 9) % model.config.vocab_size
    cache = StaticCache(config=model.config, max_cache_len=512)
    model(tokens[:, :8], past_key_values=cache, use_cache=True)
    return {"input_ids": tokens[:, 8:].clone(), "past_key_values": cache, "use_cache": True}


def step_contenders():
    """Each one's backend, and whether transformers calls FLA."""
    contenders = {"inductor": ("inductor", False), "fuserope": ("fuserope", False)}
    return contenders | ({"inductor + fla": ("inductor", True)} if HAS_FLA else {})


def whole_step(model, batch, name):
    backend, fla = step_contenders()[name]
    with recurrence(fla=False):
        want = model(**prefilled(model, batch)).last_hidden_state.float()
    torch.compiler.reset()
    with recurrence(fla):
        compiled = torch.compile(model, backend=backend, mode="reduce-overhead", dynamic=False)
        kwargs = prefilled(model, batch)

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            return compiled(**kwargs).last_hidden_state

        error = float((step() - want).norm() / want.norm())
        wall_ms(step, calls=5, rounds=1)
        time, kernels = wall_ms(step, calls=50, rounds=7), launches(step, ())
    return {
        "benchmark": f"decode step {batch}",
        "contender": name,
        "us": time * 1e3,
        "launches": len(kernels),
        "error": error,
    }


def mixer_launches(model, batch, backend):
    """Of one gated-delta mixer, besides its matrix products."""
    torch.compiler.reset()
    mixer = torch.compile(model.layers[0].linear_attn, backend=backend, dynamic=False)
    with recurrence(fla=False):
        args = rand(batch, 1, model.config.hidden_size), prefilled(model, batch)["past_key_values"]
        mixer(*args)
        kernels = [name.lower() for name in launches(mixer, args)]
    others = [name for name in kernels if not any(word in name for word in MATRIX_PRODUCTS)]
    return {
        "benchmark": f"mixer {batch}",
        "contender": backend,
        "launches": len(others),
        "kernels": others,
    }


def records(parts):
    if "regions" in parts:
        for batch in BATCHES:
            yield from region(batch)
    if "step" in parts:
        model = hybrid_model()
        for batch in BATCHES:
            yield mixer_launches(model, batch, "fuserope")
            yield from (whole_step(model, batch, name) for name in step_contenders())


@torch.no_grad()
def run(parts=("regions", "step")) -> list[dict]:
    if not torch.cuda.is_available():
        print("skipping the decode benchmarks: they need a CUDA device", file=sys.stderr)
        return []
    if not HAS_FLA:
        print("skipping FLA: fla-core is not installed", file=sys.stderr)
    found = []
    for record in records(parts):
        print(
            json.dumps(
                {k: float(f"{v:.4g}") if type(v) is float else v for k, v in record.items()}
            ),
            flush=True,
        )
        found.append(record)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if torch.cuda.is_available():
        print(torch.cuda.get_device_name(), "torch", torch.__version__)
    run(sys.argv[1:] or ("regions", "step"))
