"""Library models at their real widths, with random weights."""

from functools import partial

import torch

from benchmarks import timing
from benchmarks.cases import rand
from benchmarks.timing import DEVICE

RIVALS = ("inductor", "fuserope")
EAGER = ("eager", "fuserope_eager")


def _image_inputs(**others):
    return {
        "hidden_states": rand(1, 4096, 64),
        "encoder_hidden_states": rand(1, 512, 3584),
        "timestep": rand(1).abs(),
        **others,
    }


def longcat(**depth):
    """A 1024×1024 image."""
    from diffusers import LongCatImageTransformer2DModel

    image, text = (torch.randint(0, 64, (tokens, 3)).float() for tokens in (4096, 512))
    return LongCatImageTransformer2DModel(**depth), _image_inputs(img_ids=image, txt_ids=text)


def qwen_image():
    from diffusers import QwenImageTransformer2DModel

    return QwenImageTransformer2DModel(num_layers=4), _image_inputs(img_shapes=[[(1, 64, 64)]])


def wan(frames):
    """Wan2.1-1.3B on a 480×832 video."""
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=4), {
        "hidden_states": rand(1, 16, (frames + 3) // 4, 60, 104),
        "encoder_hidden_states": rand(1, 512, 4096),
        "timestep": torch.tensor([500]),
    }


def language_model(family, layers=4, hidden=4096, inner=12288, heads=32):
    """By default at the widths of the 8B models."""
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(
        family, num_hidden_layers=layers, hidden_size=hidden, intermediate_size=inner,
        num_attention_heads=heads, num_key_value_heads=8, head_dim=128, vocab_size=1024,
    )  # fmt: skip
    with torch.device(DEVICE):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def prefill(family):
    return language_model(family), {"input_ids": torch.randint(1024, (1, 4096)), "use_cache": True}


def prefilled(model, batch):
    """The arguments of a decode step, with room in the cache for every step that is timed."""
    from transformers import StaticCache

    tokens = torch.arange(batch * 9, device=DEVICE).view(batch, 9) % model.config.vocab_size
    cache = StaticCache(config=model.config, max_cache_len=512)
    model(tokens[:, :8], past_key_values=cache, use_cache=True)
    return {"input_ids": tokens[:, 8:].clone(), "past_key_values": cache, "use_cache": True}


def decode_step(model, batch, backend, mode=None):
    kwargs = prefilled(model, batch)
    if backend != "eager":
        model = torch.compile(model, backend=backend, mode=mode, dynamic=False)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        return model(**kwargs).last_hidden_state

    return step


FORWARDS = {
    "longcat, full": (partial(longcat, num_layers=10, num_single_layers=20), EAGER),
    "longcat, 2+4 layers": (partial(longcat, num_layers=2, num_single_layers=4), RIVALS),
    "qwen-image, 4 layers": (qwen_image, RIVALS),
    "wan, 4 layers, 17 frames": (partial(wan, 17), RIVALS),
    "wan, 4 layers, 81 frames": (partial(wan, 81), RIVALS),
    "qwen3 prefill, 4 layers": (partial(prefill, "qwen3"), RIVALS),
    "llama prefill, 4 layers": (partial(prefill, "llama"), RIVALS),
}
DECODES = {
    "qwen3 decode, 4 layers": (partial(language_model, "qwen3"), RIVALS, "reduce-overhead"),
    "llama decode, 4 layers": (partial(language_model, "llama"), RIVALS, "reduce-overhead"),
    "qwen3-0.6b decode, no graphs": (
        partial(language_model, "qwen3", 28, 1024, 3072, 16),
        EAGER,
        None,
    ),
}


def _compare(case, calls, want, repeats, rounds):
    records = {name: {"case": case, "contender": name} for name in calls}
    for name, call in calls.items():
        records[name] |= timing.accuracy([call()], [want])
    timing.wall_us(calls, repeats=2, rounds=1)
    torch.cuda.empty_cache()
    yield
    for name, us in timing.wall_us(calls, repeats, rounds).items():
        records[name] |= {"us": us, "peak_mb": timing.peak_mb(calls[name])}
    yield list(records.values())
    for name, call in calls.items():
        records[name]["launches"] = len(timing.launches(call))


def forward(case):
    build, backends = FORWARDS[case]
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)  # as `from_pretrained` does; tables stay wide
    with torch.device(DEVICE):
        model, kwargs = build()
    torch.set_default_dtype(torch.float32)
    model = model.to(DEVICE).eval()

    def call(function):
        return function(**kwargs)[0]

    compiled = {b: model if b == "eager" else torch.compile(model, backend=b) for b in backends}
    calls = {name: partial(call, function) for name, function in compiled.items()}
    yield from _compare(case, calls, call(model), repeats=2, rounds=6 if backends == EAGER else 30)


def decode(case):
    build, backends, mode = DECODES[case]
    torch.manual_seed(0)
    model = build()
    calls = {backend: decode_step(model, 1, backend, mode) for backend in backends}
    want = decode_step(model, 1, "eager")()
    yield from _compare(case, calls, want, repeats=40 if mode else 5, rounds=10)


def jobs():
    return [partial(forward, c) for c in FORWARDS] + [partial(decode, c) for c in DECODES]
