"""The time of fuserope's own passes as a model gets deeper, and on a huge pointwise chain."""

import time
from functools import partial
from unittest import mock

import torch

import fuserope
from benchmarks.networks import language_model
from benchmarks.timing import DEVICE
from fuserope import backend

LAYERS = (8, 20, 40, 80)
CHAINS = (500, 2000)


def _passes(case, function, *args):
    seconds, run_passes = [], backend.run_passes

    def timed(*given):
        start = time.perf_counter()
        result = run_passes(*given)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(backend, "run_passes", timed):
        report = fuserope.explain(function)(*args)
    return {
        "case": case,
        "contender": "fuserope",
        "us": sum(seconds) * 1e6,
        "fused": len(report.fused),
        "kernels": len({record.kernel_source for record in report.fused}),
    }


def _layers(count):
    tokens = torch.randint(1024, (1, 16), device=DEVICE)
    return _passes(f"qwen3, {count} layers", language_model("qwen3", count, 64, 64, 16), tokens)


def _chain(length):
    def function(x, scale):
        for _ in range(length // 4):
            x = x * scale + -x * scale
        return x

    return _passes(f"a chain of {length} ops", function, *torch.randn(2, 4, 64, device=DEVICE))


def measure():
    _layers(1)  # builds the kernel, which all depths share
    yield
    cases = [partial(_layers, n) for n in LAYERS] + [partial(_chain, n) for n in CHAINS]
    # One full garbage collection takes as long as 30 layers, and may fall into either run.
    yield [min(case(), case(), key=lambda record: record["us"]) for case in cases]


def jobs():
    return [partial(measure)]
