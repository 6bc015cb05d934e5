"""The checks at compile time see one wrong rounding, and give one verdict in any order."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fuserope.conditions import alignment
from fuserope.ir import values
from fuserope.ir.attributes import Order
from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.sizes import Hints
from fuserope.kernels.codegen.triton_arithmetic import TritonArithmetic
from fuserope.kernels.exact import probes
from fuserope.kernels.exact.orders import aten_order
from fuserope.kernels.exact.probes import Probe
from fuserope.kernels.exact.samples import noise_like
from fuserope.testing import assert_exact, assert_fuses, assert_refuses

from support import spellings
from support.programs import rope
from support.variants import variants

pytestmark = pytest.mark.usefixtures("fresh_verdicts")


def narrowed_rope(x, cos, sin):
    return (rope(x.float(), cos, sin) * 0.37).to(x.dtype)


def two_tokens(device, dim=16):
    x, cos, sin = (torch.randn(*lead, 2, dim, device=device) for lead in ((8,), (), ()))
    return x.bfloat16(), cos, sin


def test_a_contracted_product_is_seen_at_two_tokens(kernel_device, monkeypatch):
    wide, products = TritonArithmetic._from_entry, {}

    def contracting(self, op, args, dtype):
        if op == "mul":
            products["last"] = args
        elif op in ("add", "sub"):
            a, b = products["last"]
            return wide(self, "fma", [a if op == "add" else f"({a} * -1.0)", b, args[0]], dtype)
        return wide(self, op, args, dtype)

    monkeypatch.setattr(TritonArithmetic, "_from_entry", contracting)
    with pytest.warns(RuntimeWarning, match="mismatch"):
        assert_refuses(narrowed_rope, *two_tokens(kernel_device), reason="mismatch")


def test_a_wrong_sum_is_seen_where_negative_inputs_give_only_nans(monkeypatch):
    def function(x, variance):
        return F.layer_norm(x / variance.sqrt(), (64,)) + x

    monkeypatch.setitem(PRIMITIVES, "add", replace(PRIMITIVES["add"], reference=torch.sub))
    with pytest.warns(RuntimeWarning, match="mismatch"):
        assert_exact(function, torch.randn(4, 64), torch.rand(4, 64))


def test_a_wrong_last_rounding_is_seen_at_two_tokens(monkeypatch):
    def multiply(a, b):
        """Rounds only once, where eager rounds the factor to float32 first."""
        return (a.double() * b).float() if isinstance(b, float) else a * b

    monkeypatch.setitem(PRIMITIVES, "mul", replace(PRIMITIVES["mul"], reference=multiply))
    with pytest.warns(RuntimeWarning, match="mismatch"):
        assert_refuses(narrowed_rope, *two_tokens("cpu", 128), reason="mismatch")


def shifted(copy):
    def function(x, cos, sin):
        y = rope(x, cos, sin)
        y[1:, :, 4:] = copy(y[:-1, :, 4:])
        return y

    return function


@pytest.mark.filterwarnings("ignore:fuserope")
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_regions_with_one_plan_are_each_checked(order):
    args = torch.randn(6, 3, 8), torch.randn(3, 8), torch.randn(3, 8)
    cases = [(assert_fuses, torch.clone), (assert_refuses, lambda view: view)]
    for check, copy in (cases[number] for number in order):
        check(shifted(copy), *args)


def statistic(op, dtype, width=128, row_stride=None):
    x = values.tensor_input(0, (128, width), dtype)
    norm = op == "rms_norm"
    args = [x, values.number(1), values.number(1e-6)] if norm else [x]
    return values.library(op, args, [(row_stride or width, 1)], (128, width if norm else 1), dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("op", ["sum", "mean", "norm2", "rms_norm"])
def test_a_probe_tells_orders_apart_in_every_dtype(op, dtype, kernel_device):
    value, device = statistic(op, dtype), torch.empty(0, device=kernel_device).device
    right = aten_order(value, 128)
    upwards = Order(right.threads, right.vector, right.chained, right.folds[::-1])
    assert not Probe(value, upwards, Hints(()), device).passes()
    assert Probe(value, right, Hints(()), device).passes() == (kernel_device == "cuda")


def test_rows_that_are_not_all_aligned_have_no_known_order():
    assert aten_order(statistic("sum", torch.float32, row_stride=132), 128)
    assert aten_order(statistic("sum", torch.float32, 64, row_stride=65), 128)
    assert not aten_order(statistic("sum", torch.float32, row_stride=129), 128)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "norm", [lambda x: F.normalize(x, dim=-1), lambda x: F.rms_norm(x, (256,))]
)
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x[:, 1:257],
        lambda x: x.flatten()[:1028].view(4, 257)[:, :256],
        lambda x: (x * 2).flatten()[1:1025].view(4, 256),
    ],
)
def test_a_region_with_misaligned_rows_has_eagers_bits(cut, norm):
    def function(x, cos, sin):
        return rope(norm(cut(x)), cos, sin)

    args = [torch.randn(4, width, device="cuda") for width in (260, 256, 256)]
    assert_fuses(function, *args, count=1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:fuserope")
def test_a_refused_probe_leaves_its_op_to_aten(monkeypatch, fresh_verdicts):
    def function(x, w, cos, sin):
        return spellings.rotate_half(spellings.library_rms(x, w), cos, sin)

    monkeypatch.setattr(probes, "verify", lambda *_, **__: "it differs")
    args = [torch.randn(shape, device="cuda") for shape in ((9, 64), (64,), (9, 32), (9, 32))]
    with variants() as seen:
        assert_fuses(function, *args, count=1)
    assert set(seen) == {"ATen"}


def test_a_sample_depends_on_its_seed_and_not_on_its_address():
    memory = torch.zeros(64)
    aligned, shifted = (noise_like([memory[n : n + 32]], seed=3)[0] for n in (0, 1))
    assert torch.equal(aligned, shifted) and [x.data_ptr() % 16 for x in (aligned, shifted)] == [
        0,
        4,
    ]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
@pytest.mark.parametrize("view", [lambda x: x[1:, 3:7], lambda x: x[:1].expand(3, 16), torch.t])
def test_a_sample_has_the_layout_of_its_tensor(view, dtype):
    (sample,) = noise_like([x := view(torch.randint(2, (4, 16)).to(dtype))], seed=0)
    assert sample.stride() == x.stride() and sample.data_ptr() != x.data_ptr()
    assert min(alignment(sample), 16) == min(alignment(x), 16)
    assert torch.equal(sample, x) != dtype.is_floating_point
