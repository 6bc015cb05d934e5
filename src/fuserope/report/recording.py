"""Carries each compiled graph to the open reports, the log and torch's structured trace."""

from __future__ import annotations

import linecache
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import fx

from fuserope.compat.logs import (
    Attempt,
    Attempts,
    compile_id,
    compiling,
    ending_break,
    trace_artifact,
    tracing,
)
from fuserope.ir.remarks import Location, Missed, Reason, Remark, Replacement
from fuserope.report import text
from fuserope.report.contents import Contents
from fuserope.report.graphs import Graph, Listing, listing
from fuserope.report.measurements import Compile
from fuserope.report.report import Report
from fuserope.report.strict import enforce
from fuserope.report.words import place

log = logging.getLogger("fuserope")


class _Recorder:
    """With a `thread`, it records one fresh compile, which earlier ones do not concern."""

    def __init__(self, thread: int | None) -> None:
        self.report, self.thread, self.attempts = Report(), thread, Attempts()
        self.begun: set[str] = set()
        self.ended: set[str] = set()
        """The ids of the compiles with our backend, which `torch.compiler.reset` uses again."""
        self.latest: dict[str, Attempt] = {}
        """The latest of those for each function, by the first half of its id."""

    def update(self) -> None:
        """Take in what Dynamo has noted of the compiles that have ended."""
        with _LOCK:
            for attempt in self.attempts.new():
                miss = attempt.loop_break and _graph_break(*attempt.loop_break)
                if miss and miss not in self.report.missed:
                    self.report.missed.append(miss)
                self._add_compile(attempt)

    def _add_compile(self, attempt: Attempt) -> None:
        function = attempt.id.partition("/")[0]
        if attempt.id in self.begun:
            self.begun.remove(attempt.id)
            self.ended.add(attempt.id)
            self.latest[function] = attempt
        elif not (attempt.hit_limit and function in self.latest):
            return
        named = self.latest[function]  # at its limit, Dynamo does not note the name
        why = attempt.failed_guard * (self.thread is None or attempt.earlier in self.ended)
        where = Location(named.file, named.line)
        self.report._compiles.append(
            Compile(named.name, where, attempt.seconds, why, attempt.hit_limit)
        )


_recorders: list[_Recorder] = []
_LOCK = threading.RLock()


@contextmanager
def recording(*, this_thread_only: bool) -> Iterator[Report]:
    recorder = _Recorder(threading.get_ident() if this_thread_only else None)
    with _LOCK:
        _recorders.append(recorder)
    recorder.report._update = recorder.update
    try:
        yield recorder.report
    finally:
        with _LOCK:
            _recorders.remove(recorder)
        recorder.report._update = None
        recorder.update()


def note_compile() -> None:
    """Tell the open reports that Dynamo begins to compile a function for our backend."""
    with _LOCK:
        for recorder in _listening():
            recorder.update()
            recorder.begun.add(compile_id())


def wants_graphs() -> bool:
    """Whether a report or a trace is open. Only then is a graph listed, which takes time."""
    return bool(_recorders) or tracing()


@contextmanager
def reported(module: fx.GraphModule, remarks: Sequence[Remark], strict: bool) -> Iterator[None]:
    """Publish what the block does to `module`, with the `remarks` that it leaves."""
    before = listing(module) if wants_graphs() else {}
    yield
    _publish(module, remarks, before)
    if strict:
        enforce(remarks)


def _publish(module: fx.GraphModule, remarks: Sequence[Remark], before: Listing) -> None:
    """Log the remarks. With a listing, add the graph to the open reports and the trace too."""
    name = compiling()
    if log.isEnabledFor(logging.INFO):
        misses = text.grouped(remark for remark in remarks if isinstance(remark, Missed))
        places = "".join(f"; {g.first.reason} at {place(g.first.location)}" for g in misses)
        log.info("%s: %s%s", name, text.counts(remarks), places)
    if not before:
        return
    end = ending_break(module)
    broken_at = Location(end.filename, end.lineno or 0, end.line or "") if end else None
    graph = Graph(name, broken_at, tuple(remarks), before, listing(module))
    with _LOCK:
        for recorder in _listening():
            recorder.report._add(graph)
    if tracing():
        trace_artifact("fuserope_report", text.summary(Contents(remarks, [graph])))
        trace_artifact("fuserope_graph_before", graph.before)
        trace_artifact("fuserope_graph_after", graph.after)
        kernels = {r.op: r.kernel_source for r in remarks if isinstance(r, Replacement)}
        for op, source in kernels.items():
            trace_artifact(f"fuserope_kernel_{op}", source)


def publish_late(miss: Missed) -> None:
    """Warn of a miss that shows only at run time, and add it to the open reports."""
    warnings.warn(f"fuserope: {miss.detail}", RuntimeWarning, stacklevel=1)
    publish_miss(miss)


def publish_miss(miss: Missed) -> None:
    """Log a miss that belongs to no graph, and add it to the open reports."""
    log.info("%s at %s: %s", miss.reason, place(miss.location), miss.detail)
    with _LOCK:
        for recorder in _listening():
            if miss not in recorder.report.missed:
                recorder.report.missed.append(miss)


def count_call(location: Location, why_not: str | None) -> None:
    """Add one call of a compiled graph to the open reports.

    `why_not` is None if it replayed a CUDA graph, and else the reason, as a short clause.
    """
    if _recorders:
        with _LOCK:
            for recorder in _listening():
                recorder.report.calls[location, why_not] += 1


def _listening() -> list[_Recorder]:
    return [r for r in _recorders if r.thread in (None, threading.get_ident())]


def _graph_break(file: str, line: int, cause: str) -> Missed:
    where = Location(file, line, linecache.getline(file, line).strip())
    detail = (
        f"Dynamo breaks the graph here ({cause}), inside a loop. The function with the loop "
        "runs uncompiled; what it calls is compiled in pieces, with nothing hoisted out of them."
    )
    advice = "Move this out of the loop, or express it in tensor operations."
    return Missed(where, "", Reason.GRAPH_BREAK, "", detail, advice)
