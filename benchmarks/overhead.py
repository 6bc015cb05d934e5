"""What fuserope costs on the host: time per fused call, and time to compile."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import fuserope  # noqa: F401  registers the backend in a source tree
from benchmarks import cases, timing
from benchmarks.networks import language_model
from benchmarks.timing import DEVICE

LAYERS = 32
RIVALS = "inductor", "fuserope", timing.WITH_INDUCTOR


def stack(rope):
    """Matrix products keep the layers' kernels apart."""

    def layers(q, k, cos, sin, weight):
        for _ in range(LAYERS):
            q, k = q @ weight, k @ weight
            if rope:
                q, k = cases.longcat_rope(q, k, cos, sin)
        return q, k

    return layers


def host_time():
    """What a rotation of one token adds to a layer. Each backend makes it one launch."""
    with torch.device(DEVICE):
        args = *cases.qk(1, 24, 24), *cases.pair_tables(1), cases.rand(128, 128) / 128**0.5
    calls = {
        (name, rope): partial(timing.compiled(stack(rope), name), *args)
        for name in RIVALS
        for rope in (True, False)
    }
    timing.wall_us(calls, repeats=2, rounds=1)
    yield
    times = timing.wall_us(calls, repeats=10, rounds=21)
    added = {name: (times[name, True] - times[name, False]) / LAYERS for name in RIVALS}
    records = [{"case": "host time per call", "contender": n, "us": us} for n, us in added.items()]
    yield records
    for name, record in zip(RIVALS, records):
        full, bare = (len(timing.launches(calls[name, rope])) for rope in (True, False))
        record["launches"] = (full - bare) / LAYERS


def first_call_us(backend):
    model = language_model("qwen3", LAYERS, 1024, 3072, 16)
    tokens = torch.randint(1024, (1, 512), device=DEVICE)
    with torch.no_grad():
        model(tokens)
        start = time.perf_counter()
        timing.compile_as(backend, model)(tokens)[0].sum().item()
    return (time.perf_counter() - start) * 1e6


def compile_time(backend):
    """Two new processes in turn, on one cache folder that starts empty."""
    records = []
    with tempfile.TemporaryDirectory() as cache:
        folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": f"{cache}/triton"}
        command = [sys.executable, "-m", "benchmarks.overhead", backend]
        for state in ("cold", "warm"):
            printed = subprocess.check_output(command, env=os.environ | folders, text=True)
            us = float(printed.split()[-1])
            records.append({"case": f"compile 32 layers, {state}", "contender": backend, "us": us})
    yield
    yield records


def jobs():
    return [partial(compile_time, backend) for backend in RIVALS] + [partial(host_time)]


if __name__ == "__main__":
    print(first_call_us(sys.argv[1]))
