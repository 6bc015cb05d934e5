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

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import ClassVar

from torch import fx

from fuserope.ir.decode import CAUSAL_CONV, GATED_DELTA
from fuserope.ir.remarks import Reason
from fuserope.patterns.decode.describe import describe
from fuserope.patterns.decode.drafts import extract_step
from fuserope.patterns.decode.growth import StepGrowth
from fuserope.patterns.decode.memory import Memories
from fuserope.patterns.decode.seeds import StepSeed, find_seed
from fuserope.regions.extraction import Extraction
from fuserope.regions.pattern import Pattern, Words
from fuserope.regions.region import Refusal, Seed


class DecodeStep(Pattern):
    noun = "step"
    advice: ClassVar[Mapping[Reason, str]] = {
        Reason.UNSUPPORTED_INDEXING: "Keep the batch outermost in every tensor of the step.",
        Reason.UNSUPPORTED_TENSOR: "Use float32, bfloat16 or float16.",
        Reason.NEEDS_GRADIENT: "Decode under `torch.no_grad()` or `torch.inference_mode()`.",
        Reason.TOO_LARGE: "Use smaller heads.",
    }

    def seeds(self) -> Iterable[Seed]:
        self._judged: set[fx.Node] = set()  # a step of several tokens has several seeds
        memories = Memories(self.flow)
        hearts = (node for node in self.flow.graph.nodes if self._proven(memories, node))
        return [Seed((node,), node, frozenset([node])) for node in hearts]

    def extract(
        self, seeds: Sequence[Seed], barred: Container[fx.Node], dropped: dict[fx.Node, Refusal]
    ) -> Extraction | None:
        """A step grows in its own IR."""
        if not (seed := self._proven(Memories(self.flow), seeds[0].source)):
            return None
        found = extract_step(self.info, seed, dropped)
        is_new = not self._judged.issuperset(found.region.nodes)
        self._judged.update(found.region.nodes)
        return found if is_new else None

    def describe(self, found: Extraction) -> Words:
        return describe(found.plan)

    def _proven(self, memories: Memories, node: fx.Node) -> StepSeed | None:
        return find_seed(memories, node, self.kind)


class CausalConv(DecodeStep):
    kind = CAUSAL_CONV


class GatedDelta(DecodeStep):
    kind = GATED_DELTA

    def _proven(self, memories: Memories, node: fx.Node) -> StepSeed | None:
        """An outer product that never meets the old state only looks like a step."""
        if not (seed := super()._proven(memories, node)):
            return None
        growth = StepGrowth(seed)
        return super()._proven(memories, node) if growth.updates_state(growth.goals()) else None
