"""Under a mode, `fuserope` replays CUDA graphs, and a caller cannot tell but by the time."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuserope
from fuserope.runtime import cuda_graphs, recordings

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:fuserope")]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(id(g)) or replay(g))
    with torch.no_grad():
        yield seen


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(256, 256) for _ in range(3))
        self.norm = nn.RMSNorm(256)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def block():
    return Block().to("cuda", torch.bfloat16).requires_grad_(False)


def rand(rows=4):
    return torch.randn(rows, 256, device="cuda", dtype=torch.bfloat16)


def graphed(function, **settings):
    return torch.compile(function, backend="fuserope", mode="reduce-overhead", **settings)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_result_survives_later_calls_and_other_models(mode, replays):
    models = block(), block()
    compiled, inputs = list(map(graphed, models)), [rand() for _ in range(4)]
    with mode():
        got = [run(x) for x in inputs for run in compiled]
    assert all(map(torch.equal, got, [model(x) for x in inputs for model in models]))
    assert len(replays) == 6


def test_writes_and_views_of_arguments(replays):
    def step(x, cache, at):
        cache.index_copy_(0, at, x * 2 + 1)
        at += 1
        y = x.exp()
        return cache, cache[1:], x[:, 3:], y[:, :5], y, y, at.shape[0]

    compiled = graphed(step)
    ours, theirs = ([rand(8) * 0, torch.tensor([0], device="cuda")] for _ in range(2))
    for x in (rand(1) for _ in range(5)):
        version, got = ours[0]._version, compiled(x, *ours)
        torch.testing.assert_close(got, step(x, *theirs), rtol=0, atol=0)
        assert got[0] is ours[0] and got[4] is got[5] and ours[0]._version > version
        assert got[2].data_ptr() == x[:, 3:].data_ptr() and got[3].data_ptr() == got[4].data_ptr()
    assert len(replays) == 4


def test_random_numbers_are_eagers(replays):
    def noisy(x):
        return F.dropout(x, 0.5) + torch.randn_like(x)

    x, results = rand(), []
    for run in (graphed(noisy), noisy):
        torch.manual_seed(3)
        results.append([run(x) for _ in range(4)] + [torch.rand(3, device="cuda")])
    assert all(map(torch.equal, *results)) and replays


def test_weights_that_are_changed_swapped_or_moved(replays):
    model, x, kept = block(), rand(), []
    compiled = graphed(model)
    changes = [
        lambda: model.up.weight.mul_(2),
        lambda: kept.append(model.up.weight.data) or setattr(model.up.weight, "data", rand(256)),
        lambda: setattr(model.down, "weight", nn.Parameter(rand(256), False)),
        lambda: model.cpu().cuda(),
    ]
    for change in changes:
        assert all(torch.equal(compiled(x), model(x)) for _ in range(3))
        change()
    assert all(torch.equal(compiled(x), model(x)) for _ in range(3)) and len(replays) >= 10


def test_autocast_follows_the_weights(replays):
    model, x = Block().cuda(), rand().float()
    compiled = graphed(model)
    for _ in range(4):
        with torch.autocast("cuda", torch.bfloat16):
            assert torch.equal(compiled(x), model(x))
        model.up.weight.mul_(1.5)
    assert replays


def test_threads_with_their_own_streams(replays):
    model, inputs = block(), [rand() for _ in range(40)]
    compiled, want = graphed(model), list(map(model, inputs))
    compiled(inputs[0])
    torch.cuda.synchronize()

    def work(x):
        with torch.no_grad(), torch.cuda.stream(stream := torch.cuda.Stream()):
            result = compiled(x)
            stream.synchronize()
        return result

    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(work, inputs), want))
    assert len(replays) > 30


def test_changing_shapes_keep_few_graphs_and_flat_memory(replays, monkeypatch):
    monkeypatch.setattr(recordings, "MAX_RECORDINGS", 4)
    model, used = block(), []
    compiled = graphed(model, dynamic=True)
    for _ in range(6):
        for x in map(rand, sorted([*range(2, 12)] * 4)):
            assert torch.equal(compiled(x), model(x))
        gc.collect()
        used.append(torch.cuda.memory_reserved())
    assert used[-1] == used[2] and replays
    graphs = (x for x in gc.get_objects() if type(x) is cuda_graphs.Replays)
    assert max(len([*x.recordings.values()]) for x in graphs) <= 4


def test_each_request_brings_a_new_cache(replays):
    def step(x, cache):
        return cache.copy_(cache * 0.5 + x).sigmoid() * x

    compiled, x = graphed(step), rand()
    for cache in [rand() for _ in range(50)]:
        theirs = cache.clone()
        assert all(torch.equal(compiled(x, cache), step(x, theirs)) for _ in range(10))
    assert len(replays) == 499


@pytest.mark.parametrize(
    ("cause", "function"),
    [
        ("from the CPU", lambda x: x[:, [1, 5]] * 2),
        ("works on cpu", lambda x: x.cpu() + 1),
        ("reads a value back", lambda x: x[x > 0]),
    ],
)
def test_the_report_says_what_cannot_be_captured(cause, function, replays):
    with fuserope.record() as report:
        compiled = graphed(lambda x: function(x), fullgraph=True)
        assert all(torch.equal(compiled(x), function(x)) for x in (rand(), rand(), rand()))
    (miss,) = report.missed
    assert miss.reason == "no_cuda_graph" and cause in miss.detail and not replays


def test_a_failed_recording_leaves_the_device_usable(replays):
    def invert(x):
        return torch.linalg.inv(x) * 2

    x, compiled = torch.randn(5, 5, device="cuda"), graphed(invert)
    with fuserope.record() as report, pytest.warns(RuntimeWarning, match="recording it failed"):
        assert all(torch.equal(compiled(x), invert(x)) for _ in range(3))
    assert [miss.reason for miss in report.missed] == ["no_cuda_graph"]
    model, x = block(), rand()
    compiled = graphed(model)
    assert all(torch.equal(compiled(x), model(x)) for _ in range(3)) and len(replays) == 2


def test_it_can_be_inside_the_users_own_graph():
    model, x = block(), rand()
    compiled = graphed(model)
    compiled(x), compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = compiled(x)
    x.mul_(2)
    graph.replay()
    assert torch.equal(result, model(x))


def test_deterministic_algorithms_do_not_fill_the_inputs(replays):
    model = block()
    compiled = graphed(model)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(torch.equal(compiled(x), model(x)) for x in (rand() for _ in range(4)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(replays) == 3


@pytest.mark.parametrize(
    "view",
    [
        lambda h: h[:, :1].expand_as(h),
        lambda h: h.t(),
        lambda h: h.as_strided((4, 256), (1, 1)),
        lambda h: h.view(torch.int16)[1:],
        lambda h: h[:0],
    ],
)
def test_a_result_keeps_its_layout(view, replays):
    def function(x):
        return view(x.sin())

    compiled, x = graphed(function), rand()
    for _ in range(3):
        got, want = compiled(x.mul_(2)), function(x)
        assert torch.equal(got, want) and got.stride() == want.stride()
    assert replays


def test_a_switch_of_precision_is_followed(replays, monkeypatch):
    x = torch.randn(256, 2048, device="cuda", dtype=torch.float16)
    compiled, results = graphed(lambda x: F.linear(x, x)), []
    for on in (True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", on)
        results.append(F.linear(x, x))
        assert all(torch.equal(compiled(x), results[-1]) for _ in range(3))
    assert not torch.equal(*results) and len(replays) == 4


def test_the_workspaces_of_all_graphs_stay_theirs():
    x, weight = (torch.randn(n, 65536, device="cuda", dtype=torch.bfloat16) for n in (16, 64))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        want = F.linear(x, weight)
    with torch.cuda.graph(graph, stream=stream):
        F.linear(x, weight)

    def leaves_others_alone(run):
        with torch.cuda.stream(stream):
            others = [torch.zeros(2**18 * n, device="cuda") for n in (32, 32, 8, 8, 4, 4, 1, 1)]
        torch.cuda.synchronize()
        run()
        torch.cuda.synchronize()
        return not any(other.any() for other in others)

    compiled = graphed(lambda x, weight: F.linear(x, weight))
    assert all(torch.equal(compiled(x, weight), want) for _ in range(3))
    assert leaves_others_alone(graph.replay)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert leaves_others_alone(lambda: compiled(x, weight))


@pytest.fixture
def one_more_gigabyte():
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_what_fits_in_eager_runs(replays, one_more_gigabyte):
    def widen(x, calls):
        calls += 1
        return x[:, None].repeat(1, 256).cumsum(1)[:, -1].clone()

    compiled, calls = graphed(widen, dynamic=True), torch.zeros(2, device="cuda")
    sizes = [80_000] * 3 + [430_000] * 3 + [80_000] * 3  # 160 MB, and 880 MB
    for rows in sizes:
        assert (compiled(torch.ones(rows, device="cuda"), calls) == 256).all()
    assert calls[0] == len(sizes) and len(replays) == 2 + 0 + 3


@pytest.mark.gpu
@torch.no_grad()
def test_a_replay_counts_only_the_writes_that_eager_counts():
    def model(x, y, cache):
        (scale := y * 2).unsqueeze_(0).squeeze_(0)
        return cache.add_(x * scale + 1) * 2

    args = [torch.randn(8, device="cuda") for _ in range(3)]
    compiled = torch.compile(model, backend="fuserope", mode="reduce-overhead")
    for _ in range(3):
        before = [x._version for x in args]
        compiled(*args)
        assert [x._version > old for x, old in zip(args, before)] == [False, False, True]


def test_a_counter_needs_no_recording_of_its_own(replays):
    def step(x, count, scale):
        return x.sin() * scale, count + 1, scale + 1

    compiled, x = graphed(step, dynamic=True), torch.ones(4, device="cuda")
    for count, scale in zip(range(5, 13), [2] * 4 + [3] * 4):
        y, *numbers = compiled(x, count, scale)
        assert torch.equal(y, x.sin() * scale) and numbers == [count + 1, scale + 1]
    assert len(replays) == 6
