"""Runs a region's backward pass with eager's bits: autograd's own ops, fused like any others.

Which ops those are depends on the strides of the gradients that arrive, so each layout is traced
and fused when it first does. Autograd on the original nodes is the check, and the fallback.
"""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fuserope.autograd.backward_graph import Run, programs, simplify
from fuserope.autograd.derivative import Derivative, Forward, Gradients, present, refilled
from fuserope.compat.autograd import is_plain, is_transformed, same_kind_as
from fuserope.compat.dispatch import autocast_off, is_autocasting, mark_written
from fuserope.compat.retracing import Retracer, isolated
from fuserope.conditions import Conditions
from fuserope.graph.examples import set_example
from fuserope.graph.flow import Flow
from fuserope.graph.trace import Mode
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints
from fuserope.kernels.cache import LruCache
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.verify import verify
from fuserope.kernels.reference import restrided

log = logging.getLogger("fuserope")

MAX_VERSIONS = 16
MAX_RECENT = 4
Fuse = Callable[[fx.GraphModule], Flow]
"""Fuses a copy of a graph of ATen ops."""
_Programs = Callable[[int | None], Run | None]
_Strides = tuple[Any, ...]
"""Each is a number, `("dense", dim)` for the extent of that dimension, or `("symbol", factor)`."""


class Saved(NamedTuple):
    """What is left of a fused call. Slots count its tensors, and then its outputs."""

    tensors: Mapping[int, Tensor]
    scalars: Sequence[Any]


class _Version(NamedTuple):
    holds: Callable[[Sequence[int]], bool]
    programs: _Programs | None
    """None if the trace does not have eager's bits."""


class Backward:
    """The backward pass of one autograd node, for all calls of a fused op.

    With `all_outputs`, each backward pass brings a gradient for all of the node's outputs.
    """

    def __init__(
        self,
        derivative: Derivative,
        plan: Plan,
        device: torch.device,
        scalars: Sequence[Any],
        fuse: Fuse,
        all_outputs: bool,
    ) -> None:
        self.derivative, self.plan, self.device, self.fuse = derivative, plan, device, fuse
        self.count = count = len(plan.inputs)
        self.layouts = [*plan.inputs, *(output.layout for output in plan.outputs)]
        self._versions: dict[Hashable, list[_Version]] = {}
        self._calls: LruCache[list[tuple[Callable[..., bool], Run]]] = LruCache(256)
        self._lock = threading.RLock()
        with isolated(), autocast_off(), (retracer := Retracer()).mode:
            args = [*(self.blank(slot, scalars) for slot in range(count)), *scalars]
            incoming = [self.blank(count + n, scalars) for n in derivative.outputs]
            self.survey = derivative.survey(args, incoming)
            module = derivative.graph(retracer, args, incoming)
        slots = [*range(count), *[-1] * len(incoming), *(count + n for n in derivative.saveable)]
        inputs = zip(slots, module.graph.find_nodes(op="placeholder"))
        needed = {slot for slot, node in inputs if node.users and slot >= 0}
        # Saving what eager saves gives eager's error after a write, and its second gradients.
        own = {*slots, *(count + n for n in derivative.outputs if all_outputs)}
        self.saved = sorted(needed | (self.survey.saved & own))
        self.extra = {n for n in self.saved if not (all_outputs and n in self.survey.saved)}
        """The saved slots that eager may never read, so that a program may overwrite them."""
        paths = [self.survey.paths.get(slot, frozenset()) for slot in self.survey.targets]
        self.frees_in_parts = any(a.isdisjoint(b) for a in paths for b in paths)
        """Whether eager could go backward to one input, and later to another."""

    def blank(self, slot: int, scalars: Sequence[Any]) -> Tensor:
        return blank(self.layouts[slot], scalars[self.plan.numbers :], self.device)

    def restored(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Saved:
        """Give the saved tensors the planned strides, which a copy may have lost."""
        at, pairs = Hints(scalars[self.plan.numbers :]), zip(self.saved, tensors)
        return Saved({n: restrided(x, self.layouts[n].resolved(at)[1]) for n, x in pairs}, scalars)

    def recompute(self, saved: Saved, record: bool = False) -> Forward:
        """Run the original nodes under autograd, with zeros for the inputs that were not saved."""
        known, scalars = saved
        inputs = [
            known[n] if n in known else self.blank(n, scalars).zero_() for n in range(self.count)
        ]
        outputs = {
            n: known[self.count + n] for n in self.derivative.saveable if self.count + n in known
        }
        return self.derivative.forward([*inputs, *scalars], outputs, record)

    def __call__(
        self, tensors: Sequence[Tensor], scalars: Any, incoming: Gradients, donor: int | None
    ) -> Gradients:
        """Return a gradient for each of `survey.targets`. They may overwrite the slot `donor`."""
        key = len(tensors), repr(scalars), donor, is_autocasting() and Mode.current()
        if not (transformed := is_transformed()):
            for fits, run in (recent := self._calls.get(key) or []):
                if fits(*tensors, *incoming):
                    return run(*tensors, *incoming)  # type: ignore[no-any-return]
        saved = self.restored(tensors, scalars)
        ordinary = all(map(is_plain, (*saved.tensors.values(), *present(incoming))))
        if transformed or not (ordinary and self._is_as_planned(saved)):
            return self._unfused(saved, incoming)
        incoming = [x if x is None else x.resolve_conj().resolve_neg() for x in incoming]
        with self._lock:
            found, sizes = self._find(saved, incoming, donor)
        if not found:
            return self._unfused(saved, incoming)
        run = self._bound(found, sizes, incoming, donor)
        given = [*saved.tensors.values(), *present(incoming)]
        if len(given) == len(tensors) + len(incoming):
            self._calls.put(key, [(same_kind_as(given), run), *recent[: MAX_RECENT - 1]])
        return run(*given)  # type: ignore[no-any-return]

    def _is_as_planned(self, saved: Saved) -> bool:
        """An assignment to `.data` can change a saved tensor in any way."""
        at = Hints(saved.scalars[self.plan.numbers :])
        planned = [(*self.layouts[n].resolved(at), self.device) for n in self.saved]
        return planned == [(x.shape, x.stride(), x.dtype, x.device) for x in saved.tensors.values()]

    def _unfused(self, saved: Saved, incoming: Gradients) -> Gradients:
        return self.derivative.backward(self.recompute(saved), incoming)

    def _bound(
        self, found: _Programs, sizes: list[int], incoming: Gradients, donor: int | None
    ) -> Run:
        """The graph as a function of the saved tensors, and then the gradients that are present."""
        count, saved, first = self.count, self.saved, len(sizes)
        given = range(first + len(saved), first + len(saved) + len(present(incoming)))
        slots = *range(count), *(count + n for n in self.derivative.saveable)
        places = [first + saved.index(n) if n in saved else -1 for n in slots]
        pick = itemgetter(*range(first), *places[:count], *given, *places[count:])
        donated = -1 if donor is None else places[donor]
        donating = donor is not None and donated >= 0 and found(first + donor)
        program: Any = donating or found(None)

        def run(*tensors: Tensor) -> Any:
            args: list[Any] = [*sizes, *tensors, None]
            if donating:
                args[donated] = args[donated].detach()
                mark_written([args[donated]])
            if not is_autocasting():
                return program(*pick(args))
            with autocast_off():  # the trace has the casts
                return program(*pick(args))

        return run

    def _find(
        self, saved: Saved, incoming: Gradients, donor: int | None
    ) -> tuple[_Programs | None, list[int]]:
        """Find or build the graph for this call, and return it with the sizes that it takes."""
        sizes, symbolic = [x for x in saved.scalars if type(x) is int], bool(self.plan.symbols)
        patterns = [x if x is None else _pattern(x, sizes, symbolic) for x in incoming]
        floats = repr([x for x in saved.scalars if type(x) is not int])
        versions = self._versions.setdefault((floats, Mode.current().autocast, *patterns), [])
        version = next((v for v in versions if v.holds(sizes)), None)
        if not version and sum(map(len, self._versions.values())) < MAX_VERSIONS:
            with isolated():
                versions.append(version := self._build(saved, incoming, sizes, patterns, donor))
        return version.programs if version else None, sizes

    def _build(
        self,
        saved: Saved,
        incoming: Gradients,
        sizes: list[int],
        patterns: list[Any],
        donor: int | None,
    ) -> _Version:
        retracer = Retracer(sizes)
        symbols = iter(retracer.sizes)
        scalars = [next(symbols) if type(x) is int else x for x in saved.scalars]
        with retracer.mode:
            inputs = [self.blank(slot, scalars) for slot in range(self.count)]
            blanks = (self.blank(self.count + n, scalars) for n in self.derivative.outputs)
            fakes = [
                p if p is None else _with_strides(x, p, symbols) for x, p in zip(blanks, patterns)
            ]
            results = [self.blank(self.count + n, scalars) for n in self.derivative.saveable]
        try:
            traced = self.derivative.graph(retracer, [*inputs, *scalars], fakes)
            for node, result in zip(traced.graph.find_nodes(op="placeholder")[::-1], results[::-1]):
                set_example(node, result)  # the plan has eager's strides, and the trace may not
            with autocast_off():
                simplify(traced.graph)
                found = programs(self.fuse(traced))
            problem = self._verify(self._bound(found, sizes, incoming, donor), saved, incoming)
        except Exception as error:
            problem = repr(error)
        if problem:
            log.info("a backward pass runs unfused: %s", problem)
        return _Version(retracer.validity(), None if problem else found)

    def _verify(self, run: Run, saved: Saved, incoming: Gradients) -> str:
        """Compare the graph with autograd. One draw will do: each kernel has had its own check."""
        tensors, mode = [*saved.tensors.values(), *present(incoming)], Mode.current()
        draw = partial(samples.noise_like, tensors)

        def unfused(*given: Tensor) -> Gradients:
            sample = Saved(dict(zip(self.saved, given)), saved.scalars)
            return self._unfused(sample, refilled(incoming, given[len(self.saved) :]))

        def results(function: Run, given: list[Tensor]) -> list[Tensor]:
            with mode.autocasting():
                return [torch.empty(0) if x is None else x for x in function(*given)]

        if self.device.type != "cpu":
            run(*draw(0))  # a call site launches directly from its second call on
        conditions = Conditions.now(run, self.device, *tensors)
        runs = partial(results, run), partial(results, unfused)
        return verify(conditions, *runs, draw, elements=0, persist=False)


def blank(layout: Layout, sizes: Sequence[Any], device: torch.device) -> Tensor:
    shape, strides, dtype = layout.resolved(Hints(sizes))
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _pattern(x: Tensor, sizes: list[int], symbolic: bool) -> _Strides:
    """Describe the strides of `x`. One that follows from no other adds a symbol to `sizes`."""
    extents = {
        size * step: dim for dim, (size, step) in enumerate(zip(x.shape, x.stride())) if size > 1
    }
    pattern: list[Any] = []
    for stride in x.stride():
        if stride < 2 or not symbolic:
            pattern.append(stride)
        elif stride in extents:
            pattern.append(("dense", extents[stride]))
        else:
            pattern.append(("symbol", factor := math.gcd(stride, 16)))
            sizes.append(stride // factor)
    return tuple(pattern)


def _with_strides(blank: Tensor, pattern: _Strides, symbols: Any) -> Tensor:
    own = [p[1] * next(symbols) if type(p) is tuple and p[0] == "symbol" else p for p in pattern]

    def stride(dim: int) -> Any:
        return (
            own[dim]
            if type(own[dim]) is not tuple
            else stride(own[dim][1]) * blank.shape[own[dim][1]]
        )

    return blank.new_empty_strided(blank.shape, list(map(stride, range(blank.dim()))))
