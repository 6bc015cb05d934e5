"""Seconds until a model at full depth gives its first result, in a new process."""

import importlib
import os
import subprocess
import sys
import tempfile
from functools import partial

import torch

from benchmarks import timing
from benchmarks.networks import build
from benchmarks.timing import DEVICE

DEPTHS = {"longcat": (10, 20), "z_image": (30, 2), "qwen3_decode": (28,)}
SAVEABLE = "TENSOR_MATCH", "SHAPE_ENV", "GLOBAL_STATE"
"""torch cannot save some of the other guards on a transformers model, under any backend."""


@torch.no_grad()
def first_result(name, backend, parts):
    """With `blocks`, each layer is compiled on its own, as by `compile_repeated_blocks`."""
    network, inputs = build(name, *DEPTHS[name])
    kwargs = inputs() if callable(inputs) else inputs
    network(**kwargs)
    lists = (x for x in network.children() if isinstance(x, torch.nn.ModuleList))
    modules = [layer for layers in lists for layer in layers] if parts == "blocks" else [network]

    def start():
        if backend == "fuserope":  # as its entry point does, which a source tree lacks
            importlib.import_module("fuserope")
        for module in modules:
            module.compile(backend=backend)
        network(**kwargs)

    return timing.once_us(start)[0] / 1e6


@torch.no_grad()
def artifact(step, path):
    """Saves a Qwen3-0.6B, or loads it. Returns the seconds from the load to the first result."""
    importlib.import_module("fuserope")
    network = build("qwen3_decode", 28)[0]
    tokens = torch.arange(3, 67, device=DEVICE)[None]
    torch._dynamo.config.enable_aot_compile = True
    want = hidden_states(network, tokens)
    if step == "save":
        options = {"guard_filter_fn": lambda guards: [x.guard_type in SAVEABLE for x in guards]}
        compiled = torch.compile(hidden_states, backend="fuserope", fullgraph=True, options=options)
        compiled.aot_compile(((network, tokens), {})).save_compiled_function(path)
    with open(path, "rb") as file:
        load = partial(torch.compiler.load_compiled_function, file, f_globals=globals())
        us, got = timing.once_us(lambda: load()(network, tokens))
    assert not timing.accuracy([got], [want])["differ"]
    return us / 1e6


def hidden_states(network, tokens):
    """Without a mask, attention is causal both when traced and in eager."""
    return network(tokens, attention_mask={"full_attention": None}, use_cache=False)[0]


def seconds(folder, *arguments):
    """In a new process, whose caches lie in `folder`."""
    settings = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), folder)
    settings["TORCHINDUCTOR_COMPILE_THREADS"] = "8"
    command = [sys.executable, "-m", "benchmarks.start_up", *arguments]
    return float(subprocess.check_output(command, env=os.environ | settings).split()[-1])


def loading():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as empty:
        seconds(folder, "artifact", "save", path := f"{folder}/qwen3.bin")
        caches = {"warm": folder, "empty": empty}
        found = {name: seconds(x, "artifact", "load", path) for name, x in caches.items()}
    yield
    yield [{"case": "artifact", "contender": f"{name} caches", "s": s} for name, s in found.items()]


def measure(name, backend, parts):
    """The backend `eager` is Dynamo alone. All run side by side, with 8 compile threads each."""
    records = []
    with tempfile.TemporaryDirectory() as folder:
        for caches in ("empty", "warm")[: 1 + (backend != "eager")]:
            record = {"case": f"{name}, {parts}", "contender": f"{backend}, {caches} caches"}
            records.append(record | {"s": seconds(folder, "first_result", name, backend, parts)})
    yield
    yield records


def jobs():
    backends = "eager", "inductor", "fuserope"
    return [*(partial(measure, "qwen3_decode", x, "whole") for x in backends), partial(loading)]


def block_jobs():
    """Against Inductor on the repeated blocks, which is what diffusers recommends."""
    cases = (
        ("inductor", "blocks"),
        ("fuserope", "blocks"),
        ("fuserope", "whole"),
        ("eager", "whole"),
    )
    return [partial(measure, name, *case) for name in ("longcat", "z_image") for case in cases]


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
