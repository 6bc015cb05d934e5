"""Lets CPU tensors take the path of CUDA graphs. A replay runs the code again."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from fuserope.compat.tracing import FakeTensor
from fuserope.runtime import analysis, cuda_graphs
from fuserope.runtime.overlaps import Spans


class Rerun:
    def __init__(self, run, args, spec, pool):
        count, written = len(args) - len(spec.capturing.parts), spec.capturing.written
        self.replay = lambda given, _: run(*given[:count])
        self.results, self.written = SimpleNamespace(allocate=list), []
        self.writes = Spans.of([args[n] for n in written if n in spec.capturing.bound])
        self.lengths = [(n, args[n].nbytes) for n in spec.capturing.copied]
        pool.made += 1

    writes_to_a_copied = cuda_graphs._Recording.writes_to_a_copied


def without_a_gpu(monkeypatch):
    """Returns the pool, whose `made` counts the recordings."""
    pool = SimpleNamespace(lock=nullcontext(), owners=set(), made=0)
    pool.take_turn = pool.is_too_large = bool
    monkeypatch.setattr(cuda_graphs, "_Recording", Rerun)
    monkeypatch.setattr(cuda_graphs, "pool_of", lambda _: pool)
    monkeypatch.setattr(analysis, "_graphed_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(FakeTensor, "is_cpu", False, raising=False)
    return pool
