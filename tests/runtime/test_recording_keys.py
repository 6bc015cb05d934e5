"""The parts of recording that need no GPU."""

import random
from types import SimpleNamespace

import pytest
import torch

import fuserope
from fuserope.runtime import program
from fuserope.runtime.cuda_graphs import Replays
from fuserope.runtime.recordings import MAX_RECORDINGS
from fuserope.runtime.results import Results
from fuserope.runtime.spec import CudaGraphSpec, InputMemory, RuntimeSpec

from support.recordings import without_a_gpu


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


@pytest.fixture
def step(monkeypatch):
    """Takes tokens, a weight, a cache and a size. Returns whether it has replayed."""
    pool = without_a_gpu(monkeypatch)
    places = dict(copied=(0,), bound=(1, 2), numbers=(3,), on_host=(), written=(2,))
    spec = RuntimeSpec(
        capturing=CudaGraphSpec(torch.device("cpu"), location=None, **places),
        inputs=tuple(InputMemory(n, None, n, n == 2, 256) for n in range(3)),
    )
    replays = Replays(lambda *_: False, lambda: lambda *_: True, spec)
    replays.pool = pool
    return replays


TOKENS, WEIGHT, *CACHES = torch.zeros(256, 64)


def test_a_new_cache_replays_from_its_first_step_and_a_new_length_from_its_second(step):
    generator, lengths, missed = random.Random(0), set(), 0
    for cache in CACHES[:200]:
        length, steps = generator.randrange(100), generator.randrange(8, 64)
        replayed = [step(TOKENS, WEIGHT, cache, length) for _ in range(steps)]
        assert replayed == [length in lengths, *[True] * (steps - 1)]
        lengths.add(length)
        missed += not replayed[0]
    assert step.pool.made == 200 and len([*step.recordings.values()]) == MAX_RECORDINGS
    assert 0 < missed <= 100


def test_a_growing_cache_is_not_recorded_for_each_length(step):
    for prompt in (10, 40, 10, 25, 10):
        assert not any(step(TOKENS, WEIGHT, CACHES[0], prompt + n) for n in range(50))


def test_more_layers_than_recordings_do_not_drop_each_other(step):
    for _ in range(10):
        replayed = sum(step(TOKENS, weight, CACHES[-1], 1) for weight in CACHES[:48])
    assert replayed == step.pool.made == MAX_RECORDINGS


def test_addresses_that_change_in_every_call_cost_one_recording(step):
    for _ in range(10):
        step(TOKENS, WEIGHT, CACHES[-1], 1)
    assert sum(step(TOKENS, WEIGHT, cache, 1) for cache in CACHES[:100]) == 1


def test_a_few_sizes_in_turn_all_replay(step):
    rounds = [sum(step(TOKENS, WEIGHT, CACHES[0], n) for n in range(20)) for _ in range(3)]
    assert rounds == [0, 20, 20]


def test_a_call_that_writes_to_another_input_does_not_replay(step):
    cache, across = CACHES[0], TOKENS.as_strided((64,), (1,), CACHES[0].storage_offset() - 64 + 1)
    assert [step(TOKENS, WEIGHT, cache, 1) for _ in range(3)] == [False, True, True]
    assert not any(step(*x, cache, 1) for x in [(cache, WEIGHT), (TOKENS, cache)] * 3)
    assert not any(step(across, WEIGHT, cache, 1) for _ in range(3))
    assert step(CACHES[1], WEIGHT, cache, 1)


def test_the_report_counts_the_replays(step):
    with fuserope.record() as report:
        for _ in range(3):
            step(TOKENS, WEIGHT, CACHES[0], 1)
    assert report.calls == {(None, "it is the first call with these sizes"): 1, (None, None): 2}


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


def test_a_counter_is_no_part_of_the_key(monkeypatch):
    def step(x, count, scale):
        return x.sin() * scale, count + 1, scale + 1

    pool, x = without_a_gpu(monkeypatch), torch.ones(4)  # its alignment is in the key
    compiled = torch.compile(step, backend="fuserope", mode="reduce-overhead", dynamic=True)
    for count, scale in zip(range(5, 13), [2] * 4 + [3] * 4):
        assert compiled(x, count, scale)[1:] == (count + 1, scale + 1)
    assert pool.made == 2


def test_a_replay_counts_on_from_its_own_arguments():
    results = Results([7], (8, 8), counters=[(1, 0, 1)])
    assert results([20], results.allocate()) == (8, 21)
