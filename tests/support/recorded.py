"""Outputs of ATen's CUDA kernels that show the order of their sums.

PYTHONPATH=tests python -m support.recorded     # on a GPU; rewrites recorded.json
"""

import json
import math
from pathlib import Path
from typing import NamedTuple

import torch

from fuserope.ir import values
from fuserope.ir.plan import Layout, Output, Plan
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import dense_strides
from fuserope.kernels.reference import Reference

FILE = Path(__file__).with_suffix(".json")
HUGE = 2.0**60
"""As an epsilon, it leaves nothing of a norm's variance, so that the result shows the mean."""


class Case(NamedTuple):
    op: str
    shape: tuple
    numbers: tuple = ()
    tensors: int = 1
    dtype: torch.dtype = torch.float32
    across: bool = False

    def __str__(self):
        return f"{self.op} {list(self.shape)} {self.dtype}" + " across" * self.across


CASES = [
    *(Case("sum", shape) for shape in [(24, 72), (3, 96), (24, 128), (5, 1664), (18, 17001)]),
    Case("sum", (24, 2048), dtype=torch.bfloat16),
    Case("sum", (2, 12, 128), across=True),
    *(Case("mean", shape) for shape in [(24, 96), (20, 2560)]),
    *(Case("norm2", shape) for shape in [(40, 256), (20, 20000)]),
    *(
        Case(op, (1, 40, 96), numbers, across=True)
        for op, numbers in [("norm2", ()), ("var", (1,))]
    ),
    *(Case("var", shape, (1,)) for shape in [(24, 80), (20, 1024)]),
    *(Case(op, (32, width), (0.0,)) for op in ("layer_mean", "rms_scale") for width in (128, 1536)),
    *(Case("softmax", (16, width)) for width in (24, 1000, 3000, 10240, 17001)),
    *(Case("log_softmax_slope", (8, width), tensors=2) for width in (200, 3000, 14001)),
    Case("nll_loss", (16, 1500), (True,), tensors=2),
    *(Case("group_norm", (12, 2, length), (1, 0, 1, HUGE)) for length in (90, 5000)),
    *(Case("instance_norm", (6, 2, length), (1, 0, HUGE)) for length in (90, 700)),
]


def inputs(case, exponents):
    """Integer arithmetic makes the same numbers with every version of torch."""
    order = (0, 2, 1) if case.across else None
    state = torch.arange(case.tensors * math.prod(case.shape))
    for _ in range(3):
        state = (state * 48271 + (state >> 7) + 11) ** 2 % (2**15 - 19) + state * 7919 % 32003
        state %= 2**15
    draws = state.view(case.tensors, -1)
    x = ((draws - 2**14 + 900) / 2999).to(case.dtype)
    if case.op == "softmax":
        x = torch.tensor(exponents)[draws % len(exponents)]
    if case.op == "log_softmax_slope":
        x[1] = 0
    tensors = [y.as_strided(case.shape, dense_strides(case.shape, order)) for y in x]
    if case.op in ("softmax", "log_softmax_slope", "group_norm", "instance_norm"):
        tensors[0][..., 0] = 0  # the first result then shows the statistic alone
    return [y.clone() for y in tensors]


def plan_of(case, tensors):
    layouts = tuple(Layout(case.shape, x.stride(), x.dtype) for x in tensors)
    args = [values.tensor_input(n, case.shape, case.dtype) for n in range(case.tensors)]
    args += map(values.number, case.numbers)
    strides = [layout.strides for layout in layouts[:1]]
    shape = formulas.expand(values.library(case.op, args, strides, (), torch.float32)).shape
    value = values.library(case.op, args, strides, shape, torch.float32)
    result = Output(value, Layout(shape, dense_strides(shape), torch.float32))
    return Plan(tensors[0].device.type, layouts, 0, 0, (result,))


def first_bits(result):
    return result[..., 0].flatten().contiguous().view(torch.int32)


def _bounds(case, exponents):
    """The least and the greatest bits of each row. For a root, those of what it was taken of."""
    tensors = [x.cuda() for x in inputs(case, exponents)]
    bits = first_bits(Reference(plan_of(case, tensors))(*tensors)[0])
    if case.op != "rms_scale":
        return [bits.tolist()]
    root = bits.view(torch.float32)[:, None]
    near = (root.double() ** -2).float().view(torch.int32) + torch.arange(-16, 17).cuda().int()
    fits = near.view(torch.float32).rsqrt() == root
    return [near.where(fits, 2**31 - 1).amin(1).tolist(), near.where(fits, 0).amax(1).tolist()]


if __name__ == "__main__":
    tried = torch.arange(24).cuda() / -8
    exponents = tried[tried.exp() == tried.double().exp().float()].tolist()  # rounded to nearest
    source = f"torch {torch.__version__} on an {torch.cuda.get_device_name()}"
    rows = {"source": source, "exponents": exponents} | {
        str(x): _bounds(x, exponents) for x in CASES
    }
    FILE.write_text(
        "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}\n"
    )
