"""Runs a region's backward pass with eager's bits: autograd's own ops, fused like any others.

Which ops those are depends on the strides of the gradients that arrive, so each layout is traced
and fused when it first does. Autograd on the original nodes is the check, and the fallback.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fuserope.autograd.derivative import Derivative, Forward, Gradients, present, refilled
from fuserope.compat.autograd import is_plain, is_transformed
from fuserope.compat.dispatch import autocast_off, is_autocasting
from fuserope.compat.retracing import Retracer, isolated
from fuserope.conditions import Conditions
from fuserope.graph.trace import Mode
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints
from fuserope.kernels.cache import LruCache
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.verify import Run, verify
from fuserope.kernels.reference import laid_out

log = logging.getLogger("fuserope")

MAX_VERSIONS = 16
Fuse = Callable[[fx.GraphModule], fx.GraphModule]
"""Returns a fused copy of a graph of ATen ops."""
_Strides = tuple[Any, ...]
"""Each is a number, `("dense", dim)` for the extent of that dimension, or `("symbol", factor)`."""


class Saved(NamedTuple):
    """What is left of a fused call. Slots count its tensors, and then its outputs."""

    tensors: Mapping[int, Tensor]
    scalars: Sequence[Any]


class _Version(NamedTuple):
    holds: Callable[[Sequence[int]], bool]
    module: fx.GraphModule | None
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
        self._calls: LruCache[tuple[fx.GraphModule | None, list[int]]] = LruCache(256)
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

    def blank(self, slot: int, scalars: Sequence[Any]) -> Tensor:
        return blank(self.layouts[slot], scalars[self.plan.numbers :], self.device)

    def restored(self, tensors: Sequence[Tensor], scalars: Sequence[Any]) -> Saved:
        """Give the saved tensors the planned strides, which a copy may have lost."""
        at, pairs = Hints(scalars[self.plan.numbers :]), zip(self.saved, tensors)
        return Saved({n: laid_out(x, self.layouts[n].resolved(at)[1]) for n, x in pairs}, scalars)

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

    def __call__(self, saved: Saved, incoming: Gradients) -> Gradients:
        """Return a gradient for each of `survey.targets`."""
        tensors = *saved.tensors.values(), *present(incoming)
        complete = len(saved.tensors) == len(self.saved)
        if complete and all(map(is_plain, tensors)) and not is_transformed():
            incoming = [x if x is None else x.resolve_conj().resolve_neg() for x in incoming]
            strides = (x if x is None else x.stride() for x in incoming)
            key = repr(saved.scalars), is_autocasting() and Mode.current(), *strides
            module, sizes = self._calls.get_or_make(key, lambda: self._find(saved, incoming))
            if module:
                return self._run(module, sizes, saved, incoming)
        return self._unfused(saved, incoming)

    def _unfused(self, saved: Saved, incoming: Gradients) -> Gradients:
        return self.derivative.backward(self.recompute(saved), incoming)

    def _run(
        self, module: fx.GraphModule, sizes: Sequence[int], saved: Saved, incoming: Gradients
    ) -> Gradients:
        inputs = map(saved.tensors.get, range(self.count))
        outputs = (saved.tensors.get(self.count + n) for n in self.derivative.saveable)
        with autocast_off():  # the trace has the casts
            return module.forward(*sizes, *inputs, *present(incoming), *outputs)  # type: ignore[no-any-return]

    def _find(self, saved: Saved, incoming: Gradients) -> tuple[fx.GraphModule | None, list[int]]:
        """Find or build the graph for this call, and return it with the sizes that it takes."""
        sizes, symbolic = [x for x in saved.scalars if type(x) is int], bool(self.plan.symbols)
        patterns = [x if x is None else _pattern(x, sizes, symbolic) for x in incoming]
        floats = repr([x for x in saved.scalars if type(x) is not int])
        versions = self._versions.setdefault((floats, Mode.current().autocast, *patterns), [])
        version = next((v for v in versions if v.holds(sizes)), None)
        if not version and sum(map(len, self._versions.values())) < MAX_VERSIONS:
            with isolated():
                versions.append(version := self._build(saved, incoming, sizes, patterns))
        return version.module if version else None, sizes

    def _build(
        self, saved: Saved, incoming: Gradients, sizes: list[int], patterns: list[Any]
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
        try:
            traced = self.derivative.graph(retracer, [*inputs, *scalars], fakes)
            with autocast_off():
                module = self.fuse(traced)
            problem = self._verify(module, sizes, saved, incoming)
        except Exception as error:
            problem = repr(error)
        if problem:
            log.info("a backward pass runs unfused: %s", problem)
        return _Version(retracer.validity(), None if problem else module)

    def _verify(
        self, module: fx.GraphModule, sizes: list[int], saved: Saved, incoming: Gradients
    ) -> str:
        """Compare the graph with autograd. One draw will do: each kernel has had its own check."""
        tensors, mode = [*saved.tensors.values(), *present(incoming)], Mode.current()

        def on_samples(run: Callable[[Saved, Gradients], Gradients]) -> Run:
            def call(given: list[Tensor]) -> list[Tensor]:
                sample = Saved(dict(zip(self.saved, given)), saved.scalars)
                with mode.autocasting():
                    found = run(sample, refilled(incoming, given[len(self.saved) :]))
                return [torch.empty(0) if x is None else x for x in found]

            return call

        return verify(
            Conditions.now(module, self.device, *tensors),
            on_samples(partial(self._run, module, sizes)),
            on_samples(self._unfused),
            partial(samples.noise_like, tensors),
            elements=0,
            persist=False,
        )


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
