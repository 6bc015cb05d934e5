"""What only a real GPU shows: large offsets, long axes, alignment, streams and graphs."""

import gc
import weakref

import pytest
import torch

import fuserope
from fuserope.kernels.custom_ops import plan_op
from fuserope.kernels.launch import binaries

from support import programs, spellings
from support.marks import INDUCTOR, with_and_without_inductor

pytestmark = pytest.mark.gpu


def normed(q, k, cos, sin):
    return programs.rope_qk(programs.rms(q), programs.rms(k), cos, sin)


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def arguments(b=2, h=4, s=33, d=64):
    return randn(b, h, s, d), randn(b, h, s, d), randn(s, d), randn(s, d)


def fused(function, args, **settings):
    compiled = torch.compile(function, backend="fuserope", **settings)
    with fuserope.record() as report:
        compiled(*args)
    assert len(report.fused) == 1
    return compiled


def assert_same(got, want):
    assert all(torch.equal(a, b) for a, b in zip(got, want, strict=True))


def test_offsets_past_two_to_the_31():
    """Compiled at a small size. The large call must switch to 64-bit offsets by itself."""

    def rope(x, cos, sin):
        return programs.rope(x, cos, sin)

    cos, sin = randn(1024, 128), randn(1024, 128)
    small = randn(3, 1024, 128)
    torch._dynamo.mark_dynamic(small, 0)
    compiled = fused(rope, (small, cos, sin))
    x = randn(2**31 // (1024 * 128) + 5, 1024, 128)
    out = compiled(x, cos, sin)
    for part in (slice(0, 3), slice(len(x) // 2, len(x) // 2 + 3), slice(-8, None)):
        assert torch.equal(out[part], rope(x[part], cos, sin))


@pytest.mark.parametrize("shape", [(66_000, 1, 2), (2, 66_000, 1), (1, 2, 66_000)])
def test_each_axis_above_65535(shape):
    args = arguments(*shape, d=8)
    assert_same(fused(normed, args)(*args), normed(*args))


@pytest.mark.parametrize("norm", [spellings.library_rms, spellings.round_then_weigh])
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_views_that_become_misaligned(offset, norm):
    def function(x, w, cos, sin):
        return spellings.adjacent(norm(x, w), cos, sin)

    def shifted(shape, by):
        flat = torch.randn(torch.Size(shape).numel() + 8, device="cuda")
        return flat[by : by - 8].view(shape)

    shapes = (40, 128), (128,), (40, 64), (40, 64)
    compiled = fused(function, [shifted(shape, 0) for shape in shapes])
    args = [shifted(shape, offset) for shape in shapes]
    assert torch.equal(compiled(*args), function(*args))


@pytest.mark.parametrize("dim", [2, 6, 72, 80, 96, 250, 512])
@pytest.mark.parametrize("turn", [spellings.rotate_half, spellings.assigned])
def test_odd_shapes(turn, dim):
    """Also the input for compute-sanitizer; see docs/architecture.md."""

    def function(q, k, w, cos, sin):
        return turn(spellings.round_then_weigh(q, w), cos, sin), turn(k, cos[:, 1:], sin[:, 1:])

    tables = randn(7, 5, dim // 2), randn(7, 5, dim // 2)
    args = randn(3, 7, 5, dim), randn(3, 7, 4, dim), randn(dim), *tables
    assert_same(fused(function, args)(*args), function(*args))


@with_and_without_inductor
def test_runs_on_the_current_stream(options):
    args = arguments()
    compiled, fresh, side = (
        fused(normed, args, options=options),
        randn(*args[0].shape),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the old Q
        args[0].copy_(fresh)
        got = compiled(*args)
    torch.cuda.synchronize()
    assert_same(got, normed(*args))


@with_and_without_inductor
def test_graph_replay_sees_changed_tables(options):
    args = arguments()
    compiled, graph = fused(normed, args, options=options), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = compiled(*args)
    for _ in range(3):
        for tensor in args:
            tensor.normal_()
        graph.replay()
        assert_same(got, normed(*args))


@with_and_without_inductor
def test_inference_never_synchronises(options):
    args = arguments()
    compiled = fused(normed, args, options=options, dynamic=True)
    other = arguments(s=50)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = compiled(*other)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(got, normed(*other))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_inductor_modes_capture_the_kernel(mode):
    from torch._dynamo.utils import counters

    counters.clear()
    compiled = fused(
        normed, arguments(), options=torch._inductor.list_mode_options(mode) | INDUCTOR
    )
    for _ in range(4):
        args = arguments()
        assert_same([x.clone() for x in compiled(*args)], normed(*args))
    assert not counters["inductor"]["cudagraph_skips"]


def test_tritons_launch_hooks_see_our_kernels():
    from triton.knobs import runtime

    args, seen = arguments(), []
    compiled = fused(normed, args)
    runtime.launch_enter_hook.add(hook := lambda metadata: seen.append(metadata.get()["name"]))
    try:
        got = compiled(*args)
    finally:
        runtime.launch_enter_hook.remove(hook)
    compiled(*args)
    assert len(seen) == 1 and seen[0].startswith("rope_")
    assert_same(got, normed(*args))


def test_a_binary_that_triton_loaded_outlives_its_kernel(monkeypatch):
    """A captured graph may still launch it. This is the path that ROCm takes."""
    loaded = []
    monkeypatch.setattr(binaries, "static_launcher", lambda c, *_: loaded.append(weakref.ref(c)))
    args = arguments(h=7, d=24)
    assert_same(fused(normed, args)(*args), normed(*args))
    for op in plan_op._OPS.values():
        op.runner._variants.clear()
        op.runner._bindings.clear()
    torch.compiler.reset()
    gc.collect()
    assert loaded and all(reference() for reference in loaded)
