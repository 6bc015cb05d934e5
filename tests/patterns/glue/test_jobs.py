"""Softmax, losses and the norms of convolutional nets each run as one call, with eager's bits."""

import itertools
import math

import pytest
import torch
from torch import nn

from fuserope.kernels.exact.formula_choice import lower_unchecked
from fuserope.kernels.schedule import tiles
from fuserope.kernels.target import Target
from fuserope.patterns.glue.pattern import Glue
from fuserope.testing import assert_exact, assert_glue

from support import jobs
from support.fallbacks import watching
from support.plans import cuda_plan
from support.variants import variants, with_formulas

pytestmark = pytest.mark.filterwarnings("error:fuserope")


@pytest.fixture(autouse=True)
def small_tensors_get_walks(monkeypatch):
    monkeypatch.setattr(tiles, "MIN_ELEMENTS", 64)


DTYPES = [torch.bfloat16, torch.float32, torch.float16]
WIDTHS = [3, 77, 1000, 2048, 3001, 10240, 32000, 50257, 262144]
SHAPES = [(2, 8, 3, 5), (2, 64, 48, 40), (1, 96, 3, 33, 31), (3, 320, 64)]


def crossed(names, *lists):
    """Each name with each item of the first list. The other lists take turns."""
    pairs = enumerate(itertools.product(names, lists[0]))
    return [
        (name, x, *(y[(n + n // len(lists[0])) % len(y)] for y in lists[1:]))
        for n, (name, x) in pairs
    ]


def one_call(function, *args, **settings):
    with_formulas(assert_glue, function, *args, count=1, outside=0, **settings)


@pytest.mark.parametrize(("name", "dtype"), crossed(jobs.ROWS, DTYPES[:1]))
def test_a_row_is_one_call_on_the_cpu(name, dtype):
    assert_glue(jobs.ROWS[name], *jobs.row_inputs(6, 40, dtype, "cpu"), count=1, outside=0)


@pytest.mark.parametrize(
    ("name", "last"), [(name, n % 2 == 1) for n, name in enumerate(jobs.IMAGES)]
)
def test_an_image_is_one_call_on_the_cpu(name, last):
    args = jobs.image_inputs((2, 8, 6, 5), torch.float32, "cpu", last)
    assert_glue(jobs.IMAGES[name], *args, count=1, outside=0)


@pytest.mark.parametrize(
    ("name", "width"), [(name, [200, 17001, 5][n % 3]) for n, name in enumerate(jobs.ROWS)]
)
def test_the_kernel_of_a_row_is_right(name, width, kernel_device):
    one_call(jobs.ROWS[name], *jobs.row_inputs(3, width, torch.float32, kernel_device))


@pytest.mark.parametrize(("number", "name"), list(enumerate(jobs.IMAGES)))
def test_the_kernel_of_an_image_is_right(number, name, kernel_device):
    shape = (2, 8, 3, 5) if number % 2 else (1, 8, 2, 50, 50)
    one_call(
        jobs.IMAGES[name], *jobs.image_inputs(shape, torch.float32, kernel_device, number % 3 == 2)
    )


@pytest.mark.parametrize("last", [False, True])
def test_the_statistics_of_a_batch_of_one_are_eagers(last, device):
    def function(x, y, w, b):
        return nn.functional.batch_norm(x + y, None, None, w, b, training=True).relu()

    with watching() as (_, failures):
        assert_exact(function, *jobs.image_inputs((1, 8, 16, 12), torch.float32, device, last))
    assert not failures


@pytest.mark.parametrize("last", [False, True])
def test_pooling_takes_in_the_norm_before_it(last, kernel_device):
    one_call(jobs.pooled, *jobs.image_inputs((2, 8, 10, 9), torch.float32, kernel_device, last))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width", "dtype"), crossed(jobs.ROWS, WIDTHS, DTYPES), ids=str)
def test_a_row_of_any_length_has_atens_bits(name, width, dtype):
    rows = 1100 if width > 2**17 else 37
    one_call(jobs.ROWS[name], *jobs.row_inputs(rows, width, dtype, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shape", "dtype", "last"), crossed(jobs.IMAGES, SHAPES, DTYPES, [False, True]), ids=str
)
def test_an_image_of_any_shape_has_atens_bits(name, shape, dtype, last):
    one_call(jobs.IMAGES[name], *jobs.image_inputs(shape, dtype, "cuda", last))


def follows_sizes(function, first, *others):
    """One compile serves all sizes, with kernels alone."""

    def check(function, *args, tolerance=0):
        compiled = torch.compile(function, backend="fuserope", dynamic=True)
        with variants() as seen:
            for number, args in enumerate([first, *others]):
                with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                    got = compiled(*args)
                torch.testing.assert_close(got, function(*args), rtol=tolerance, atol=tolerance)
        assert set(seen) == {"kernel"}

    with_formulas(check, function, *first)


@pytest.mark.parametrize("name", ["attention", "mean loss", "logsumexp"])
def test_the_length_of_a_row_may_change(name, kernel_device):
    sizes = [(5, 72), (3, 100), (7, 17001)] + [(9, 2400), (4, 40000)] * (kernel_device == "cuda")
    follows_sizes(
        jobs.ROWS[name], *(jobs.row_inputs(*x, torch.float32, kernel_device) for x in sizes)
    )


@pytest.mark.parametrize("name", ["group norm of a sum", "channel rms", "upsampling"])
def test_the_size_of_an_image_may_change(name, kernel_device):
    def inputs(*sides):
        x, y, *parameters = jobs.image_inputs((2, 8, *sides), torch.float32, kernel_device)
        for image in (x, y):
            torch._dynamo.mark_static(image, 1)
        return x, y, *(nn.Parameter(x, requires_grad=False) for x in parameters)

    follows_sizes(jobs.IMAGES[name], inputs(12, 16), inputs(7, 9), inputs(72, 64))


@pytest.mark.parametrize(
    "name", ["attention", "log_probs", "mean loss", "token losses", "logsumexp"]
)
def test_gradients_are_eagers(name, device, deterministic):
    x, *others = jobs.row_inputs(24, 40 if device == "cpu" else 20000, torch.bfloat16, device)
    report = assert_exact(jobs.ROWS[name], x.requires_grad_(), *others, backward=True)
    assert len(report.glue) == 1


@pytest.mark.parametrize("name", ["log_probs", "mean loss"])
def test_a_class_out_of_range_raises(name):
    *others, classes = jobs.row_inputs(4, 9, torch.float32, "cpu")
    compiled = torch.compile(jobs.ROWS[name], backend="fuserope")
    compiled(*others, classes)
    with pytest.raises((RuntimeError, IndexError)):
        compiled(*others, classes + 9)


@pytest.mark.parametrize("name", ["log_probs", "mean loss"])
def test_a_kernel_checks_its_classes_and_stores_no_logits(name):
    plan = cuda_plan(
        jobs.ROWS[name], *jobs.row_inputs(4, 40000, torch.bfloat16, "cpu"), pattern=Glue
    )
    lowered = lower_unchecked(plan, (), Target("cuda", 90))
    assert "device_assert" in lowered.source and not lowered.by_aten
    assert all(math.prod(layout.shape) <= 4 for layout in lowered.allocations)
