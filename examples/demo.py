"""A small Qwen3 with random weights: what is fused, and that no bit changes. Needs no GPU."""

import torch
from transformers import Qwen3Config, Qwen3Model

import fuserope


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
    assert len(report.fused) == config.num_hidden_layers and torch.equal(got, want)


if __name__ == "__main__":
    main()
