"""Whole models in their loops: denoising, a training step, and a long-lived server."""

import gc
import itertools
import random
from functools import partial

import psutil
import torch

from benchmarks import timing
from benchmarks.models import compare, compiled
from benchmarks.networks import build, language_model
from benchmarks.timing import DEVICE, deterministic

STEPS = 50
CONTENDERS = "eager", "inductor", "fuserope"


def denoise():
    """LongCat-Image's transformer at full size, for the latents of one image of 1024×1024."""
    from diffusers import FlowMatchEulerDiscreteScheduler

    network, inputs = build("longcat", 10, 20)

    def loop(run, steps=STEPS):
        scheduler, latents = FlowMatchEulerDiscreteScheduler(shift=3), inputs["hidden_states"]
        scheduler.set_timesteps(steps, device=DEVICE)
        scheduler.set_begin_index(0)
        for time in scheduler.timesteps:
            step = dict(hidden_states=latents, timestep=time[None].to(latents.dtype) / 1000)
            latents = scheduler.step(run(**inputs | step)[0], time, latents)[0]
        return [latents]

    runs = {contender: compiled(network, contender) for contender in CONTENDERS}
    for run in runs.values():
        loop(run, 2)
    yield
    found = {name: timing.once_us(partial(loop, run)) for name, run in runs.items()}
    want = found["eager"][1]
    assert want[0].isfinite().all()
    yield [
        {"case": "denoising, longcat", "contender": name, "us": us} | timing.accuracy(got, want)
        for name, (us, got) in found.items()
    ]


def endurance():
    """What 10,000 calls of 500 shapes, with CUDA graphs, add to the memory.

    Each shape has come twice before, since ATen keeps about 1.4 MB for it, in eager too.
    """
    network, draw = language_model("qwen3", 2, 256, 512, 8), random.Random(0)
    run = torch.compile(network, backend="fuserope", mode="reduce-overhead", dynamic=True)
    shapes, marks = list(itertools.product(range(1, 6), range(10, 110))), []
    for calls in (draw.sample(2 * shapes, 1_000), draw.choices(shapes, k=10_000)):
        for shape in calls:
            run(torch.randint(1024, shape, device=DEVICE), use_cache=False)
        gc.collect()
        marks.append((psutil.Process().memory_info().rss, torch.cuda.memory_reserved()))
    yield
    grown = {name: (new - old) / 1e6 for name, old, new in zip(("host_mb", "gpu_mb"), *marks)}
    yield [{"case": "10,000 calls", "contender": "fuserope", **grown}]


def training_step(name):
    """Forward and backward with deterministic algorithms. The results are the gradients."""
    deterministic()
    network, inputs = build(name)
    if "attention_mask" in inputs:  # or Inductor would get transformers' traced path to attention
        inputs["attention_mask"] = {"full_attention": None}
    weights = list(network.requires_grad_(True).parameters())

    @torch.enable_grad()
    def step(run):
        loss = run(**inputs)[0].float().square().sum()
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    calls = {contender: partial(step, compiled(network, contender)) for contender in CONTENDERS}
    yield from compare(f"training, {name}", calls, step(network), repeats=1, rounds=6)


def jobs():
    training = [partial(training_step, name) for name in ("qwen3_prefill", "longcat")]
    return [*training, partial(denoise), partial(endurance)]
