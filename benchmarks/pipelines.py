"""Two jobs from end to end: an image from its prompt, and a step of reinforcement learning."""

import copy
from functools import partial

import torch
from torch import nn

from benchmarks.models import compare
from benchmarks.networks import build, ids, rand
from benchmarks.timing import DEVICE, accuracy, compile_as, deterministic, once_us

CONTENDERS = "eager", "inductor", "fuserope"
TEXT = dict(d_model=4096, d_ff=10240, num_heads=64, num_layers=4)
TRANSFORMER = dict(num_layers=2, num_single_layers=4, joint_attention_dim=4096)
VAE_WIDTHS = 128, 256, 512, 512
SIDE, WORDS, STEPS = 64, 512, 4
"""The patches along one side of an image, the tokens of its prompt, and the denoising steps."""
POLICY = dict(
    num_hidden_layers=28, hidden_size=1024, intermediate_size=3072, vocab_size=151936,
    num_attention_heads=16, num_key_value_heads=8, head_dim=128,
)  # fmt: skip
GROUP, PROMPT, ANSWER = 8, 64, 128


def _flux():
    from diffusers import FluxTransformer2DModel
    from diffusers.models.autoencoders.vae import Decoder
    from transformers import T5Config, T5EncoderModel

    parts = (
        T5EncoderModel(T5Config(**TEXT, feed_forward_proj="gated-gelu")),
        FluxTransformer2DModel(**TRANSFORMER),
        Decoder(16, 3, ("UpDecoderBlock2D",) * 4, VAE_WIDTHS),
    )
    fixed = dict(pooled_projections=rand(1, 768), img_ids=ids(SIDE**2), txt_ids=ids(WORDS))
    return nn.ModuleList(parts), (torch.randint(1024, (1, WORDS)), rand(1, SIDE**2, 64), fixed)


def image():
    """Flux's text encoder, transformer and VAE at their widths, with few layers."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    parts, (prompt, noise, fixed) = build("flux", models={"flux": _flux})

    def paint(encoder, transformer, vae):
        scheduler, latents = FlowMatchEulerDiscreteScheduler(shift=3), noise
        scheduler.set_timesteps(STEPS, device=DEVICE)
        scheduler.set_begin_index(0)
        text = encoder(prompt)[0]
        for time in scheduler.timesteps:
            now = time[None].to(latents.dtype) / 1000
            change = transformer(latents, text, timestep=now, **fixed, return_dict=False)[0]
            latents = scheduler.step(change, time, latents)[0]
        return [vae(nn.functional.pixel_shuffle(latents.mT.unflatten(2, (SIDE, SIDE)), 2))]

    calls = {x: partial(paint, *(compile_as(x, part) for part in parts)) for x in CONTENDERS}
    (want,) = paint(*parts)
    assert want.isfinite().all()
    yield from compare("image pipeline", calls, [want], repeats=1, rounds=4)


def _learner(model, contender):
    """A function that takes one step, and returns the sampled tokens and the new weights."""
    from transformers import CompileConfig

    prompts = torch.arange(3, 3 + PROMPT, device=DEVICE).repeat(GROUP, 1)
    optimiser, config = (
        torch.optim.AdamW(model.parameters(), 1e-3),
        CompileConfig(backend=contender),
    )
    config._compile_all_devices = True

    def loss_of(tokens, advantages):
        logits = model(tokens, use_cache=False).logits[:, PROMPT - 1 : -1].float()
        scores = logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None])
        return -(scores[..., 0] * advantages[:, None]).mean()

    score = compile_as(contender, loss_of)

    def step():
        torch.manual_seed(0)
        tokens = model.generate(
            prompts, min_new_tokens=ANSWER, max_new_tokens=ANSWER, do_sample=True, pad_token_id=0,
            cache_implementation="static",
            **{"disable_compile": True} if contender == "eager" else {"compile_config": config},
        )  # fmt: skip
        rewards = (tokens % 2).float().mean(1)
        with torch.enable_grad():
            score(tokens, rewards - rewards.mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return [tokens, *(weight.detach() for weight in model.parameters())]

    return step


def reinforcement():
    """Qwen3-0.6B: generate, score, backward pass and optimiser, with deterministic algorithms."""
    from transformers import AutoConfig, AutoModelForCausalLM

    deterministic()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = AutoConfig.for_model("qwen3", **POLICY)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    calls = {contender: _learner(copy.deepcopy(model), contender) for contender in CONTENDERS}
    want = _learner(model, "eager")()
    eager = calls.pop("eager")  # it takes seconds, and is timed once
    record = {"case": "RL step", "contender": "eager", "differ": accuracy(eager(), want)["differ"]}
    steps = compare("RL step", calls, want, repeats=1, rounds=6, profiled=False)
    yield next(steps)
    yield [record | {"us": once_us(eager)[0]}, *next(steps)]


def jobs():
    return [partial(image), partial(reinforcement)]
