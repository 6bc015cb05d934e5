"""The parts of recording that need no GPU."""

from types import SimpleNamespace

import pytest
import torch

from fuserope.runtime import program
from fuserope.runtime.cuda_graphs import Replays
from fuserope.runtime.spec import CudaGraphSpec, RuntimeSpec


def test_a_key_follows_the_addresses_that_a_recording_holds():
    places = dict(bound=(0, 2), copied=(1,), numbers=(), on_host=(), written=())
    spec = RuntimeSpec(capturing=CudaGraphSpec(torch.device("cpu"), location=None, **places))
    key = Replays(print, lambda: print, spec)._key
    weight, tokens, cache, other = torch.zeros(4, 64, dtype=torch.int64)
    first = key([weight, tokens, cache])
    assert key([weight, other, cache]) == first
    moved = key([weight, tokens, other]), key([other, tokens, cache]), key([cache, tokens, weight])
    assert len({first, *moved}) == 4
    assert key([weight, tokens, cache]) == first


def test_a_statement_that_runs_out_of_memory_drops_the_recordings_and_runs_again(monkeypatch):
    room, held = [1], [1]

    def flaky(x):
        if room[0] > len(held):
            return x
        raise torch.OutOfMemoryError

    graph = torch.fx.Graph()
    counted = graph.call_method("add_", (graph.placeholder("x"), 1))
    graph.output((graph.call_function(flaky, (counted,)),))
    pool = SimpleNamespace(release=lambda: bool(held and held.pop()))
    monkeypatch.setattr(program, "pool_of", lambda device: pool)
    spec = RuntimeSpec(capturing=SimpleNamespace(device=None))
    run = program.program(torch.fx.GraphModule({}, graph), spec)
    assert run(torch.zeros(1))[0] == 1 and not held
    room[0] = 0
    with pytest.raises(torch.OutOfMemoryError):
        run(torch.zeros(1))
