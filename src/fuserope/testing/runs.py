"""Makes each call uncompiled and compiled, under the same random numbers."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fuserope.backend import NAMES, Backend, fuserope
from fuserope.compat.isolation import (
    ignoring_compiles,
    isolated,
    uncompiled,
    without_inplace_compiles,
)
from fuserope.graph.walk import next_nodes, reached
from fuserope.options import split_options
from fuserope.report.recording import recording
from fuserope.report.report import Report
from fuserope.testing.copies import Call, copied_calls
from fuserope.testing.differences import Observed, is_result, observe

Outcome = Observed | Exception
CALLS = 3
"""The first compiles. Later ones take shortcuts, and the third can replay a CUDA graph."""


def uses_inductor(compile_kwargs: Mapping[str, Any]) -> bool:
    return not split_options(compile_kwargs.get("options") or {})[0].exact


def check_backend(name: object) -> None:
    if name not in (fuserope, *NAMES):
        raise ValueError(f"backend must be 'fuserope', not {name!r}")


@contextmanager
def compiled_afresh(
    model: Callable[..., Any], compile_kwargs: Mapping[str, Any]
) -> Iterator[tuple[Callable[..., Any], Report]]:
    """Yields the compiled model and its report. Dynamo forgets the compile afterwards."""
    # Dynamo reuses compiled code only for an equal backend.
    fresh = Backend()
    model = uncompiled(model)
    with (
        isolated(fresh),
        without_inplace_compiles(model),
        recording(this_thread_only=True) as report,
    ):
        yield torch.compile(model, backend=fresh, **compile_kwargs), report


@contextmanager
def eagerly(fn: Callable[..., Any]) -> Iterator[None]:
    """Inside, no part of `fn` runs compiled by fuserope, and no submodule by any backend."""
    with without_inplace_compiles(fn), ignoring_compiles(Backend):
        yield


@contextmanager
def side_by_side(
    given: Call, backward: bool, compile_kwargs: Mapping[str, Any]
) -> Iterator[tuple[Report, Iterator[tuple[Outcome, Outcome]]]]:
    """Yields the report, and the compiled and the eager outcome of one call after another."""
    eager_calls, calls = copied_calls(*given), copied_calls(*given)

    def outcomes(compiled: Callable[..., Any], call: Call) -> Iterator[tuple[Outcome, Outcome]]:
        for eager in eager_calls:
            start = RandomState()
            with eagerly(eager.fn):
                want = _outcome(eager.fn, eager, backward)
            start.restore()
            yield _outcome(compiled, call, backward), want
            call = next(calls)

    first, state = next(calls), RandomState()
    try:
        with compiled_afresh(first.fn, compile_kwargs) as (compiled, report):
            yield report, outcomes(compiled, first)
    finally:
        state.restore()


class RandomState:
    """The state of torch's, Python's and NumPy's global generators at one moment."""

    def __init__(self) -> None:
        generators = torch.default_generator, *torch.cuda.default_generators
        self.torch = {generator: generator.get_state() for generator in generators}
        self.python = random.getstate()
        self.numpy = numpy.random.get_state() if (numpy := sys.modules.get("numpy")) else None

    def restore(self) -> None:
        for generator, state in self.torch.items():
            generator.set_state(state)
        random.setstate(self.python)
        if self.numpy:
            sys.modules["numpy"].random.set_state(self.numpy)

    def seen(self) -> Observed:
        states = {f"the {g.device} generator's state": state for g, state in self.torch.items()}
        return states | {"the state of Python's generator": hash(self.python[1])}


def _outcome(fn: Callable[..., Any], call: Call, backward: bool) -> Outcome:
    try:
        return _run(fn, call, backward) | RandomState().seen()
    except Exception as error:
        return error


def _run(fn: Callable[..., Any], call: Call, backward: bool) -> Observed:
    """Calls `fn`, which is `call.fn` or its compiled form, and returns all that can be seen."""
    if not backward:
        return observe(call, fn(*call.args, **call.kwargs))
    inputs = _differentiable(observe(call, None))
    for x in inputs.values():
        x.retain_grad()
    result = fn(*call.args, **call.kwargs)
    ends = [x for n, x in _differentiable(observe(call, result)).items() if is_result(n)]
    _check_parameters(ends, inputs.values())
    generator = torch.Generator().manual_seed(0)
    seeds = [torch.randn(x.shape, generator=generator, dtype=x.dtype).to(x.device) for x in ends]
    torch.autograd.backward(ends, seeds)
    return observe(call, result) | {f"{name}.grad": x.grad for name, x in inputs.items()}


def _differentiable(seen: Observed) -> dict[str, Tensor]:
    return {name: x for name, x in seen.items() if isinstance(x, Tensor) and x.requires_grad}


def _check_parameters(ends: list[Tensor], copies: Iterable[Tensor]) -> None:
    """Raises unless there are gradients to compare, and all of them go to copies."""
    if not ends:
        raise ValueError("backward=True, but no result requires a gradient")
    known = set(map(id, copies))
    nodes = reached((x.grad_fn for x in ends), next_nodes)
    leaves = (getattr(node, "variable", None) for node in nodes)
    if any(isinstance(x, nn.Parameter) and id(x) not in known for x in leaves):
        raise ValueError(
            "the function uses a parameter that was not copied, so its gradient cannot be "
            "compared; pass its module as an argument"
        )
