"""A pretrained chat model generates the same tokens from the same logits as in eager.

Downloads HuggingFaceTB/SmolLM2-135M-Instruct (270 MB). Needs no GPU.
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fuserope

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    # With "sdpa", transformers picks another attention kernel while it is being compiled.
    model = AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.bfloat16, attn_implementation="eager"
    ).to(device)
    chat = [{"role": "user", "content": "What is a rotary position embedding?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)

    def generate():
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**prompt, max_new_tokens=24, **options)
        return output.sequences[0, prompt["input_ids"].shape[1] :], torch.cat(output.logits)

    eager_tokens, eager_logits = generate()
    model.compile(backend="fuserope")
    with fuserope.record() as report:
        tokens, logits = generate()

    layers = {record.module for record in report.fused}
    print(report, tokenizer.decode(tokens), sep="\n\n")
    print(f"\n{len(layers)} layers fused; {int((logits != eager_logits).sum())} logits differ.")
    assert len(layers) == model.config.num_hidden_layers and not report.missed
    assert torch.equal(tokens, eager_tokens) and torch.equal(logits, eager_logits)


if __name__ == "__main__":
    main()
