"""The PTX of a ring sums each slice, and its kernels build and fit."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fuserope.compat import launcher
from fuserope.ir import values
from fuserope.ir.attributes import Slices
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives.formulas import PRODUCTS
from fuserope.ir.sizes import symbol
from fuserope.kernels import lower
from fuserope.kernels.codegen.ring_ptx import RingCode
from fuserope.kernels.exact import formula_choice
from fuserope.kernels.launch.executable import kernel_of
from fuserope.kernels.schedule import rings
from fuserope.kernels.target import HAS_TRITON, Target
from fuserope.patterns.glue import products as rules
from fuserope.patterns.glue.pattern import Glue

from support.plans import cuda_plan, programs
from support.ptx import Warp

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


def summed(x, *weights):
    return sum(F.linear(x, w).relu() for w in weights)


@pytest.fixture
def lowered(monkeypatch):
    """Gives the kernel and the section of a function of products in so many slices."""
    monkeypatch.setattr(rules, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(rules, "runs_kernels", lambda device: True)
    candidates, emit, sections = formula_choice.candidates, lower.emit, []
    monkeypatch.setattr(lower, "emit", lambda *x: sections.extend(x[0]) or emit(*x))

    def run(function, shapes, slices, arch=90, dtype=torch.bfloat16):
        def sliced(x, *rest):
            return [Slices(slices, x.dtype)] if x.op in PRODUCTS else candidates(x, *rest)

        monkeypatch.setattr(formula_choice, "candidates", sliced)
        plan = cuda_plan(function, *(torch.empty(n, dtype=dtype) for n in shapes), pattern=Glue)
        (program,) = programs(plan, Target("cuda", arch))
        return program, sections[-1], plan

    return run


@pytest.mark.parametrize(
    ("rows", "inner", "columns", "weights", "slices", "share"),
    [
        (1, 1024, 16, 1, 1, 0.48),
        (1, 1160, 16, 2, 3, 0.15),
        (3, 8, 24, 3, 1, 0.48),
        (5, 1152, 3216, 1, 2, 0.3),
        (16, 768, 1616, 2, 1, 0.2),
        (27, 584, 8, 1, 2, 0.2),
    ],
)
def test_a_ring_sums_its_slices(rows, inner, columns, weights, slices, share, lowered, monkeypatch):
    monkeypatch.setattr(rings, "_SMALL_SHARE", share)
    _, section, plan = lowered(summed, [(rows, inner), *[(columns, inner)] * weights], slices)
    (ring,), width, random = section.rings, section.tile.width, np.random.default_rng(0)
    tensors = [random.integers(-9, 9, x.shape) for x in plan.inputs]
    starts = np.cumsum([0, *(x.size for x in tensors)])
    memory, code = np.concatenate([x.ravel() for x in tensors]), RingCode(ring, 0, "bf16")
    shared = np.full(rings.shared_bytes([ring]) // 2, np.nan)
    pointers = [
        2 * (starts[x.slot] + x.start + (columns - width) * x.stride * (x in chain.weights))
        for chain in ring.chains
        for x in chain.operands
    ]
    (left,) = (x for x in tensors if len(x) == rows)
    assert len(ring.chains) == slices and bool(ring.chains[0].streamed) == (rows > 4)
    for number, chain in enumerate(ring.chains):
        warp, own = Warp(number, memory, shared), shared[number * ring.warp_bytes // 2 :]
        part, operands = slice(chain.walk.start, chain.walk.end), [0, rows, *pointers]
        warp.run(code.fill(code.weights), operands)
        if chain.streamed:
            warp.run(code.fill([weights]), operands)
        else:
            held = own[ring.depth * ring.stage_bytes // 2 : ring.sums_start // 2]
            held[:] = 0
            held.reshape(ring.height, -1)[:rows, : chain.length] = left[:, part]
        warp.run(code.multiply(), operands)
        got = own[ring.sums_start // 2 : ring.warp_bytes // 2 : 2].reshape(ring.height, -1)
        want = [left[:, part] @ tensors[x.slot][-width:, part].T for x in chain.weights]
        assert np.array_equal(got[:rows], np.hstack(want)) and not any(warp.groups)


@pytest.mark.parametrize(
    ("arch", "rows", "dtype"),
    [(90, 1, torch.bfloat16), (100, 20, torch.float16), (120, 3, torch.bfloat16)],
)
def test_only_weights_are_read_before_the_wait(arch, rows, dtype, lowered):
    program, _, plan = lowered(summed, [(rows, 3072), *[(1024, 3072)] * 2], 2, arch, dtype)
    compiled = kernel_of(program).compile(target := Target("cuda", arch))
    before, wait, after = compiled.asm["ptx"].partition("griddepcontrol.wait")
    assert {plan.inputs[slot].shape for slot in program.early} == {(1024, 3072)}
    assert wait and before.count("FILL:") == 1 and after.count("FILL:") == (rows > 4)
    assert "ld.global" not in before and "st.global" not in before
    assert program.shared <= compiled.metadata.shared <= target.shared_memory
    assert compiled.metadata.shared in compiled.packed_metadata
    assert (before + after).count(".shared .align 128") == 1, "`ring_memory` counts on that"


@pytest.mark.parametrize(
    ("function", "shapes", "arch"),
    [
        (summed, [(1, 256), (64, 256)], 80),
        (summed, [(1, 256), (60, 256)], 90),
        (lambda x, w: (x @ w).relu(), [(1, 256), (256, 64)], 90),
        (lambda x, w: F.linear(x, w[:, :256]).relu(), [(1, 256), (64, 260)], 90),
    ],
)
def test_other_products_loop_over_dots(function, shapes, arch, lowered):
    program, section, _ = lowered(function, shapes, 1, arch)
    assert "tl.dot" in program.source and not (section.rings or program.early or program.shared)


def test_a_dynamic_number_of_rows_is_an_argument_of_the_ring():
    rows, dtype, target = symbol(0), torch.bfloat16, Target("cuda", 90)
    inputs = Layout((rows, 1024), (1024, 1), dtype), Layout((1024, 64), (1, 1024), dtype)
    factors = [values.tensor_input(slot, x.shape, dtype) for slot, x in enumerate(inputs)]
    total = values.library("product", [*factors, values.number(0)], (), (rows, 64), dtype)
    plan = Plan("cuda", inputs, 0, 1, (Output(total, Layout(total.shape, (64, 1), dtype)),))
    (program,) = lower.lower(plan, (13,), {total: Slices(2, dtype)}, target).programs
    assert "s[0]" in program.sizes and program.early == {1}
    assert kernel_of(program).compile(target).asm["ptx"].count("FILL:") == 2


def test_a_kernel_starts_early_only_if_nothing_writes_what_it_reads_first(monkeypatch):
    ways = []
    static = SimpleNamespace(_launch_kernel=lambda *_: ways.append("usual"))
    monkeypatch.setattr(launcher, "_STATIC", static)
    monkeypatch.setattr(launcher, "_launch_early", lambda *_: ways.append("early"))
    monkeypatch.setattr(launcher, "_load", lambda *_: 0)
    monkeypatch.setattr(launcher, "_driver", mock.Mock())
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", int, raising=False)
    compiled = SimpleNamespace(
        metadata=SimpleNamespace(num_warps=1, shared=0, name=""),
        metadata_group={"a.cubin": ""},
        asm={"ptx": "griddepcontrol.wait"},
    )
    launch = launcher.static_launcher(compiled, ["*bf16"] * 2, 0, None, early=[1])
    with launcher.early_launches(lambda address: address == 512):
        launch(1, 256, 512), launch(1, 512, 256)
    launch(1, 256, 512)
    assert ways == ["early", "usual", "usual"]


def normed(x, gain, w):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return F.linear((x * scale).to(x.dtype) * gain, w)


@pytest.mark.parametrize(("inner", "slices", "most"), [(1024, 4, 8), (576, 1, 4)])
def test_no_thread_holds_all_rows_of_a_norm(inner, slices, most, lowered):
    program, section, _ = lowered(normed, [(2, inner), (inner,), (64, inner)], slices)
    stores = kernel_of(program).compile(Target("cuda", 90)).asm["ptx"].count("@p st.shared.v4.b32")
    assert section.rings and 0 < stores <= most
