"""The decode steps of a linear-attention layer. Each becomes one op that updates its state.

window = cat([state, x], -1)
state.copy_(window[..., 1:])                    ->  y = causal_conv_step(state, x, w, bias)
y = silu(conv1d(window, w, bias, groups=C))

new = state * g.exp()
new = new + k * (v - (new * k).sum(-2)) * beta  ->  y = gated_delta_step(state, g, k, v, ...)
state.copy_(new)
y = (new * q).sum(-2)
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import sympy
import torch
from torch import fx

from fuserope.graph.examples import example, tensors_of
from fuserope.graph.node_info import numel
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import Kind
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import is_unpacking, tensor_arguments
from fuserope.ir.plan import CAUSAL_CONV, GATED_DELTA, MAX_KEYS
from fuserope.ir.remarks import Reason
from fuserope.patterns.decode import seeds as proofs
from fuserope.patterns.decode.alias_roots import AliasRoots
from fuserope.patterns.decode.growth import MAX_TOKENS, grow
from fuserope.regions import words
from fuserope.regions.extraction import Extraction
from fuserope.regions.growth import gathers
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Placement, Refusal, Region, Seed

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.bool, torch.int32, torch.int64


class DecodeStep(Pattern):
    noun, excluded, waiting = "step", Kind.INTEGER | Kind.GLUE, False
    advice: ClassVar[Mapping[Reason, str]] = {
        Reason.UNSUPPORTED_TENSOR: "Use float32, bfloat16 or float16, and fixed head sizes.",
        Reason.NEEDS_GRADIENT: "Decode under `torch.no_grad()` or `torch.inference_mode()`.",
        Reason.TOO_LARGE: "Use smaller heads.",
    }
    seed_at: Callable[[AliasRoots, fx.Node], Seed | None]
    """Proves that a node is the key op of a step: its outer product, or its sum over a window."""

    @abstractmethod
    def title(self, seed: Seed) -> str: ...

    @property
    def alias_roots(self) -> AliasRoots:
        return AliasRoots(self.info)

    def _seeds_at(self, nodes: Iterable[fx.Node]) -> Iterator[Seed]:
        present = (node for node in nodes if node in self.flow.facts)
        return filter(None, (self.seed_at(self.alias_roots, node) for node in present))

    def seeds(self) -> Iterable[Seed]:
        """The steps, with empty cores: a step may take in the further tokens of its state."""
        found = list(self._seeds_at(self.flow.graph.nodes))
        self._key_ops = [seed.ends[0] for seed in found]
        return [replace(seed, core=frozenset()) for seed in found]

    def again(self, seed: Seed) -> Seed | None:
        return next(self._seeds_at(x for x in self._key_ops if x is seed.ends[0]), None)

    def _later(self, seed: Seed) -> list[Seed]:
        """The further tokens of its state, and the step after them."""
        later = [x for x in self._key_ops if x in self.flow.facts and x > seed.ends[0]]
        found: list[Seed] = []
        for other in self._seeds_at(later[:MAX_TOKENS]):
            found.append(other)
            if other.source is not seed.source:
                break
        return found

    def region(self, seeds: Sequence[Seed], barred: Container[fx.Node]) -> Region:
        (seed,) = seeds
        for node in sorted(seed.core):
            if refusal := self._refusal(node, seed.ends[0]):
                raise refusal

        def eligible(node: fx.Node) -> bool:
            about = self.info.of(node)
            if about.problem or is_unpacking(node) or gathers(about.ops):
                return False
            alike = self.flow.same_grad_mode(node, seed.ends[0])
            several = isinstance(example(node), tuple | list)
            return alike and not (several or node in barred or self._refusal(node, node))

        work = grow(self.alias_roots, seed, self._later(seed), eligible)
        nodes, aliases = self.alias_roots.linked(work, barred)
        return Region(self.noun, tuple(seeds), tuple(nodes), aliases=aliases)

    def _refusal(self, node: fx.Node, culprit: fx.Node) -> Refusal | None:
        if self.flow.is_tracked(node):
            why = "the decode step needs a gradient, and its kernel has no backward pass"
            return Refusal(Reason.NEEDS_GRADIENT, why, culprit)
        tensors = tensors_of(node, *tensor_arguments(node))
        if other := next((x.dtype for x in tensors if x.dtype not in _DTYPES), None):
            return Refusal(Reason.UNSUPPORTED_TENSOR, f"the step uses {other}", culprit)
        return None

    def refused(self, seed: Seed, refusal: Refusal) -> Sequence[Seed]:
        """Report the miss, and drop the further tokens, which would be refused likewise."""
        same = {other.ends[0] for other in self._later(seed) if other.source is seed.source}
        self._key_ops = [node for node in self._key_ops if node not in same]
        return super().refused(seed, refusal)

    def pinned(self, region: Region, placement: Placement) -> set[sympy.Symbol]:
        """Pin all sizes but the batch."""
        nodes = (x for n in self.info.working(region.nodes) for x in (n, *self.info.sources(n)))
        return free_symbols(*(size for x in tensors_of(*nodes) for size in x.shape[1:]))

    def describe(self, found: Extraction) -> Words:
        layout = self.title(found.region.seeds[0])
        layout += ", state updated in place" if found.plan.writes else ""
        working = self.info.working(found.region.nodes)
        norms = (name for name in words.norms(found).split(", ") if not name.startswith("sum"))
        return Words(layout, ", ".join(norms), ", ".join(map(target_name, working)))


class CausalConv(DecodeStep):
    kind, seed_at = CAUSAL_CONV, staticmethod(proofs.causal_conv)

    def title(self, seed: Seed) -> str:
        sizes = concrete(example(seed.ends[0]).shape)
        return f"causal convolution step, {max(sizes[1:], default=1)} channels"


class GatedDelta(DecodeStep):
    kind, seed_at = GATED_DELTA, staticmethod(proofs.gated_delta)

    def title(self, seed: Seed) -> str:
        shape, keys = [1, *concrete(example(seed.ends[0]).shape)], _keys(seed)
        return f"gated delta step, {shape[-3]} heads of {keys}×{shape[-2] * shape[-1] // keys}"

    def region(self, seeds: Sequence[Seed], barred: Container[fx.Node]) -> Region:
        if (keys := _keys(seeds[0])) > MAX_KEYS:
            why = f"keys have {keys} channels, and at most {MAX_KEYS} fit"
            raise Refusal(Reason.TOO_LARGE, why, seeds[0].ends[0])
        return super().region(seeds, barred)


def _keys(seed: Seed) -> int:
    outer_product, state_read = seed.ends
    return numel(outer_product) // numel(state_read)
