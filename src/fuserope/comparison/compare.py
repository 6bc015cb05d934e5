"""Compares the bits, the time and the memory of the compiled and the uncompiled call."""

from __future__ import annotations

import functools
import logging
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuserope.check.timing import wall_time_and_peak
from fuserope.comparison.advice import advice_on_difference, advice_on_repeating
from fuserope.comparison.first_module import first_to_differ, watching
from fuserope.comparison.op_times import profiled
from fuserope.comparison.rewinding import Rewinding, modules
from fuserope.compat.dispatch import is_profiling
from fuserope.compat.isolation import comparable_with_eager
from fuserope.report.measurements import Comparison, Cost, Difference
from fuserope.report.report import Report
from fuserope.testing.copies import Call
from fuserope.testing.differences import Observed, bit_difference, observe
from fuserope.testing.runs import CALLS, RandomState, compiled_afresh, eagerly, uses_inductor

log = logging.getLogger("fuserope")

MIN_ROUNDS, MAX_ROUNDS, ENOUGH_SECONDS = 3, 25, 2
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": None, "max-autotune": "max-autotune-no-cudagraphs"}


class _Side:
    """One copy of the call. Each run starts from the given state and the given random numbers."""

    def __init__(self, given: Call, random: RandomState) -> None:
        self.copy, self.random = Rewinding(given), random
        self.call = self.copy.call
        self.compiled: Callable[..., Any] | None = None
        self.device = _device(self.seen(None).values())
        self.samples: list[tuple[float, int]] = []
        """The seconds and the peak bytes of each call."""

    @contextmanager
    def compiling(self, compile_kwargs: Mapping[str, Any]) -> Iterator[Report]:
        with compiled_afresh(self.call.fn, compile_kwargs) as (self.compiled, report):
            try:
                yield report
            finally:
                self.compiled = None

    @contextmanager
    def ready(self) -> Iterator[Callable[[], Any]]:
        """Yields a function that makes the call once."""
        self.copy.rewind()
        self.random.restore()
        fn, args, kwargs = self.call
        with eagerly(fn) if self.compiled is None else nullcontext():
            yield functools.partial(fn if self.compiled is None else self.compiled, *args, **kwargs)

    def run(self) -> Any:
        with self.ready() as call:
            result, seconds, peak = wall_time_and_peak(call, self.device)
        self.samples.append((seconds, peak))
        return result

    def outcome(self, first: bool) -> Observed:
        if first:
            self.copy.reset_optimizers()
        return self.seen(self.run()) | RandomState().seen()

    def cost(self) -> Cost:
        """The first call compiles. The second may record a CUDA graph, and so shows its memory."""
        with self.ready() as call:
            ops, peak = profiled(call, self.device)
        if self.device.type == "cuda":
            peak = max(peak for _, peak in self.samples[1:])
        return Cost(statistics.median(time for time, _ in self.samples[CALLS:]), peak, ops)

    def seen(self, result: Any) -> Observed:
        return self.copy.named_tensors() | observe(self.call, result)


def compare(given: Call, compile_kwargs: Mapping[str, Any]) -> Report:
    """The report of a compiled copy of the call, with its `comparison`. Leaves `given` alone."""
    if is_profiling():
        raise RuntimeError("compare=True uses torch's profiler, which is already running")
    random = RandomState()
    try:
        with comparable_with_eager(uses_inductor(compile_kwargs)):
            return _compare(_Side(given, random), _Side(given, random), compile_kwargs)
    finally:
        random.restore()


def _compare(ours: _Side, eager: _Side, compile_kwargs: Mapping[str, Any]) -> Report:
    with ours.compiling(compile_kwargs) as report:
        calls, what, names = _compare_bits(ours, eager)
        _time(ours, eager)
        costs = [eager.cost(), ours.cost()]
    if unrecorded := _without_cuda_graphs(compile_kwargs, ours.device):
        with ours.compiling(unrecorded):  # the profiler sees no ops in a replay
            for _ in range(CALLS - 1):
                ours.run()
            costs[1] = replace(costs[1], ops=ours.cost().ops)
    difference, repeats, advice = None, True, ""
    if what:
        if among_eager := _compare_bits(ours, eager)[1]:
            what, repeats = among_eager.replace("the compiled run", "a second run"), False
            advice = advice_on_repeating(costs[0].ops)
        else:
            advice = advice_on_difference(costs[0].ops, uses_inductor(compile_kwargs))
        difference = _located(what, ours, eager, compile_kwargs if repeats else None)
    report.comparison = Comparison(
        exact=not what,
        calls=calls,
        tensors=len(names),
        gradients=sum(name.endswith(".grad") for name in names),
        difference=difference,
        eager_repeats=repeats,
        advice=advice,
        device=str(ours.device),
        eager=costs[0],
        compiled=costs[1],
    )
    return report


def _compare_bits(ours: _Side, eager: _Side) -> tuple[int, str | None, list[str]]:
    """How many calls were made, the first difference, and the names of the compared tensors."""
    for number in range(1, CALLS + 1):
        want = eager.outcome(number == 1)
        what = bit_difference(ours.outcome(number == 1), want)
        names = [name for name, x in want.items() if isinstance(x, Tensor)]
        del want
        if what:
            return number, f"in call {number}, " * (number > 1) + what, names
    return CALLS, None, names


def _time(ours: _Side, eager: _Side) -> None:
    """The sides take turns. Ranks must agree on the number of calls, so they make the fewest."""
    alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    while len(ours.samples) < CALLS:
        eager.run(), ours.run()
    for count in range(1, 1 + (MAX_ROUNDS if alone else MIN_ROUNDS)):
        eager.run(), ours.run()
        spent = sum(seconds for side in (ours, eager) for seconds, _ in side.samples[CALLS:])
        if count >= MIN_ROUNDS and spent > ENOUGH_SECONDS:
            break


def _located(
    what: str, ours: _Side, eager: _Side, compile_kwargs: Mapping[str, Any] | None
) -> Difference:
    """Hooks keep regions from spanning modules. If that hides the fault, fewer get one."""
    paths = {path: module for path, module in modules(eager.call).items() if path}
    parents = [path for path, module in paths.items() if next(module.children(), None)]
    for watched in filter(None, dict.fromkeys([tuple(paths), tuple(parents)])):
        try:
            found = _first_watched(watched, ours, eager, compile_kwargs)
        except Exception:  # the difference is still worth reporting
            log.debug("the modules could not be watched", exc_info=True)
            return Difference(what, "no module is named: the call fails with hooks on them", None)
        if found:
            return Difference(what, found[1], found[0])
    where = "no module is named: with hooks on them, a first call has the same bits"
    return Difference(what, where * bool(paths), None)


def _first_watched(
    paths: Iterable[str], ours: _Side, eager: _Side, compile_kwargs: Mapping[str, Any] | None
) -> tuple[str | None, str] | None:
    """Without `compile_kwargs`, both sides run uncompiled."""
    traces, outcomes = [], []
    compiling: AbstractContextManager[Any] = nullcontext()
    if compile_kwargs is not None:
        compiling = ours.compiling({**compile_kwargs, "fullgraph": False})
    with compiling:
        for side in (ours, eager):
            side.copy.reset_optimizers()
            with side.ready() as call:
                found = modules(side.call)
                with watching({path: found[path] for path in paths}) as trace:
                    result = call()
            traces.append(trace)
            outcomes.append(side.seen(result))
    if (first := first_to_differ(*traces)) or not bit_difference(*outcomes):
        return first
    return None, "the inputs and results of all modules agree, so it arises after or beside them"


def _without_cuda_graphs(
    compile_kwargs: Mapping[str, Any], device: torch.device
) -> dict[str, Any] | None:
    """Arguments for the same compile without CUDA graphs. None if it has none anyway."""
    mode, options = compile_kwargs.get("mode"), compile_kwargs.get("options") or {}
    if device.type == "cuda" and mode in _WITHOUT_CUDA_GRAPHS:
        return {**compile_kwargs, "mode": _WITHOUT_CUDA_GRAPHS[mode]}
    if device.type == "cuda" and options.get("triton.cudagraphs"):
        return {**compile_kwargs, "options": {**options, "triton.cudagraphs": False}}
    return None


def _device(values: Iterable[Any]) -> torch.device:
    """The first GPU that holds a tensor of the call, or else the CPU."""
    devices = (x.device for x in values if isinstance(x, Tensor) and x.is_cuda)
    return next(devices, torch.device("cpu"))
