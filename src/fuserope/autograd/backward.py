"""Runs a region's backward pass with eager's bits: autograd's own ops, fused like any others.

Which ops those are depends on the strides of the gradients that arrive, so each layout is traced
and fused when it first does. Autograd on the original nodes is the check, and the fallback.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fuserope.autograd.derivative import Derivative, saved_by_eager
from fuserope.autograd.history import Gradients, History
from fuserope.compat.retracing import Retracer, own_autograd
from fuserope.conditions import Conditions
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints
from fuserope.kernels.cache import LruCache
from fuserope.kernels.exact import samples
from fuserope.kernels.exact.verify import Run, verify
from fuserope.kernels.reference import laid_out

log = logging.getLogger("fuserope")

MAX_VERSIONS = 16
_Strides = tuple[Any, ...]
"""Each is a number, `("dense", dim)` for the extent of that dimension, or `("symbol", factor)`."""


class _Version(NamedTuple):
    holds: Callable[[Sequence[int]], bool]
    plain: fx.GraphModule | None
    fused: fx.GraphModule | None
    """None if the trace does not have eager's bits."""


class ExactBackward:
    """`fuse` rewrites a copy of a graph of ATen ops. Slots are those of `History`."""

    def __init__(
        self,
        derivative: Derivative,
        plan: Plan,
        device: torch.device,
        scalars: Sequence[Any],
        fuse: Callable[[fx.GraphModule], fx.GraphModule],
    ) -> None:
        self.derivative, self.plan, self.device, self.fuse = derivative, plan, device, fuse
        self.count = len(plan.inputs)
        self.layouts = [*plan.inputs, *(output.layout for output in plan.outputs)]
        self._versions: dict[Hashable, list[_Version]] = {}
        self._calls: LruCache[tuple[_Version | None, list[int]]] = LruCache(256)
        with own_autograd():
            retracer, sizes = Retracer(()), Hints(scalars[plan.numbers :])
            with retracer.mode:
                args = [*(self._blank(slot, sizes) for slot in range(self.count)), *scalars]
                incoming = [self._blank(self.count + n, sizes) for n in derivative.outputs]
                self.saved_by_eager = saved_by_eager(
                    derivative.original, args, derivative.needs_grad
                )
            module, self.targets = derivative.graph(retracer, args, incoming)
        slots = [*range(self.count), *[-1] * len(incoming)]
        slots += [self.count + number for number in derivative.saveable]
        inputs = zip(slots, module.graph.find_nodes(op="placeholder"))
        self.saved = [slot for slot, node in inputs if node.users and slot >= 0]

    @property
    def history(self) -> History:
        pull = torch.compiler.disable(self._pull)
        return History(self.derivative.outputs, self.targets, self.saved, pull)

    def _blank(self, slot: int, sizes: Hints) -> Tensor:
        shape, strides, dtype = self.layouts[slot].resolved(sizes)
        return torch.empty_strided(shape, strides, dtype=dtype, device=self.device)

    def _pull(
        self, kept: Sequence[Tensor], incoming: Gradients, scalars: Sequence[Any]
    ) -> Gradients:
        incoming = [x if x is None else x.resolve_conj().resolve_neg() for x in incoming]
        layouts = (x if x is None else x.stride() for x in incoming)
        key = repr(scalars), torch.is_grad_enabled(), *layouts
        # A copy, or a hook that has moved it to the CPU, can have changed a saved tensor's strides.
        at = Hints(scalars[self.plan.numbers :])
        kept = [laid_out(x, self.layouts[n].resolved(at)[1]) for n, x in zip(self.saved, kept)]
        tensors = [*kept, *incoming]
        version, sizes = self._calls.get_or_make(key, lambda: self._version(tensors, scalars))
        # With gradients on, this pass is to be differentiated too.
        module = version and (version.plain if torch.is_grad_enabled() else version.fused)
        if module:
            return module.forward(*self._arguments(sizes, tensors))  # type: ignore[no-any-return]
        if torch.is_grad_enabled():
            raise RuntimeError("fuserope cannot differentiate the backward pass of this region")
        with own_autograd():
            return self._by_autograd(tensors, scalars)

    def _arguments(self, sizes: Sequence[Any], tensors: Gradients) -> list[Any]:
        known, incoming = dict(zip(self.saved, tensors)), tensors[len(self.saved) :]
        outputs = (known.get(self.count + number) for number in self.derivative.saveable)
        present = (gradient for gradient in incoming if gradient is not None)
        return [*sizes, *map(known.get, range(self.count)), *present, *outputs]

    def _by_autograd(self, tensors: Gradients, scalars: Sequence[Any]) -> Gradients:
        known: dict[int, Any] = dict(zip(self.saved, tensors))
        sizes = Hints(scalars[self.plan.numbers :])
        inputs = [
            known[n] if n in known else self._blank(n, sizes).zero_() for n in range(self.count)
        ]
        outputs = {slot - self.count: x for slot, x in known.items() if slot >= self.count}
        found = self.derivative.run([*inputs, *scalars], tensors[len(self.saved) :], outputs)[1]
        return [gradient for _, gradient in found]

    def _version(
        self, tensors: Gradients, scalars: Sequence[Any]
    ) -> tuple[_Version | None, list[int]]:
        sizes = [x for x in scalars if type(x) is int]
        incoming, symbolic = tensors[len(self.saved) :], bool(self.plan.symbols)
        patterns = [x if x is None else _pattern(x, sizes, symbolic) for x in incoming]
        floats = repr([x for x in scalars if type(x) is not int])
        versions = self._versions.setdefault((floats, *patterns), [])
        if not (version := next((v for v in versions if v.holds(sizes)), None)):
            room = sum(map(len, self._versions.values())) < MAX_VERSIONS
            if room or torch.is_grad_enabled():
                with own_autograd():
                    versions.append(version := self._derive(tensors, scalars, sizes, patterns))
        return version, sizes

    def _derive(
        self, tensors: Gradients, scalars: Sequence[Any], sizes: list[int], patterns: list[Any]
    ) -> _Version:
        retracer = Retracer(sizes)
        symbols = iter(retracer.sizes)
        traced = [next(symbols) if type(x) is int else x for x in scalars]
        at = Hints(traced[self.plan.numbers :])
        with retracer.mode:
            inputs = [self._blank(slot, at) for slot in range(self.count)]
            blanks = (self._blank(self.count + number, at) for number in self.derivative.outputs)
            incoming = [
                p if p is None else _with_strides(x, p, symbols) for x, p in zip(blanks, patterns)
            ]
        plain = None
        try:
            plain, _ = self.derivative.graph(retracer, [*inputs, *traced], incoming)
            fused = self.fuse(plain)
            problem = self._difference(fused, tensors, scalars, sizes)
        except Exception as error:
            problem = repr(error)
        if problem:
            log.info("a backward pass runs unfused: %s", problem)
        return _Version(retracer.validity(), plain, None if problem else fused)

    def _difference(
        self, module: fx.GraphModule, tensors: Gradients, scalars: Sequence[Any], sizes: list[int]
    ) -> str:
        present = [x for x in tensors if x is not None]

        def on_present(run: Callable[[Gradients], Gradients]) -> Run:
            def call(given: list[Tensor]) -> list[Tensor]:
                rest = iter(given)
                found = run([x if x is None else next(rest) for x in tensors])
                return [torch.empty(0) if x is None else x for x in found]

            return call

        absent = tuple(x is None for x in tensors)
        subject = module.code, id(self), repr(scalars), absent
        return verify(
            Conditions.now(subject, self.device, *present),
            on_present(lambda given: module.forward(*self._arguments(sizes, given))),
            on_present(lambda given: self._by_autograd(given, scalars)),
            partial(samples.noise_like, present),
            elements=0,
            persist=False,
        )


def _pattern(x: Tensor, sizes: list[int], symbolic: bool) -> _Strides:
    """A stride that follows from no other becomes a new symbol, which is added to `sizes`."""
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
