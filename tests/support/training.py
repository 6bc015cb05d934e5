"""A tiny Qwen3 and a tiny Flux with a loss each, and a loop that trains them."""

import torch
import torch.nn.functional as F

from support.zoo import CASES, VOCAB

STEPS = 50
BLOCKS = {"qwen3": ("layers",), "flux": ("transformer_blocks", "single_transformer_blocks")}


def causal_lm(device="cpu", dtype=torch.float32):
    """The zoo's Qwen3 with a head, and a prompt."""
    from transformers import Qwen3ForCausalLM

    body, kwargs = CASES["qwen3"].build(dtype, device)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(2)
        model = Qwen3ForCausalLM(body.config).to(device, dtype)
    model.model = body
    return model.eval(), kwargs["input_ids"]


def task(name, device="cpu", seed=0):
    """A model, its blocks, and a function from the model to its loss on a batch drawn by `seed`."""
    generator = torch.Generator().manual_seed(seed)
    if name == "qwen3":
        model, prompt = causal_lm(device)
        ids = torch.randint(3, VOCAB, prompt.shape, generator=generator).to(device)
        body = model.model

        def loss(model):
            return model(input_ids=ids, labels=ids, use_cache=False).loss
    else:
        model, kwargs = CASES[name].build(torch.float32, device)
        noise = torch.randn(kwargs["hidden_states"].shape, generator=generator).to(device)
        kwargs["hidden_states"] = kwargs["hidden_states"] + noise
        body = model

        def loss(model):
            return F.mse_loss(model(**kwargs)[0], noise)

    return model.train(), [block for part in BLOCKS[name] for block in getattr(body, part)], loss


def loss_curve(model, loss, steps=STEPS):
    optimizer, curve = torch.optim.AdamW(model.parameters(), lr=3e-4), []
    for _ in range(steps):
        optimizer.zero_grad()
        curve.append(loss(model))
        curve[-1].backward()
        optimizer.step()
    return torch.stack(curve).detach()


def assert_follows(curve, eager):
    assert eager[-1] < 0.5 * eager[0], "the model does not learn, so its curve shows nothing"
    torch.testing.assert_close(curve, eager, rtol=1e-4, atol=0)


def assert_fused(report, count):
    assert len(report.fused) == count and not report.missed, str(report)
