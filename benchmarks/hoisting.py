"""Vision towers that read lengths back in every layer, under eager, Inductor and fuserope.

    python -m benchmarks.hoisting [moonvit] [qwen] [zoo]

Each variant compiles in a process of its own. When all are ready, they are timed one at a time.
`compile_s` is the first call's time at that size, so it includes any recompile.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager

import torch

from benchmarks.timing import launches, wall_ms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BACKENDS = ("eager", "inductor", "fuserope", "fuserope_eager")
SUITES = ("moonvit", "qwen", "zoo")
MOONVIT_IMAGES = {1024: [(32, 32)], 8192: [(64, 64)] * 2}
QWEN_IMAGES = [(32, 32), (24, 36), (46, 34), (28, 52), (64, 64)]
ZOO_TOWERS = (
    *("qwen2_vl_vision", "qwen2_5_vl_vision", "kimi_k25_vision", "pixtral_vision"),
    *("dinov3", "sam3_vit", "vjepa2", "timm_eva02", "timm_qwen3_vit", "timm_gemma4_vit"),
)


def moonvit(tokens, lengths_on):
    from examples.vision_tower import VisionTower

    with torch.device(DEVICE):
        model = VisionTower().to(torch.bfloat16)
    x, positions, ends = model.inputs(*MOONVIT_IMAGES[tokens])
    inputs = {"x": x, "positions": positions, "cu_seqlens": ends.to(lengths_on)}
    return model, {f"moonvit, {tokens} tokens, cu_seqlens on {lengths_on}": inputs}


def qwen():
    """Eight blocks of Qwen2.5-VL, seven of them with windows. One model sees all sizes in turn."""
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as library

    config = library.Qwen2_5_VLVisionConfig(
        depth=8, hidden_size=1280, num_heads=16, fullatt_block_indexes=[7]
    )
    config._attn_implementation = "sdpa"
    with torch.device(DEVICE):
        model = library.Qwen2_5_VisionTransformerPretrainedModel(config).to(torch.bfloat16).eval()
        return model, {
            f"qwen2.5-vl, {rows}x{columns} patches": {
                "hidden_states": torch.randn(rows * columns, 1176, dtype=torch.bfloat16),
                "grid_thw": torch.tensor([[1, rows, columns]]),
            }
            for rows, columns in QWEN_IMAGES
        }


def zoo(name):
    from tests.support.zoo import CASES

    model, inputs = CASES[name].build(torch.bfloat16, DEVICE)
    return model, {f"zoo, {name}": inputs}


def jobs(suite):
    """What each process does: (how to build the model, its arguments, the backends to try).

    Backends get separate processes, because a frame that Dynamo skips for one is skipped for all.
    """
    backends = [("eager", "inductor"), ("fuserope",), ("fuserope_eager",)]
    if suite == "moonvit":
        cases = dict.fromkeys([(1024, DEVICE), (8192, DEVICE), (1024, "cpu")])
        return [(moonvit, case, names) for case in cases for names in backends]
    if suite == "qwen":
        return [(qwen, (), names) for names in backends]
    if suite == "zoo":
        return [(zoo, (tower,), names) for tower in ZOO_TOWERS for names in backends[:2]]
    raise ValueError(f"unknown suite {suite!r}; the suites are {', '.join(SUITES)}")


def first_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def warm_up(model, cases, backend):
    """Yields a row for each case, and the call that is still to be timed."""
    import fuserope  # noqa: F401  registers the backends in a source tree

    compiled = model if backend == "eager" else torch.compile(model, backend=backend)
    counters = torch._dynamo.utils.counters["stats"]
    for case, inputs in cases.items():
        start, graphs = time.perf_counter(), counters["unique_graphs"]
        got = first_tensor(compiled(**inputs)).float()
        seconds, want = time.perf_counter() - start, first_tensor(model(**inputs)).float()
        row = {
            "case": case,
            "backend": backend,
            "compile_s": round(seconds, 1),
            "new_graphs": counters["unique_graphs"] - graphs,
            "error": float((got - want).norm() / want.norm()),
        }
        yield row, lambda inputs=inputs: compiled(**inputs)


def count_launches(call):
    names = launches(call, ()) if DEVICE == "cuda" else []
    return {
        "launches": len(names),
        "rope_launches": sum("rope" in name for name in names),
        "tables": sum("polar" in name or "cos" in name for name in names),
        "read_backs": sum("DtoH" in name for name in names),
    }


@contextmanager
def phase(barrier):
    """No process goes on until all have finished this block, or failed in it."""
    try:
        yield
    finally:
        barrier.wait()


@torch.no_grad()
def measure(build, arguments, backends, barrier, turn):
    with phase(barrier):
        with phase(barrier):
            torch.manual_seed(0)
            model, cases = build(*arguments)
            ready = [pair for backend in backends for pair in warm_up(model, cases, backend)]
        with turn:
            for row, call in ready:
                call()
                row["ms"] = round(wall_ms(call, calls=4, rounds=5), 3)
    # The profiler comes last, because it slows every later launch.
    return [row | count_launches(call) for row, call in ready]


def run_together(work):
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    context, rows = multiprocessing.get_context("spawn"), []
    with context.Manager() as manager, ProcessPoolExecutor(len(work), context) as pool:
        shared = manager.Barrier(len(work)), manager.Lock()
        futures = {pool.submit(measure, *job, *shared): job for job in work}
        for future in as_completed(futures):
            if error := future.exception():
                build, arguments, backends = futures[future]
                print(f"{build.__name__}{arguments} {backends} failed: {error}", file=sys.stderr)
            else:
                rows += future.result()
    inductor = {row["case"]: row["ms"] for row in rows if row["backend"] == "inductor"}
    for row in rows:
        row["speedup"] = round(inductor.get(row["case"], float("nan")) / row["ms"], 2)
    return sorted(rows, key=lambda row: (row["case"], BACKENDS.index(row["backend"])))


def run(suites=SUITES):
    return [row for work in list(map(jobs, suites)) for row in run_together(work)]


if __name__ == "__main__":
    for row in run(sys.argv[1:] or SUITES):
        print(", ".join(f"{name} {value}" for name, value in row.items()))
