"""Decides where a library takes its uncompiled path, while Dynamo traces it.

Before:  mask = causal & padding; attention(q, repeat(k), repeat(v), mask)
After:   attention(q, k, v, is_causal=True, enable_gqa=True)      guarded by padding.all()
"""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from types import CodeType

from torch import fx

from fuserope.capture.guarded_values import evaluate_early
from fuserope.compat.frames import Frame
from fuserope.compat.library_paths import MASKS
from fuserope.compat.value_guards import GuardedValue
from fuserope.graph.source_lines import location, missed
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.remarks import Location, Missed, Reason

_DETAIL = "the library takes another path here than uncompiled, which can change the bits: {}"


class EagerPath:
    """Observes one frame; see `compat.library_paths.PathObserver`."""

    def __init__(self) -> None:
        self.banned: dict[CodeType, Missed] = {}
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self.asked: dict[CodeType, Location] = {}
        self.failure: tuple[CodeType, str] | None = None
        self.idle: list[fx.Node] = []

    def reports_not_tracing(self, frame: Frame) -> bool:
        if frame.code in self.banned:
            return False
        file = frame.code.co_filename
        self.asked[frame.code] = Location(
            file, frame.line, linecache.getline(file, frame.line).strip()
        )
        return True

    def branch(self, condition: fx.Node, frame: Frame, may_break: bool) -> GuardedValue | None:
        if frame.code not in self.asked:
            return None
        if seen := evaluate_early(condition):
            self.idle += seen.steps
        elif not may_break:
            self.failure = frame.code, "its branch needs a value from the middle of the graph"
            raise RuntimeError(f"fuserope gave up eager's path at {self.asked[frame.code]}")
        return seen

    def retry(self, cause: str) -> None:
        """The next attempt leaves the guilty function alone, or else all that have asked."""
        guilty, cause = (
            ([self.failure[0]], self.failure[1]) if self.failure else (self.asked, cause)
        )
        for code in guilty:
            advice = "Pass the mask in as an argument, or allow a graph break."
            self.banned[code] = Missed(
                self.asked[code], "", Reason.OTHER_PATH, "", _DETAIL.format(cause), advice
            )

    def finish(self, graph: fx.Graph) -> list[Missed]:
        """Erases what only a foreseen value needed."""
        if self.failure:  # Dynamo has turned the exception into a graph break.
            raise RuntimeError(f"fuserope gave up eager's path: {self.failure[1]}")
        for node in sorted({node for node in self.idle if node.graph is graph}, reverse=True):
            if not node.users and not _writes(node):
                graph.erase_node(node)
        return list(self.banned.values())


def _writes(node: fx.Node) -> bool:
    trace = Tracer().trace(node, Mode.current())
    return bool(trace and trace.writes)


def on_traced_masks(graph: fx.Graph, cause: str) -> Iterator[Missed]:
    """For a graph that was traced with the patch off."""
    files = tuple(f"{name.rpartition('.')[2]}.py" for name in MASKS)
    if node := next((n for n in graph.nodes if location(n).file.endswith(files)), None):
        advice = "Use `torch.compile` with `fuserope.capture` on, or pass a 4-dimensional mask."
        yield missed(node, Reason.OTHER_PATH, _DETAIL.format(cause), advice)
