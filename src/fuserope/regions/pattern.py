"""The interface between what is recognised and what is shared.

A pattern finds seeds, and puts the result into words. Everything else has a default here, or
happens in `passes/fuse.py`: growth, placement, the check against eager, the op and the remarks.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

import sympy
from torch import fx

from fuserope.graph.examples import example
from fuserope.graph.node_info import BEYOND_ARITHMETIC, GraphInfo
from fuserope.graph.operands import free_symbols
from fuserope.graph.rules.table import Kind
from fuserope.graph.source_lines import missed
from fuserope.ir.remarks import Fused, Glued, Reason, Remark
from fuserope.regions.extraction import Extraction, translate
from fuserope.regions.growth import grow
from fuserope.regions.placement import place
from fuserope.regions.region import Placement, Refusal, Region, Seed

_ADVICE = {
    Reason.UNSUPPORTED_OP: "Move this op out of the {noun}.",
    Reason.UNSUPPORTED_TENSOR: "Use plain float tensors, with a fixed number of channels.",
    Reason.UNSUPPORTED_INDEXING: "Spell this step with slices, cat, stack, flip or roll.",
    Reason.MUTATION: "Do this write before the {noun} or after it, or make it out of place.",
    Reason.INTERMEDIATE_USED: "Use this value after the {noun}, or compute it separately.",
    Reason.NO_KERNELS: "Run on the CPU, or on a CUDA or ROCm device with Triton installed.",
    Reason.GRADIENT_DIFFERS: "Move this out of the {noun}, or compute it separately.",
    Reason.KERNEL_FAILED: "Check that Triton works on this device; if it does, report a bug.",
    Reason.INTERNAL_ERROR: "Report this as a bug. The `fuserope` logger has a traceback at DEBUG.",
    Reason.MISMATCH: "Report this as a fuserope bug, with the torch version and the device.",
}


def advice_on(reason: Reason, noun: str, special: Mapping[Reason, str]) -> str:
    return special.get(reason) or _ADVICE[reason].format(noun=noun)


class Words(NamedTuple):
    """The fields of a `Fused` remark that only the pattern can fill in."""

    layout: str
    norm: str
    formula: str


class Pattern(ABC):
    """An instance serves one graph, which changes between calls as regions are replaced."""

    kind: ClassVar[str]
    """The names of its ops begin with this."""
    noun: ClassVar[str] = "region"
    advice: ClassVar[Mapping[Reason, str]] = {}
    """For the reasons on which it has more to say than the default."""
    max_seeds: ClassVar[int] = 1
    """How many independent seeds may share a launch."""
    takes_norms: ClassVar[bool] = False
    """Whether a norm that stays beside one of its calls deserves a remark."""

    remark: ClassVar[type[Fused | Glued]] = Fused
    excluded: ClassVar[Kind] = BEYOND_ARITHMETIC
    """The kinds of op that its regions never hold."""
    calls_aten: ClassVar[bool] = True
    """Whether its op may call ATen for a step that no kernel does exactly, or must leave it out."""
    waiting: ClassVar[bool] = True
    """Whether users of its results move to after its last node; see `place`."""

    def __init__(self, info: GraphInfo, remarks: list[Remark]) -> None:
        self.info, self.flow = info.excluding(self.excluded), info.flow
        self.remarks = remarks

    @abstractmethod
    def seeds(self) -> Iterable[Seed]:
        """Find the pattern's seeds, in the graph's order."""

    @abstractmethod
    def describe(self, found: Extraction) -> Words: ...

    def again(self, seed: Seed) -> Seed | None:
        """The seed in the graph as it is now, if an earlier replacement has touched its nodes."""
        return seed if all(node in self.flow.facts for node in (seed.source, *seed.core)) else None

    def region(self, seeds: Sequence[Seed], barred: Container[fx.Node]) -> Region:
        """The cores, and the nodes around them that are worth taking in and not `barred`."""
        nodes, borrowed = grow(self.info, seeds, barred)
        return Region(self.noun, tuple(seeds), tuple(sorted(nodes)), frozenset(borrowed))

    def pinned(self, region: Region, placement: Placement) -> set[sympy.Symbol]:
        """The sizes that a kernel needs as numbers. Tokens and batches stay symbolic."""
        kinds = {node: self.info.of(node).kind for node in region.nodes}
        reductions = (
            n for n, kind in kinds.items() if kind & (Kind.REDUCE | Kind.GLUE) == Kind.REDUCE
        )
        rows = (example(self.info.sources(node)[0]) for node in reductions)
        return {symbol for x in rows for symbol in free_symbols(*x.shape[-1:])}

    def extract(self, seeds: Sequence[Seed], barred: Container[fx.Node]) -> Extraction:
        """Grow, place and translate a region. Raises `Refusal` to have a node dropped."""
        region = self.region(seeds, barred)
        placement = place(self.info, region, waiting=self.waiting)
        found = translate(self.flow, region, placement, self.pinned(region, placement))
        return replace(found, plan=replace(found.plan, kind=self.kind))

    def adjust(self, found: Extraction) -> Extraction | None:
        """The last word on a legal region. None leaves its nodes alone."""
        return found

    def refused(self, seed: Seed, refusal: Refusal) -> Sequence[Seed]:
        """Called if the core cannot be fused. Returns the seeds to try instead."""
        advice = refusal.advice or advice_on(refusal.reason, self.noun, self.advice)
        self.remarks.append(missed(refusal.culprit, refusal.reason, str(refusal), advice))
        return ()
