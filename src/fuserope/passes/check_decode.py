"""Compares a decode step with the nodes that it replaces, on the device, while compiling."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from fuserope.compat.symbols import hint
from fuserope.graph.flow import Flow
from fuserope.graph.trace import call, example
from fuserope.ir.decode import BATCH
from fuserope.ir.sizes import span
from fuserope.kernels.decode.reference import run_reference
from fuserope.kernels.decode.step_kernels import Lowering, StepKernels
from fuserope.kernels.exact.samples import Run, compare, random_numbers
from fuserope.patterns.decode.addresses import Strided
from fuserope.patterns.decode.region import Region

# ATen chooses its order of summation by the number of rows, rounded down to a power of two.
_BATCH_SIZES = [2**n for n in range(1, 10)]


def mismatch(step: StepKernels, region: Region, flow: Flow) -> str | None:
    """How the step differs from eager, or None."""
    plan = step.plan

    def with_states(run: Callable[[list[Tensor]], list[Tensor]]) -> Run:
        return lambda inputs: run(inputs) + [inputs[source] for source in plan.mutated]

    ours = with_states(lambda inputs: step(*inputs))
    nodes = with_states(partial(_run_nodes, region, flow))
    reference = with_states(partial(run_reference, plan, exact=True))
    narrows = any(value.dtype and value.dtype.itemsize == 2 for value in plan.values)
    for batch in _regimes(step):
        theirs = nodes if batch == plan.extents[BATCH] else reference
        draw = partial(_random_inputs, region, batch, step.device)
        if found := compare(ours, theirs, draw, narrows, 0.0 if step.exact else _tolerance(step)):
            return found
    return None


def _regimes(step: StepKernels) -> Iterator[int]:
    """The batch size being compiled, and one for each other order in which ATen may sum."""
    compiled = step.plan.extents[BATCH]
    yield compiled
    if step.plan.batch_source and step.lowering is Lowering.EXACT:
        seen = {step.choices(compiled)}
        for batch in _BATCH_SIZES:
            if (choices := step.choices(batch)) not in seen:
                seen.add(choices)
                yield batch


def _random_inputs(region: Region, batch: int, device: torch.device, seed: int) -> list[Tensor]:
    generator, plan = torch.Generator(device).manual_seed(seed), region.plan
    inputs = []
    for node in region.inputs:
        fake = example(node)
        shape, strides, _ = Strided.of(fake)
        if batch != plan.extents[BATCH] and (dim := region.sizes.batch_dims.get(node)) is not None:
            shape = (*shape[:dim], shape[dim] // plan.extents[BATCH] * batch, *shape[dim + 1 :])
        size = int(span(shape, strides))
        numbers = random_numbers(size, torch.float32, generator, seed)
        numbers = numbers > 0 if fake.dtype == torch.bool else numbers.mul_(0.5).to(fake.dtype)
        inputs.append(numbers.as_strided(shape, strides))
    return inputs


def _run_nodes(region: Region, flow: Flow, inputs: Sequence[Tensor]) -> list[Tensor]:
    values: dict[fx.Node, Any] = dict(zip(region.inputs, inputs))

    def value(node: fx.Node) -> Any:
        if node in region.twins:
            return value(region.twins[node])
        if node in values:
            return values[node]
        if isinstance(fake := example(node), Tensor):  # only its type matters, as in `x.to(y)`
            return torch.empty_strided(*Strided.of(fake)[:2], dtype=fake.dtype, device=fake.device)
        return (
            tuple(map(hint, fake)) if isinstance(fake, torch.Size) else pytree.tree_map(hint, fake)
        )

    for node in region.nodes:
        with flow.facts[node].mode.without_autograd():
            values[node] = call(node, *fx.map_arg((node.args, node.kwargs), value))
    return [values[node] for node in region.outputs]


def _tolerance(step: StepKernels) -> float:
    """Eager may run a matrix product or a convolution in TF32, which has float16's precision."""
    dtypes = {
        value.dtype for value in step.plan.values if value.dtype and value.dtype != torch.bool
    }
    if any(call.op in ("bmm", "convolution") for call in step.plan.calls):
        dtypes.add(torch.float16)
    return max(1e-4, *(4 * torch.finfo(dtype).eps for dtype in dtypes))
