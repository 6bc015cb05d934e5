"""Whole models beside Inductor: time, and the share of results whose bits are not eager's."""

import re
import time
from collections import Counter
from functools import partial

import torch

from benchmarks import timing
from benchmarks.networks import MAIN, MODELS, OTHERS, build
from benchmarks.timing import WITH_INDUCTOR

PRODUCTS = re.compile(r"gemm|gemv|nvjet|cutlass|cublas|flash|fmha|sdpa|fprop|splitk", re.I)
EAGER_NUMERICS = {
    "emulate_precision_casts": True,
    "eager_numerics.division_rounding": True,
    "eager_numerics.disable_ftz": True,
    "eager_numerics.use_pytorch_libdevice": True,
    "pattern_matcher": False,
    "shape_padding": False,
    "layout_optimization": False,
}
"""Everything that Inductor offers for keeping eager's numerics."""
CONTENDERS = "eager", "inductor", "inductor, eager numerics", "fuserope", WITH_INDUCTOR


def compiled(network, contender, cuda_graphs=False):
    options = {"triton.cudagraphs": cuda_graphs}
    if contender == "inductor, eager numerics":
        contender, known = "inductor", torch._inductor.list_options()
        options |= {name: on for name, on in EAGER_NUMERICS.items() if name in known}
    return timing.compile_as(contender, network, options)


def forward(network, inputs, contender, cuda_graphs=True):
    """A function for `inputs` makes it a decode step, with a cache of its own."""
    kwargs = inputs() if callable(inputs) else inputs
    run = compiled(network, contender, cuda_graphs and callable(inputs))

    def call():
        torch.compiler.cudagraph_mark_step_begin()
        output = run(**kwargs)
        while not isinstance(output, torch.Tensor):
            output = output[0]
        return [output]

    return call


def compare(case, calls, want, repeats, rounds=12, profiled=True):
    """`glue_us` is the GPU's time in all but matrix products, convolutions and attention."""
    torch._dynamo.config.recompile_limit = 64
    records = {name: {"case": case, "contender": name} for name in calls}
    for name, call in calls.items():
        start = time.perf_counter()
        records[name]["differ"] = timing.accuracy(call(), want)["differ"]
        records[name]["first_s"] = time.perf_counter() - start
    timing.wall_us(calls, repeats=2, rounds=1)
    torch.cuda.empty_cache()
    yield
    for name, us in timing.wall_us(calls, repeats, rounds).items():
        records[name] |= {"us": us, "peak_mb": timing.peak_mb(calls[name])}
    for name, call in calls.items() if profiled else ():
        kernels = timing.kernel_times(call)
        glue = (us for kernel, us in kernels if "triton_" in kernel or not PRODUCTS.search(kernel))
        records[name] |= {"glue_us": sum(glue), "launches": len(kernels)}
        totals = Counter()
        for kernel, us in kernels:
            totals[kernel[:120]] += us
        records[name]["slowest"] = dict(totals.most_common(30))
    yield list(records.values())


def measure(name, contenders=CONTENDERS, models=MODELS):
    network, inputs = build(name, models=models)
    want = [x.clone() for x in forward(network, inputs, "eager")()]
    calls = {contender: forward(network, inputs, contender) for contender in contenders}
    yield from compare(name, calls, want, repeats=10 if callable(inputs) else 2)


def without_graphs():
    network, inputs = build("qwen3_decode", 28)
    contenders = "inductor", "fuserope"
    calls = {contender: forward(network, inputs, contender, False) for contender in contenders}
    yield from compare("qwen3-0.6b, no CUDA graphs", calls, forward(network, inputs, "eager")(), 5)


def jobs():
    return [*(partial(measure, model.__name__) for model in MAIN), partial(without_graphs)]


def other_jobs():
    contenders = "eager", "inductor", "fuserope"
    return [partial(measure, model.__name__, contenders) for model in OTHERS]
