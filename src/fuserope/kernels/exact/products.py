"""Finds the order in which cuBLAS adds up a product, for each shape, since that picks its kernel.

Each row of the data sums to zero in exact arithmetic. The result is then rounding error alone,
which shows any other order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from fuserope.compat.value_guards import is_capturing
from fuserope.conditions import Conditions
from fuserope.ir import values
from fuserope.ir.attributes import Slices
from fuserope.ir.plan import MAX_EXPERT_ROWS, MAX_ROWS, Layout, Output, Plan
from fuserope.ir.primitives import formulas
from fuserope.ir.sizes import Hints, Shape, symbol
from fuserope.ir.values import Value
from fuserope.kernels.exact.verify import known_verdict, verify
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.lower import lower
from fuserope.kernels.reference import restrided
from fuserope.kernels.target import Target

MAX_SLICES = 12
_VECTOR = 8
"""cuBLAS has other kernels for rows that are not whole vectors."""
_RESULTS = 2**12
"""The least number that a probe compares."""


def cublas_order(value: Value, hints: Hints, device: torch.device) -> Slices | None:
    """None if no order matches. While a CUDA graph is captured, also if it has not been tried."""
    tensors = value.args[: len(value.attrs)]
    layouts = tuple((hints.of_all(x.shape), hints.of_all(n)) for x, n in zip(tensors, value.attrs))
    batched = value.op == "batched_product"
    rows, inner = layouts[0][0][0], layouts[0][0][-1]
    columns = math.prod(hints.of_all(value.shape[1:]))
    most = MAX_EXPERT_ROWS if batched else MAX_ROWS
    if inner % _VECTOR or not 0 < rows <= most or not _has_tensor_cores(device):
        return None
    cancelling = partial(_cancelling, rows, inner, columns, value.dtype, device)
    draw = functools.cache(lambda seed: cancelling(seed)[: len(layouts)])
    seeds = range(min(-(-_RESULTS // (rows * columns)), 16))

    def run(product: Callable[..., Tensor]) -> list[Tensor]:
        return [torch.stack([product(*draw(seed)) for seed in seeds])]

    theirs = functools.cache(lambda: run(partial(_by_cublas, layouts)))
    for order in (Slices(count, value.dtype) for count in range(1, MAX_SLICES + 1)):
        conditions = Conditions.now(("product", layouts, order), device)
        if (problem := known_verdict(conditions)) is None and not is_capturing():
            problem = _verdict(conditions, partial(run, partial(_in_slices, order)), theirs)
        if problem == "":
            return order
    return None


def _verdict(conditions: Conditions, *runs: Callable[[], list[Tensor]]) -> str:
    """The runs bring their own data, which all orders share."""
    return verify(conditions, lambda _: runs[0](), lambda _: runs[1](), lambda _: [], elements=0)


def _has_tensor_cores(device: torch.device) -> bool:
    target = Target.of(device)
    return target.backend == "interpreter" or (target.backend == "cuda" and int(target.arch) >= 80)


def _cancelling(
    rows: int, inner: int, columns: int, dtype: torch.dtype, device: torch.device, seed: int
) -> list[Tensor]:
    """`x`, a weight and a bias. Each element of `x` stands twice, against opposite weights."""
    generator = torch.Generator(device).manual_seed(seed)
    random = partial(torch.randn, dtype=dtype, device=device, generator=generator)
    places = torch.randperm(inner, device=device, generator=generator)
    x = random(rows, inner // 2)[:, places // 2]
    weight = random(columns, inner // 2)[:, places // 2].mul_(1 - places % 2 * 2)
    return [x, weight.T, random(columns) * 2**-16]


def _by_cublas(layouts: Sequence[tuple[Shape, Shape]], *operands: Tensor) -> Tensor:
    """In a batch, each row gets a copy of the one weight."""
    x, weight = operands[:2]
    if batched := len(shape := layouts[0][0]) == 3:
        pair = (x[:, None], weight) if shape[1] == 1 else (weight.T, x[..., None])
        operands = tuple(y.expand(len(x), -1, -1) for y in pair)
    a, b, *bias = (restrided(y, strides) for y, (_, strides) in zip(operands, layouts))
    if batched:
        return torch.bmm(a, b).flatten(1)
    return formulas.ENTRIES["product"].reference(x.dtype, a, b, next(iter(bias), None))


def _in_slices(order: Slices, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """One kernel sums a slice of any size, so that trying an order needs no build."""
    (rows, inner), columns = x.shape, weight.shape[1]
    if rows > MAX_ROWS:
        return torch.cat([_in_slices(order, part, weight, *bias) for part in x.split(MAX_ROWS)])
    x, weight = x.contiguous(), weight.T.contiguous().T
    kernel, sums = _slice_kernel(x.dtype, x.device), list[Tensor]()
    for start, stop in order.bounds(inner):
        sizes = rows, columns, (stop - start) // _VECTOR, inner // _VECTOR
        sums += kernel.bind(sizes).call(x[:, start:stop], weight[start:stop]) or ()
    return functools.reduce(torch.add, [*sums, *bias]).to(x.dtype)


@functools.cache
def _slice_kernel(dtype: torch.dtype, device: torch.device) -> Executable:
    rows, columns, inner, stride = symbol(0), symbol(1), _VECTOR * symbol(2), _VECTOR * symbol(3)
    inputs = Layout((rows, inner), (stride, 1), dtype), Layout((inner, columns), (1, stride), dtype)
    factors = [values.tensor_input(slot, x.shape, dtype) for slot, x in enumerate(inputs)]
    total = values.library(
        "product", [*factors, values.number(0)], (), (rows, columns), torch.float32
    )
    output = Output(total, Layout(total.shape, (columns, 1), total.dtype))
    plan = Plan(device.type, inputs, 0, 4, (output,), kind="probe")
    # At these sizes it assumes nothing that is false for others: all tiles may be ragged.
    lowered = lower(plan, (MAX_ROWS - 1, 17, 33, 33), {total: Slices(1, dtype)}, Target.of(device))
    return Executable(plan, lowered, device)
