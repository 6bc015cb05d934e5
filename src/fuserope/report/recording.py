"""Carries each compiled graph to the open reports, the log and torch's structured trace."""

from __future__ import annotations

import itertools
import linecache
import logging
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import fx

from fuserope.compat.logs import (
    LoopBreaks,
    compiling,
    ending_break,
    trace_artifact,
    tracing,
)
from fuserope.ir.remarks import Location, Missed, Reason, Remark, Replacement
from fuserope.report import text
from fuserope.report.graphs import Graph, Listing, listing
from fuserope.report.report import Report
from fuserope.report.strict import enforce

log = logging.getLogger("fuserope")


class _Recorder:
    def __init__(self, thread: int | None) -> None:
        self.report, self.thread, self.breaks = Report(), thread, LoopBreaks()

    def take_breaks(self) -> None:
        for miss in itertools.starmap(_graph_break, self.breaks.new()):
            if miss not in self.report.missed:
                self.report.missed.append(miss)


_recorders: list[_Recorder] = []
_LOCK = threading.Lock()


@contextmanager
def recording(*, this_thread_only: bool) -> Iterator[Report]:
    recorder = _Recorder(threading.get_ident() if this_thread_only else None)
    with _LOCK:
        _recorders.append(recorder)
    try:
        yield recorder.report
    finally:
        with _LOCK:
            _recorders.remove(recorder)
            recorder.take_breaks()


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
        places = "".join(f"; {g.first.reason} at {text.place(g.first.location)}" for g in misses)
        log.info("%s: %s%s", name, text.counts(remarks), places)
    if not before:
        return
    end = ending_break(module)
    broken_at = Location(end.filename, end.lineno or 0, end.line or "") if end else None
    graph = Graph(name, broken_at, tuple(remarks), before, listing(module))
    with _LOCK:
        for recorder in _listening():
            recorder.take_breaks()
            recorder.report._add(graph)
    if tracing():
        trace_artifact("fuserope_report", text.summary(remarks, [graph]))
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
    log.info("%s at %s: %s", miss.reason, text.place(miss.location), miss.detail)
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
    place = Location(file, line, linecache.getline(file, line).strip())
    detail = (
        f"Dynamo breaks the graph here ({cause}), inside a loop. The function with the loop "
        "runs uncompiled; what it calls is compiled in pieces, with nothing hoisted out of them."
    )
    advice = "Move this out of the loop, or express it in tensor operations."
    return Missed(place, "", Reason.GRAPH_BREAK, "", detail, advice)
