"""The C++ loops on the CPU have eager's bits, and only regions that repay a build get them."""

import logging
from unittest import mock

import pytest
import torch

from fuserope.compat import cpp
from fuserope.kernels.codegen import cpp_section
from fuserope.kernels.custom_ops import cpu_loops
from fuserope.kernels.exact.verify import difference
from fuserope.kernels.launch import executable
from fuserope.kernels.launch.tables import every_pattern
from fuserope.testing import assert_exact, assert_fuses

from support import decode_steps
from support.decode_steps import CONV_STEPS, DELTA_STEPS, conv_inputs, delta_inputs, plain, recur
from support.marks import slow
from support.programs import rope, rope_adjacent, rope_complex
from support.spellings import compose

pytestmark = pytest.mark.skipif(not cpp.compiler(), reason="needs a C++ compiler")
FLOATS = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.fixture
def any_size(monkeypatch, caplog):
    """Every region gets loops. One that failed its check would be hidden by PyTorch ops."""
    monkeypatch.setattr(cpu_loops, "LARGE_ELEMENTS", 0)
    caplog.set_level(logging.INFO, "fuserope.kernels")
    yield
    messages = [record.getMessage() for record in caplog.get_records("call")]
    assert not [text for text in messages if "differ" in text or "exit status" in text]


@pytest.fixture
def builds(monkeypatch, fresh_verdicts):
    monkeypatch.setattr(executable, "build", build := mock.Mock(wraps=executable.build))
    return build


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def source(function, *args, **settings):
    """The loops of the one fused call, which has eager's bits and strides; empty if it has none."""
    (fused,) = assert_exact(function, *args, **settings).fused
    return fused.kernel_source * ("#pragma omp" in fused.kernel_source)


def normed(x, cos, sin):
    return rope(torch.rms_norm(x, x.shape[-1:], eps=1e-6), cos, sin)


def arguments(tokens=5, width=72, dtype=torch.bfloat16, make=torch.randn):
    return [make(*lead, tokens, width, dtype=dtype) for lead in ((4,), (), ())]


def edge_values(*shape, dtype):
    """Signed zeros, denormals, the largest numbers, infinities and NaN among normal numbers."""
    info = torch.finfo(dtype)
    least, normal = info.smallest_normal * info.eps, info.smallest_normal
    edges = [0, least, 3 * least, normal, normal**0.5, 1, info.max**0.5, info.max, torch.inf]
    edges = torch.tensor([*edges, torch.nan], dtype=dtype)
    x = torch.randn(shape, dtype=dtype)
    return x.where(torch.rand(shape) < 0.3, edges[torch.randint(len(edges), shape)] * x.sign())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("function", "width"), [(rope, 70), (rope_adjacent, 38)])
def test_edge_values(function, width, dtype, any_size):
    assert source(function, *arguments(200, width, dtype, edge_values))


@pytest.mark.parametrize("dtype", FLOATS)
def test_edge_values_in_a_norm(dtype, any_size):
    x, cos, sin = arguments(50, 74, dtype)
    x[0] *= edge_values(50, 1, dtype=dtype)
    x[1, :, 3], x[2, 0], x[2, 1] = edge_values(50, dtype=dtype), 0.0, -0.0
    assert "row_sum<" in source(normed, x, cos, sin)


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_every_16_bit_number_is_loaded_and_every_tie_is_rounded(dtype, any_size):
    def narrowed(x, cos, sin):
        return rope(x.float(), cos, sin).to(dtype)

    x, step = every_pattern(dtype, "cpu").view(-1, 64), torch.finfo(dtype).eps
    factors = [1, 0.5, 1.5, 2**-5, *(1 + step * share for share in (0.25, 0.4999, 0.5, 0.5001))]
    cos = torch.tensor(factors).view(-1, 1, 1).repeat(1, *x.shape)
    assert source(narrowed, x.repeat(len(factors), 1, 1), cos, torch.zeros_like(cos))


@pytest.mark.parametrize("dtype", FLOATS[2:])
@pytest.mark.parametrize("width", [46, 8234, *slow([10, 550, 1536, 16384])])
def test_rows_are_summed_in_atens_order(width, dtype, any_size):
    def centred(x, cos, sin):
        return rope(x - x.mean(-1, keepdim=True), cos, sin)

    assert "row_sum<" in source(centred, *arguments(9, width, dtype))


@pytest.mark.parametrize("width", [72, *slow([6, 128])])
def test_complex_products_follow_atens_threads(width, any_size, set_threads):
    """Its kernel contracts at the end of a run, and a thread's share can end anywhere."""
    compiled = torch.compile(rope_complex, backend="fuserope", dynamic=True)
    for threads, tokens in (1, 1001), (2, 1001), (2, 7), (3, 1001), (3, 1002), (2, 9001):
        set_threads(threads)
        x, phase = torch.randn(tokens, 3, width), torch.randn(tokens, 1, width // 2) * (1 + 0.7j)
        assert not difference([compiled(x, phase)], [rope_complex(x, phase)])


@pytest.mark.parametrize("width", [72, 128])
def test_edge_values_in_a_complex_product(width, any_size):
    x = edge_values(60, 3, width, dtype=torch.bfloat16)
    phase = torch.view_as_complex(edge_values(60, 1, width // 2, 2, dtype=torch.float32))
    assert source(rope_complex, x, phase)


def test_threads_share_the_loops(any_size, set_threads):
    set_threads(3)
    assert source(normed, *arguments(301))
    assert source(decode_steps.normed, *delta_inputs("cpu", 1, 7, 160, 96))


def test_one_build_serves_all_lengths(any_size, builds):
    compiled, args = torch.compile(normed, backend="fuserope"), arguments(30)
    for x in args:
        torch._dynamo.mark_dynamic(x, x.dim() - 2)
    compiled(*args)
    count = builds.call_count
    for args in map(arguments, (7, 2, 300)):
        assert not difference([compiled(*args)], [normed(*args)])
    assert builds.call_count == count > 0


@pytest.mark.parametrize("seed", [400, 401, *slow(range(402, 424))])
def test_random_programs(seed, any_size):
    program = compose(seed, "cpu")
    print(program.description)
    assert_exact(program.function, *program.args, dynamic=seed % 4 == 0)


def test_gradients(any_size):
    x, cos, sin = arguments(dtype=torch.float32)
    assert source(normed, x.requires_grad_(), cos, sin, backward=True)


def test_a_bad_index_raises(any_size):
    def gathered(x, cos, sin, positions):
        return rope(x, cos[positions], sin[positions])

    def stored(x, cos, sin, positions):
        cache = x.new_zeros(4, 5, 72)
        return cache.index_copy_(1, positions, rope(x, cos, sin))

    good, bad = torch.tensor([4, 0, 3, 1, 2]), torch.tensor([4, 0, 3, 1, 5])
    assert source(gathered, *arguments(), good - 2)
    for function in (gathered, stored):
        assert_fuses(function, *arguments(), good)
        with pytest.raises((IndexError, RuntimeError), match=r"out of (bounds|range)"):
            assert_exact(function, *arguments(), bad)


@pytest.mark.parametrize("step", [*DELTA_STEPS[-2:], *slow([recur, *DELTA_STEPS[:-2]])])
def test_each_spelling_of_the_delta_rule(step, any_size):
    in_loops = bool(source(step, *delta_inputs("cpu", keys=40, values=32)))
    assert in_loops or step in (decode_steps.einsum, decode_steps.matmul, decode_steps.addcmul)


@pytest.mark.parametrize("step", [CONV_STEPS[0], *slow(CONV_STEPS[1:])])
def test_each_spelling_of_the_convolution(step, any_size):
    assert assert_exact(step, *conv_inputs("cpu")).fused


def test_edge_values_in_a_state_inside_a_pool(any_size):
    def second_layer(q, k, v, gate, beta, pool):
        return plain(q, k, v, gate, beta, pool[:, 1, :, :16, 3:35])

    q, k, v, gate, beta, _ = delta_inputs("cpu", values=32)
    pool = torch.randn(2, 3, 4, 20, 40)
    v[0, 0, 0], k[0, 1, 3], gate[1, 1] = torch.inf, torch.nan, -torch.inf
    pool[1, 1, 0, 2] = edge_values(40, dtype=torch.float32)
    assert "Cascade<float, 32> sums" in source(second_layer, q, k, v, gate, beta, pool)


def test_a_state_that_is_read_in_another_order_is_not_overwritten_early(any_size):
    def reversed_keys(q, k, v, gate, beta, state):
        out, new = recur(q, k, v, gate, beta, state)
        state.copy_(new + state.flip(-2))
        return out

    assert_fuses(reversed_keys, *delta_inputs("cpu", values=32))


def test_a_region_that_transposes_is_left_to_aten(any_size):
    x, cos, sin = arguments(40)
    assert not source(rope, x, cos.mT.contiguous().mT, sin)


def test_a_large_region_gets_loops_at_once():
    assert source(rope, *arguments(cpu_loops.LARGE_ELEMENTS // (4 * 64), 64))


def test_a_small_region_gets_loops_after_many_calls(builds):
    compiled, args = torch.compile(rope, backend="fuserope"), arguments()
    for _ in range(cpu_loops.HOT_CALLS - 10):
        compiled(*args)
    assert not builds.called
    for _ in range(20):
        assert not difference([compiled(*args)], [rope(*args)])
    assert builds.call_count == 1


def test_no_loops_run_while_denormals_are_flushed(any_size, builds, set_threads):
    set_threads(1)  # a new thread would go on flushing
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        assert not source(rope, *arguments(make=edge_values)) and not builds.called
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("name", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_plan_runs_as_pytorch_ops(name, builds, monkeypatch):
    monkeypatch.setattr(cpu_loops, "LARGE_ELEMENTS", 0)
    monkeypatch.setenv("CXX", name)
    cpp.compiler.cache_clear()
    try:
        assert not source(normed, *arguments())
    finally:
        cpp.compiler.cache_clear()


def test_loops_with_other_bits_are_not_used(builds, monkeypatch):
    monkeypatch.setattr(cpu_loops, "LARGE_ELEMENTS", 0)
    monkeypatch.setitem(cpp_section.OPERATIONS, "add", "{} - {}")
    assert not source(rope, *arguments()) and builds.called
