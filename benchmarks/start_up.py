"""Seconds until a model at full depth gives its first result, in a new process."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch

import fuserope  # noqa: F401  registers the backends in a source tree
from benchmarks.networks import build

DEPTHS = {"longcat": (10, 20), "qwen3_decode": (28,)}


@torch.no_grad()
def first_result(name, backend):
    network, inputs = build(name, *DEPTHS[name])
    kwargs = inputs() if callable(inputs) else inputs
    network(**kwargs)
    torch.cuda.synchronize()
    start = time.perf_counter()
    torch.compile(network, backend=backend)(**kwargs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure(name, backend):
    """The backend `eager` is Dynamo alone. All run side by side, with 8 compile threads each."""
    records = []
    with tempfile.TemporaryDirectory() as folder:
        settings = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
        settings["TORCHINDUCTOR_COMPILE_THREADS"] = "8"
        command = [sys.executable, "-m", "benchmarks.start_up", name, backend]
        for caches in ("empty", "warm")[: 1 + (backend == "fuserope_eager")]:
            seconds = float(subprocess.check_output(command, env=os.environ | settings).split()[-1])
            records.append({"case": name, "contender": f"{backend}, {caches} caches", "s": seconds})
    yield
    yield records


def jobs():
    backends = "eager", "inductor", "fuserope_eager"
    return [partial(measure, name, backend) for name in DEPTHS for backend in backends]


if __name__ == "__main__":
    print(first_result(*sys.argv[1:]))
