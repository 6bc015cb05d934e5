"""Norms, activations, movement and small work each run as one call, with eager's bits."""

import math

import pytest
import torch

from fuserope.kernels.schedule import sections
from fuserope.kernels.target import Target
from fuserope.patterns.glue.pattern import Glue
from fuserope.testing import assert_exact, assert_glue

from support import glue
from support.marks import every_other
from support.plans import cuda_plan, programs, run_unchecked
from support.variants import with_formulas

pytestmark = pytest.mark.filterwarnings("error:fuserope")

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -6e-8, 65504, -3e38, 88.5, -104, 464]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", glue.ALL)
def test_it_is_one_call(name, dtype, device):
    args = glue.inputs(9, 72, dtype, device)
    args[0][1, 1, : len(SPECIALS)] = torch.tensor([0.0] if name == "integers" else SPECIALS)
    assert_glue(glue.ALL[name], *args, count=1, outside=0)


@pytest.mark.parametrize("name", glue.ALL)
def test_the_kernel_is_right(name, kernel_device):
    args = glue.inputs(5, 24, torch.float32, kernel_device)
    with_formulas(assert_glue, glue.ALL[name], *args, count=1, outside=0)


@pytest.mark.parametrize("name", every_other(glue.ALL))
def test_sizes_may_change(name, device):
    compiled = torch.compile(glue.ALL[name], backend="fuserope", dynamic=True)
    report = assert_glue(glue.ALL[name], *glue.inputs(11, 96, torch.bfloat16, device), dynamic=True)
    assert not report.outside
    for number, rows in enumerate([11, 5, 7, 40]):
        args = glue.inputs(rows, 96, torch.bfloat16, device)
        want = glue.ALL[name](*(x.clone() for x in args))
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            torch.testing.assert_close(compiled(*args), want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "width"),
    [(300, 80), (1, 768), (300, 1152), (3, 1280), (300, 3840), (1, 8192), (20, 16384)],
)
@pytest.mark.parametrize(
    "name", ["rms", "library rms", "layer norm", "var_mean", "l2", "two norms"]
)
def test_a_norm_of_any_width_has_atens_bits(name, rows, width, dtype):
    assert_glue(glue.ALL[name], *glue.inputs(rows, width, dtype, "cuda"), count=1, outside=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_rest_fuses_around_a_function_that_no_formula_matches(dtype, device):
    """Triton's `pow` is not that of every CUDA version. A 16-bit one can be read from a table."""
    x, y, *_ = glue.inputs(9, 72, dtype, device)
    report = assert_glue(lambda x, y: ((x * y).abs() ** 1.7 + 1.3**x) * y, x, y)
    assert all("pow" in record.op for record in report.outside)
    assert dtype == torch.float32 or not report.outside


@pytest.mark.parametrize(
    ("rows", "columns", "outside"),
    [
        ((3, 1, 1), (1, 1, 5), 0),
        ((1, 1), (5,), 0),
        ((1, 3), (5, 1), 1),
        ((3, 1), (3, 1), 1),
    ],
)
def test_a_mask_is_read_on_a_grid(rows, columns, outside, kernel_device):
    def padded(mask, x):
        row, column = (torch.arange(math.prod(n), device=x.device).view(n) for n in (rows, columns))
        return torch.where(mask.bool()[row, column + 1], x * 2, -1.0)

    mask = torch.randint(2, (3, 7), device=kernel_device)
    report = assert_exact(padded, mask, torch.randn(1, device=kernel_device))
    assert sum("getitem" in x.op for x in report.outside) == outside


def test_an_op_that_checks_its_integers_stays(device):
    def encode(classes):
        return torch.nn.functional.one_hot(classes.clamp(min=0), 5).float() * 2 + 1

    report = assert_glue(encode, torch.tensor([3, -1, 4], device=device))
    assert "one_hot" in {record.op for record in report.outside}


def inverse_order(x, steps):
    """As in transformers' mixtures of experts."""
    order = x.argsort()
    steps.add_(1)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(x), device=x.device)
    return inverse


def filled_in_two_steps(x, steps):
    rows = x.new_empty(2, len(x))
    rows[0] = x * 2 + 1
    torch.cummax(x, 0, out=(rows[1], torch.empty_like(x, dtype=torch.int64)))
    return rows


@pytest.mark.parametrize("function", [inverse_order, filled_in_two_steps])
def test_a_tensor_that_is_filled_later_is_made_outside(function, device, deterministic):
    """With deterministic algorithms, what `empty` leaves in it is never zero by chance."""
    args = torch.randn(6, device=device), torch.tensor(1, device=device)
    assert_glue(function, *args, count=1)


def with_statistics(x, y):
    """As a backward pass calls the norms."""
    layer = torch.native_layer_norm(x + y, x.shape[-1:], None, None, 1e-5)
    return *layer, torch.ops.aten._fused_rms_norm(layer[0], x.shape[-1:], None, 1e-6)[1]


@pytest.mark.gpu
@pytest.mark.parametrize("width", [128, 3072])
def test_the_statistics_of_a_norm_have_atens_bits(width):
    x, y, *_ = glue.inputs(600, width, torch.bfloat16, "cuda")
    assert_glue(with_statistics, x, y, count=1, outside=0)


@pytest.mark.parametrize("width", [128, 1536])
def test_a_kernel_stores_the_statistics_of_a_norm(width, kernel_device):
    x, y = torch.randn(2, 3, width).unbind()
    plan = cuda_plan(with_statistics, x, y, pattern=Glue)
    got = run_unchecked(plan, [x.to(kernel_device), y.to(kernel_device)])
    torch.testing.assert_close(got, with_statistics(x, y), check_device=False)


def two_streams(text, image, text_delta, image_delta, scale, shift):
    x = torch.cat([text + text_delta, image + image_delta])
    return x, torch.nn.functional.layer_norm(x, scale.shape) * scale + shift


def stream_inputs(rows, device="cpu"):
    shapes = [(40, 3072), (rows, 3072)] * 2 + [(3072,)] * 2
    return [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]


@pytest.mark.parametrize(("rows", "launches"), [(8, 1), (600, 2)])
def test_long_sections_of_many_rows_are_kernels_of_their_own(rows, launches):
    plan = cuda_plan(two_streams, *stream_inputs(rows), pattern=Glue)
    assert len(programs(plan, Target("cuda", 90))) == launches


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_call_of_two_launches_is_replayed_whole(mode):
    compiled = torch.compile(two_streams, backend="fuserope", mode=mode)
    for args in (stream_inputs(600, "cuda") for _ in range(4)):
        torch.testing.assert_close(compiled(*args), two_streams(*args), rtol=0, atol=0)
    assert_glue(two_streams, *args, count=1, outside=0)


@pytest.mark.parametrize("name", ["two norms", "layer norm", "var_mean"])
def test_a_row_of_many_loads_gets_few_tiles(name, kernel_device, monkeypatch):
    monkeypatch.setattr(sections, "MAX_LOADS", 12)
    args = glue.inputs(2, 4600, torch.float32, kernel_device)
    with_formulas(assert_glue, glue.ALL[name], *args, count=1, outside=0)
    plan = cuda_plan(glue.ALL[name], *(x.cpu() for x in args), pattern=Glue)
    assert sum(x.source.count("tl.load") for x in programs(plan, Target("cuda", 90))) <= 12


@pytest.mark.parametrize(("kind", "count"), [("channels_last", 1), ("contiguous_format", 2)])
def test_a_norm_joins_the_bias_of_channels_that_come_last(kind, count, device):
    def block(x, bias, gain):
        rows = (x * 2 + bias[:, None, None]).permute(0, 2, 3, 1).contiguous()
        return torch.layer_norm(rows, (96,), gain, bias)

    x = torch.randn(4, 96, 28, 28, device=device).to(memory_format=getattr(torch, kind))
    assert_glue(block, x.bfloat16(), *torch.randn(2, 96, device=device).bfloat16(), count=count)
