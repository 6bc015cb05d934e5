"""Custom ops and tensor subclasses run inside a CUDA graph, unless their Python code matters."""

import random
import sys
import time

import pytest
import torch
from torch import nn

import fuserope
from fuserope.runtime.user_code import MAX_SETBACKS

from support.recordings import without_a_gpu
from support.subclasses import Scaled, quantised

triton = pytest.importorskip("triton")
tl = triton.language
FACTOR, CALLS, CACHE, SHIFT = 2, [], {}, torch.ones(())


@pytest.fixture(autouse=True)
def graphs(device, monkeypatch):
    with torch.no_grad():
        yield device == "cpu" and without_a_gpu(monkeypatch)


def op(function, **settings):
    name = f"tests::user_{function.__name__}"
    made = torch.library.custom_op(
        name, function, mutates_args=(), schema="(Tensor x) -> Tensor", **settings
    )
    made.register_fake(torch.empty_like)
    return made


@op
def scaled(x):
    return x * FACTOR


@op
def cached(x):
    return x * CACHE.setdefault(x.shape, 3)


@op
def counted(x):
    CALLS.append(1)
    return x * len(CALLS)


@op
def ticking(x):
    return x * (time.time() > 0)


@op
def random_in_python(x):
    return x * random.random()


@op
def random_on_the_host(x):
    return x * torch.rand(()).item()


@op
def shifted(x):
    return x + SHIFT


@op
def nested(x):
    factor = x.shape[0]

    def times(y):
        return y * factor

    return torch.vmap(times)(x)


def with_a_closure():
    factor = 2
    times = lambda y: y * factor  # noqa: E731

    def enclosed(x):
        return times(x)

    return op(enclosed)


def results(function, inputs, before=lambda _: None):
    CALLS.clear(), CACHE.clear(), random.seed(0), torch.manual_seed(0)
    return [(before(n), function(x))[1] for n, x in enumerate(inputs)]


def replays(function, device, count=6, before=lambda _: None):
    """The report of some calls, which have eager's results, and how many of them replayed."""
    inputs = torch.randn(count, 24, 32, device=device).bfloat16().unbind()
    compiled = torch.compile(lambda x: function(x) + 1, backend="fuserope", mode="reduce-overhead")
    with fuserope.record() as report:
        got = results(compiled, inputs, before)
    assert all(map(torch.equal, got, results(lambda x: function(x) + 1, inputs, before)))
    return report, sum(n for (_, why_not), n in report.calls.items() if not why_not)


@pytest.mark.parametrize("function", [scaled, cached, nested])
def test_a_custom_op_replays_once_it_is_seen_to_change_nothing(function, device):
    assert replays(function, device)[1] == 4


def test_a_recording_ends_with_the_state_that_it_has_read(device, monkeypatch):
    def before(call):
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", 3 + call // 5)

    assert replays(scaled, device, 10, before)[1] == 6


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (counted, "changes Python state"),
        (ticking, "calls `time`"),
        (random_in_python, "random"),
        (random_on_the_host, "random numbers on the CPU"),
        (with_a_closure(), "`factor` from a closure"),
        (shifted, "a tensor that is not among its arguments"),
    ],
)
def test_code_that_matters_is_never_skipped(function, why, device):
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        report, replayed = replays(function, device, 2 * MAX_SETBACKS + 2)
    (miss,) = report.missed
    assert not replayed and miss.reason == "no_cuda_graph" and why in miss.detail


class Real(Scaled):
    def product(self, x):
        return super().product(x if type(x) is torch.Tensor else -x)


@pytest.mark.parametrize(("kind", "expected"), [(Scaled, 9), (Real, 8)])
def test_a_recording_follows_the_tensors_inside_a_subclass(kind, expected, device, graphs):
    layer, first = nn.Linear(1, 1, bias=False), kind.random(device=device)
    layer.weight = nn.Parameter(first, requires_grad=False)
    versions = torch.stack([first.integers, -first.integers])  # equally aligned

    def before(call):
        layer.weight.integers = versions[call // 8].detach()

    report, replayed = replays(layer, device, 10, before)
    assert replayed == expected and len(report.graphs) == 1
    assert device == "cuda" or graphs.made == 2


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_torchao_replays(kind, device):
    layer = quantised(nn.Sequential(nn.Linear(32, 32)).to(device, torch.bfloat16), kind)
    assert replays(layer, device)[1] == 5


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_an_op_that_launches_a_triton_kernel_replays(device):
    @triton.jit
    def negate(x, y, block: tl.constexpr):
        at = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(y + at, -tl.load(x + at))

    @op
    def launched(x):
        y = torch.empty_like(x)
        negate[lambda meta: (x.numel() // meta["block"],)](x, y, block=256)
        return y

    assert replays(launched, device)[1] == 4


def test_a_lambda_may_use_the_tensors_of_its_call(device):
    @op
    def with_grid(x):
        y = x * 2
        return y + (lambda: x.numel() + y.numel())()

    assert replays(with_grid, device)[1] == 4
