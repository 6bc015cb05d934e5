"""The kernel of decode attention has the arithmetic of each order, and builds for each GPU."""

import math
import re

import pytest
import torch

from fuserope.kernels.exact.verify import difference
from fuserope.kernels.launch.attention import by_kernel, requests_for
from fuserope.kernels.launch.specialise import launch
from fuserope.kernels.schedule.attention_orders import AttentionOrder, attention_order
from fuserope.kernels.target import HAS_TRITON, Target, interpreting

from support.attention import attend, in_order, interpret_tensor_cores, operands
from support.marks import every_other, slow
from support.plans import keeps_the_order_of_its_dots

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
CUDNN, EFFICIENT = AttentionOrder("cudnn", 128), AttentionOrder("efficient", 128)
CASES = [
    (CUDNN, "none", {"group": 2, "channels": 80}),
    (CUDNN, "window", {"channels": 64, "batch": 2}),
    (CUDNN, "causal", {"rows": 3, "channels": 64}),
    (CUDNN, "blind row", {"channels": 64}),
    (CUDNN, "bias", {"dtype": torch.float16, "channels": 64}),
    (AttentionOrder("flash", 128), "none", {"channels": 64, "rows": 3}),
    (AttentionOrder("flash", 32), "none", {"channels": 112, "length": 70, "rows": 1}),
    (AttentionOrder("flash", 128, 2), "none", {"channels": 64, "rows": 1, "group": 3, "heads": 2}),
    (AttentionOrder("flash", 16, 10), "none", {"channels": 80, "length": 150}),
    (AttentionOrder("efficient", 64), "blind row", {"channels": 64, "length": 200}),
    (AttentionOrder("efficient", 64), "by head", {"channels": 64, "rows": 1, "group": 2}),
    (EFFICIENT, "bias", {"channels": 80, "dtype": torch.float16}),
    (EFFICIENT, "window", {"channels": 144, "length": 400}),
    (EFFICIENT, "none", {"channels": 144, "length": 130}),
]


def by_our_kernel(order, *args, masked_score=-math.inf):
    settings = {"scale": args[0].shape[-1] ** -0.5, "masked_score": masked_score}
    return by_kernel(order, *args, strides=args[0].stride(), **settings)(*args)


@pytest.mark.interpreted
@pytest.mark.skipif(not interpreting(), reason="runs with TRITON_INTERPRET=1")
@pytest.mark.parametrize(("order", "mask", "sizes"), CASES)
def test_it_has_the_float32_bits_of_a_plain_reference(order, mask, sizes, monkeypatch):
    interpret_tensor_cores(monkeypatch)
    q, k, v, mask = operands("cpu", mask, **{"batch": 1, "heads": 1} | sizes)
    out, scale = torch.full(q.shape, math.nan), q.shape[-1] ** -0.5
    for request in requests_for(order, q, k, v, out, mask, scale, -math.inf):
        launch(request)
    assert not difference([out], [in_order(order, q, k, v, mask, scale)])
    want = attend(
        *(x.float() if x is not None and x.is_floating_point() else x for x in (q, k, v, mask))
    )
    torch.testing.assert_close(out, want, atol=4e-3, rtol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("order", "mask", "sizes"), CASES)
def test_it_is_close_on_a_gpu(order, mask, sizes):
    args = operands("cuda", mask, **sizes)
    want = attend(*(x.float() if x is not None and x.is_floating_point() else x for x in args))
    torch.testing.assert_close(by_our_kernel(order, *args).float(), want, atol=4e-3, rtol=1e-2)


@pytest.mark.parametrize("order", [CUDNN, EFFICIENT])
def test_hidden_tiles_are_not_read(order, kernel_device):
    q, k, v, mask = operands(kernel_device, "window", length=400, channels=64, batch=1, heads=1)
    want = by_our_kernel(order, q, k, v, mask, masked_score=-65504.0)
    v[:, :, :128] = v[:, :, 384:] = math.nan
    assert torch.equal(by_our_kernel(order, q, k, v, mask, masked_score=-65504.0), want)


@pytest.mark.parametrize(
    ("library", "q", "k", "arch", "processors", "want"),
    [
        ("cudnn", (1, 8, 2, 128), (1, 8, 512, 128), 90, 132, (128, 1)),
        ("cudnn", (1, 8, 1, 128), (1, 8, 512, 128), 90, 132, None),
        ("efficient", (1, 8, 1, 64), (1, 8, 512, 64), 80, 108, (64, 1)),
        ("efficient", (1, 8, 1, 80), (1, 8, 512, 80), 120, 170, (128, 1)),
        ("efficient", (1, 8, 1, 64), (1, 8, 512, 64), 75, 40, None),
        ("math", (1, 8, 2, 64), (1, 8, 512, 64), 90, 132, None),
        ("flash", (1, 20, 1, 64), (1, 20, 1500, 64), 80, 108, (256, 6)),
        ("flash", (6, 32, 1, 128), (6, 8, 4096, 128), 80, 108, (128, 4)),
        ("flash", (6, 32, 2, 128), (6, 8, 4096, 128), 80, 108, (64, 1)),
        ("flash", (6, 32, 2, 128), (6, 8, 4096, 128), 89, 58, (32, 1)),
        ("flash", (1, 8, 1, 64), (1, 8, 256, 64), 90, 132, (128, 1)),
        ("flash", (1, 8, 1, 128), (1, 8, 12416, 128), 86, 82, (128, 20)),  # 17 ties
        ("flash", (1, 1, 1, 256), (1, 1, 65536, 256), 90, 132, (64, 114)),
    ],
)
def test_the_order_follows_from_the_shape_and_the_gpu(library, q, k, arch, processors, want):
    order = attention_order(library, q, k, arch, processors)
    assert order == (want and (library, *want))


SMALL = [
    ("cudnn", "none", (16, 130, 80, 1)),
    ("flash", "none", (1, 1024, 128, 1, 4)),
    ("efficient", "window", (2, 512, 64, 1)),
]
LARGE = [
    ("cudnn", "causal", (16, 130, 256, 64)),
    ("flash", "none", (16, 130, 256, 256)),
    ("flash", "none", (16, 4096, 64, 16)),
    ("efficient", "causal", (16, 130, 128, 64)),
    ("efficient", "causal", (16, 130, 256, 64)),
]
BUILDS = [(arch, *case) for case in SMALL + LARGE for arch in (80, 90, 120)]
BUILDS = [case for case in BUILDS if case[0] == 90 or case[1] != "cudnn"]


@pytest.mark.parametrize("case", [*every_other(BUILDS[:7]), *slow(BUILDS[7:])], ids=str)
def test_it_builds_and_fits(case, monkeypatch):
    arch, library, mask, sizes = case
    target = Target("cuda", arch)
    monkeypatch.setattr(Target, "of", lambda device: target)
    q, k, v, mask = operands("cpu", mask, *sizes)
    order = attention_order(library, q.shape, k.shape, arch, 132)
    requests = requests_for(order, q, k, v, q, mask, 1.0, -math.inf)
    built = [request.kernel().compile(target) for request in requests]
    assert len(built) == min(order.splits, 2) and keeps_the_order_of_its_dots(built[0])
    assert set(re.findall(r"mma\S*\.(m\d+n\d+k\d+)", built[0].asm["ptx"])) == {"m16n8k16"}
    for compiled in built:
        assert compiled.metadata.shared <= target.shared_memory
        assert ("griddepcontrol.wait" in compiled.asm["ptx"]) == (arch >= 90)
