"""A Qwen3 with random weights: no bit changes, most ops are gone, and on a GPU it is faster."""

import os
import time

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.benchmark import Timer
from transformers import Qwen3Config, Qwen3Model

import fuserope

GPU = torch.cuda.is_available()


def qwen3():
    """On a GPU, four layers at the widths of Qwen3-8B. Otherwise a sixteenth of those widths."""
    device, scale = ("cuda", 16) if GPU else ("cpu", 1)
    config = Qwen3Config(
        num_hidden_layers=4,
        hidden_size=256 * scale,
        intermediate_size=768 * scale,
        num_attention_heads=2 * scale,
        num_key_value_heads=max(scale // 2, 1),
        vocab_size=1000,
    )
    with torch.device(device):
        model = Qwen3Model(config).to(torch.bfloat16).eval()
        return model, torch.randint(1000, (1, 4096 if GPU else 32))


def op_count(run):
    """Of those that allocate a result, and are not inside another."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as trace:
        run()
    ops = {event for event in trace.events() if "::" in event.name}
    return sum(event.cpu_parent not in ops and event.cpu_memory_usage > 0 for event in ops)


@torch.no_grad()
def main():
    model, tokens = qwen3()
    want = model(tokens)[0].view(torch.int16)
    print(f"Qwen3, 4 layers, {tokens.numel()} tokens, bfloat16, on {tokens.device.type}\n")
    print(f"{'':16}{'bits changed':>14}{'first result':>14}{'ms a call' if GPU else 'ops':>12}")
    with fuserope.record() as report:
        for backend in ("eager", "inductor", "fuserope") if GPU else ("eager", "fuserope"):
            run = model if backend == "eager" else torch.compile(model, backend=backend)
            start = time.perf_counter()
            changed = (run(tokens)[0].view(torch.int16) != want).float().mean().item()
            first = time.perf_counter() - start
            if GPU:
                timer = Timer("run(tokens)", globals={"run": run, "tokens": tokens})
                cost = f"{timer.timeit(20).mean * 1e3:.2f}"
            else:
                cost = op_count(lambda: run(tokens))  # noqa: B023
            print(f"{backend:16}{changed:14.0%}{first:12.1f} s{cost:>12}")
    print(f"\nFused: {len(report.fused)} norms with RoPE, and {len(report.glue)} other regions.")
    if not GPU:
        print("The speed needs a GPU. On the CPU, a small fused op runs as PyTorch ops.")
    assert report.fused and not changed


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler logs each start and stop
    main()
