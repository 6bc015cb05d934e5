"""A small Qwen3 with random weights: what is fused, that no bit changes, and the time it takes."""

import torch
from torch.utils.benchmark import Timer
from transformers import Qwen3Config, Qwen3Model

import fuserope


@torch.no_grad()
def milliseconds(model, tokens):
    timer = Timer("model(tokens)", globals=locals(), num_threads=1)
    return timer.blocked_autorange(min_run_time=1).median * 1e3


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = Qwen3Config(
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=512,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=1000,
        attn_implementation="eager",
    )
    model = Qwen3Model(config).to(device, torch.bfloat16).eval()
    tokens = torch.randint(1000, (1, 32), device=device)

    compiled = torch.compile(model, backend="fuserope_eager")
    with torch.no_grad(), fuserope.record() as report:
        got, want = compiled(tokens).last_hidden_state, model(tokens).last_hidden_state

    print(report)
    print(
        f"\nOn {device}, {int((got != want).sum())} of {want.numel()} outputs differ from eager's."
    )
    eager, fused = milliseconds(model, tokens), milliseconds(compiled, tokens)
    print(f"A forward pass takes {eager:.2f} ms in eager and {fused:.2f} ms under fuserope_eager.")
    if device == "cpu":
        print("On the CPU, this backend runs the fused calls as PyTorch ops, so expect no gain.")
    assert len(report.fused) == config.num_hidden_layers and torch.equal(got, want)


if __name__ == "__main__":
    main()
