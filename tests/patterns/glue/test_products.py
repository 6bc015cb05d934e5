"""Matrix products of few rows share a launch with the work around them, in cuBLAS's order."""

import pytest
import torch
import torch.nn.functional as F

import fuserope
from fuserope.ir import values
from fuserope.ir.attributes import Slices
from fuserope.ir.primitives.formulas import PRODUCTS
from fuserope.ir.sizes import Hints
from fuserope.kernels.exact import formula_choice, products
from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.target import Target
from fuserope.patterns.glue import products as rules
from fuserope.patterns.glue.pattern import Glue
from fuserope.testing import assert_exact, assert_glue

from support.plans import cuda_plan, keeps_the_order_of_its_dots, programs
from support.variants import variants, with_formulas


def rms(x, gain):
    y = x.float()
    return gain * (y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def siblings(x, gain, w, v, bias):
    h = rms(x, gain)
    return F.linear(h, w), F.linear(h, v, bias), F.linear(h, w[:16])


def gated(x, gain, w, v, bias):
    h = rms(x, gain)
    return F.silu(F.linear(h, w)) * F.linear(h, v)


def packed(x, gain, w, v, bias):
    gate, up = F.linear(F.layer_norm(x, gain.shape, gain), w, bias).chunk(2, -1)
    return F.gelu(gate) * up


def heads(x, gain, w, v, bias):
    joined = x.unflatten(-1, (2, -1)).transpose(0, 2).contiguous().transpose(0, 2).flatten(2)
    return F.linear(joined, w).unflatten(-1, (2, -1)).transpose(1, 2) * 0.5


def residual_block(x, gain, w, v, bias):
    h = x + (gated(x, gain, w, v, bias) @ w)
    return h + gated(h, gain, v, w, bias) @ v


def lora(x, gain, w, v, bias):
    return F.linear(x, w, bias) + F.linear(F.linear(x, v[:8]), v[:, :8]) * 2


def modulation(x, gain, w, v, bias):
    return F.linear(F.silu(x), w, bias)[..., None] * gain


LAUNCHES = {siblings: 1, gated: 1, packed: 1, heads: 1, residual_block: 4, lora: 2, modulation: 1}


def inputs(device, rows=(1, 1), inner=136, columns=40, dtype=torch.bfloat16):
    shapes = (*rows, inner), (inner,), (columns, inner), (columns, inner), (columns,)
    scales = 1, 1, inner**-0.5, inner**-0.5, 1
    return [(torch.randn(n, device=device) * scale).to(dtype) for n, scale in zip(shapes, scales)]


@pytest.fixture(autouse=True)
def any_weights(monkeypatch):
    monkeypatch.setattr(rules, "MIN_WEIGHTS", 1)
    monkeypatch.setattr("fuserope.graph.rules.products.MIN_EXPERT_WEIGHTS", 1)
    with torch.no_grad():
        yield


def in_slices(monkeypatch, count):
    if not formula_choice.interpreting():
        pytest.skip("runs with TRITON_INTERPRET=1")
    candidates = formula_choice.candidates

    def sliced(value, *rest):
        return [Slices(count, value.dtype)] if value.op in PRODUCTS else candidates(value, *rest)

    monkeypatch.setattr(formula_choice, "candidates", sliced)


def product_calls(report):
    return [region for region in report.glue if "product" in region.plan]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("function", "rows", "slices"),
    [(x, (1, 1) if n % 2 else (3, 1), 1 + n % 3) for n, x in enumerate(LAUNCHES)],
)
def test_the_kernel_is_right(function, rows, slices, monkeypatch):
    in_slices(monkeypatch, slices)
    report = with_formulas(assert_glue, function, *inputs("cpu", rows))
    assert len(product_calls(report)) == LAUNCHES[function]
    assert all("tl.dot" in region.kernel_source for region in product_calls(report))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "rows", "inner", "columns", "dtype"),
    [
        (siblings, (1, 1), 4096, 1024, torch.bfloat16),
        (siblings, (2, 3), 576, 200, torch.float16),
        (gated, (1, 1), 2048, 8192, torch.bfloat16),
        (gated, (32, 1), 3072, 1024, torch.bfloat16),
        (packed, (1, 1), 1280, 5120, torch.float16),
        (heads, (5, 1), 8192, 2048, torch.bfloat16),
        (residual_block, (4, 1), 1024, 3072, torch.bfloat16),
        (lora, (1, 1), 4864, 896, torch.bfloat16),
        (modulation, (2, 1), 3072, 6144, torch.bfloat16),
    ],
)
def test_it_has_the_bits_of_cublas(function, rows, inner, columns, dtype):
    with variants() as seen:
        report = assert_exact(function, *inputs("cuda", rows, inner, columns, dtype))
    assert product_calls(report) and "original" not in seen
    assert all(x.why.startswith("no kernel has") for x in report.outside if x.op == "linear")


@pytest.mark.gpu
def test_a_new_batch_size_is_probed_and_a_large_one_is_the_librarys():
    _, *weights = inputs("cuda", (1, 1), 3072, 1024)
    compiled = torch.compile(gated, backend="fuserope")
    with fuserope.record() as report:
        for rows in (2, 3, 4, 7, 32, 40, 300):
            x = torch.randn(rows, 1, 3072, device="cuda").bfloat16()
            assert torch.equal(compiled(x, *weights), gated(x, *weights))
    assert len(report.graphs) == 3 and len(product_calls(report)) == 2


@pytest.mark.gpu
def test_a_weight_of_another_alignment_goes_to_cublas():
    x, gain, w, v, bias = inputs("cuda", (1, 1), 3072, 1024)
    compiled = torch.compile(gated, backend="fuserope")
    compiled(x, gain, w, v, bias), compiled(x, gain, w, v, bias)
    shifted = w.new_empty(w.numel() + 8)[8:].view_as(w).copy_(w)
    with variants() as seen:
        assert torch.equal(compiled(x, gain, shifted, v, bias), gated(x, gain, shifted, v, bias))
    assert seen and "kernel" not in seen


@pytest.mark.gpu
@pytest.mark.parametrize("written", [0, 2], ids=["tokens", "weight"])
def test_replays_repeat_their_bits_and_follow_what_was_just_written(written):
    """Weights that the step leaves alone are loaded before the wait for the kernel ahead."""

    def step(*args):
        args[written].copy_(-args[written] * 1.0)
        return residual_block(residual_block(*args), *args[1:])

    ours = inputs("cuda", (1, 1), 1024, 3072)
    theirs = [x.clone() for x in ours]
    compiled = torch.compile(step, backend="fuserope", mode="reduce-overhead")
    want = torch.stack([step(*theirs), step(*theirs)])
    got = torch.stack([compiled(*ours) for _ in range(10_000)])
    assert torch.equal(got.unflatten(0, (-1, 2)), want.expand(5000, *want.shape))


@pytest.mark.parametrize("count", [1, 3])
def test_the_probe_tells_the_slices_apart(count, kernel_device, monkeypatch, fresh_verdicts):
    order = Slices(count, torch.bfloat16)
    monkeypatch.setattr(products, "_by_cublas", lambda _, *x: products._in_slices(order, *x))
    monkeypatch.setattr(products, "_RESULTS", 1)
    shapes, strides = [(3, 392), (392, 24), (24,)], [(392, 1), (1, 392), (1,)]
    args = [values.tensor_input(slot, shape, order.dtype) for slot, shape in enumerate(shapes)]
    value = values.library("product", args, strides, (3, 24), order.dtype)
    assert products.cublas_order(value, Hints(()), torch.device(kernel_device)) == order


def test_the_probes_kernel_is_a_product(kernel_device):
    x, _, w, _, bias = inputs(kernel_device, (3,), 392, 24)
    got = products._in_slices(Slices(3, x.dtype), x, w.T, bias)
    torch.testing.assert_close(got, F.linear(x.float(), w.float(), bias.float()).to(x.dtype))


@pytest.mark.parametrize("case", ["many rows", "small", "gradient", "float32"])
def test_other_products_stay_with_the_library(case, kernel_device, monkeypatch):
    monkeypatch.setattr(rules, "MIN_WEIGHTS", 2**17 if case == "small" else 1)
    dtype = torch.float32 if case == "float32" else torch.bfloat16
    args = inputs(kernel_device, (33 if case == "many rows" else 2, 1), dtype=dtype)
    with torch.set_grad_enabled(case == "gradient"):
        args[0].requires_grad_()
        assert not product_calls(assert_exact(gated, *args))


def test_short_and_long_prompts_share_a_graph(kernel_device):
    compiled = torch.compile(gated, backend="fuserope", dynamic=True)

    def prompts(x, *weights, tolerance=0):
        weights = [torch.nn.Parameter(w) for w in weights]  # whose sizes stay static
        for part in x[:, :5].contiguous(), x:
            got, want = compiled(part, *weights), gated(part, *weights)
            torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)

    with fuserope.record() as report:
        with_formulas(prompts, *inputs(kernel_device, (2, 40)))
    assert len(report.graphs) == 1 and not product_calls(report)


@pytest.mark.parametrize("arch", [80, 90, 100])
def test_only_a_prefetch_comes_before_the_wait(arch, monkeypatch):
    monkeypatch.setattr(rules, "runs_kernels", lambda device: True)
    plan = cuda_plan(dequantised, *quantised_inputs("cpu", (1, 1), 1024, 3072), pattern=Glue)
    (program,) = programs(plan, target := Target("cuda", arch))
    before, wait, _ = kernel_of(program).compile(target).asm["ptx"].partition("griddepcontrol.wait")
    assert bool(wait) == ("prefetch.L2" in before) == (arch >= 90)
    assert not wait or not any(x in before for x in ("ld.global", "cp.async.c", "st.global"))


def test_neither_a_mask_nor_a_bias_changes_the_order_of_a_short_sum(monkeypatch):
    def masked(x, mask, w, bias):
        return F.linear(x.masked_fill(mask, 0), w, bias)

    monkeypatch.setattr(rules, "runs_kernels", lambda device: True)
    x, _, w, _, bias = inputs("cpu", (2, 1), 128, 64)
    (program,) = programs(cuda_plan(masked, x, x > 0, w, bias, pattern=Glue), Target("cuda", 80))
    compiled = kernel_of(program).compile(Target("cuda", 80))
    assert keeps_the_order_of_its_dots(compiled) and "arith.addf" in compiled.asm["ttgir"]


def dequantised(x, gain, w, v, scale):
    h = rms(x, gain)
    return F.silu(F.linear(h, w.to(x.dtype)) * scale) * (h @ (v.T.to(x.dtype) * scale))


def quantised_inputs(device, rows, inner=136, columns=40):
    x, gain, w, v, bias = inputs(device, rows, inner, columns)
    w, v = (torch.randint_like(y, -128, 128, dtype=torch.int8) for y in (w, v))
    return x, gain, w, v, bias / 512


def experts(x, chosen, up, down):
    """One matrix stands on each side, as transformers has them."""
    gate, h = torch.bmm(up[chosen], x[..., None]).squeeze(-1).chunk(2, -1)
    return torch.bmm((F.silu(gate) * h)[:, None], down.index_select(0, chosen.abs())).squeeze(1)


def expert_inputs(device, rows=3, inner=136, columns=24, count=5):
    x, up = torch.randn(rows, inner), torch.randn(count, 2 * columns, inner) * inner**-0.5
    tensors = (y.to(device, torch.bfloat16) for y in (x, up, up[:, :columns].contiguous()))
    return next(tensors), torch.randint(1 - count, count, (rows,), device=device), *tensors


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("function", "args", "launches"),
    [(dequantised, quantised_inputs("cpu", (2, 1)), 1), (experts, expert_inputs("cpu"), 2)],
)
def test_a_weight_is_dequantised_or_picked_as_it_is_loaded(function, args, launches, monkeypatch):
    in_slices(monkeypatch, 2)
    report = with_formulas(assert_glue, function, *args)
    assert len(product_calls(report)) == launches and {x.op for x in report.outside} <= {"abs"}
    assert all("tl.dot" in region.kernel_source for region in product_calls(report))


@pytest.mark.interpreted
def test_a_weight_that_others_need_is_stored(monkeypatch):
    def kept(x, gain, w, v, scale):
        return F.linear(x, weight := w.to(x.dtype)), weight

    def changed(x, gain, w, v, scale):
        weight = w.to(x.dtype)
        w.neg_()
        return F.linear(x, weight)

    in_slices(monkeypatch, 1)
    for function in (kept, changed):
        report = with_formulas(assert_glue, function, *quantised_inputs("cpu", (2, 1), 136, 80))
        assert ["int8" in region.plan for region in product_calls(report)] == [False]


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16])
def test_dequantised_weights_have_the_bits_of_cublas(rows):
    report = assert_exact(dequantised, *quantised_inputs("cuda", (rows, 1), 2048, 8192))
    assert len(product_calls(report)) == 1 and not report.outside


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [8, 64])
def test_experts_have_the_bits_of_cublas(rows):
    report = assert_exact(experts, *expert_inputs("cuda", rows, 2048, 768, 32))
    assert all(x.why.startswith("no kernel has") for x in report.outside if x.op == "bmm")


@pytest.mark.parametrize("side", [0, 1])
def test_the_probe_gives_cublas_the_batch_that_eager_gives_it(side):
    x, _, w, _, _ = inputs("cpu", (3,))
    pair = [(x[:, None], w.T.repeat(3, 1, 1)), (w.repeat(3, 1, 1), x[..., None])][side]
    layouts = [(y.shape, y.stride()) for y in pair]
    assert torch.equal(products._by_cublas(layouts, x, w.T), torch.bmm(*pair).flatten(1))


def one_expert_layer(x, chosen, up, down):
    return F.silu(torch.bmm(up[chosen], x[..., None]))


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (dequantised, lambda: quantised_inputs("cpu", (1, 1), 1024, 512)),
        (one_expert_layer, lambda: expert_inputs("cpu", 8, 1024, 128)),
    ],
)
def test_bytes_and_indices_leave_the_order_of_the_sum(function, args, monkeypatch):
    monkeypatch.setattr(rules, "runs_kernels", lambda device: True)
    plan = cuda_plan(function, *args(), pattern=Glue)
    (program,) = programs(plan, target := Target("cuda", 90))
    assert keeps_the_order_of_its_dots(kernel_of(program).compile(target))
    assert program.source.count("tl.dot(") == 1 + (function is dequantised)
