"""The four answers with which a report opens: bits, speed, CUDA graphs and compiles."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fuserope.ir.remarks import Location, Missed, Reason
from fuserope.report.measurements import FUSED, Comparison, Compile, Cost, OpTime
from fuserope.report.words import duration, file_and_line, first_three, plural, size

Calls = Mapping[tuple[Location, str | None], int]


class Answer(NamedTuple):
    label: str
    summary: str
    good: bool | None = None
    details: Sequence[str] = ()
    """The most important first."""


class Share(NamedTuple):
    """The time of one kind of op."""

    kind: str
    compiled: float
    eager: float
    ops: Sequence[OpTime]
    """Those of the compiled model, the costliest first."""


def output(comparison: Comparison | None) -> Answer:
    if not comparison:
        return Answer("output", "not compared", None, ["explain(model, compare=True) does that"])
    if not (difference := comparison.difference):
        count = plural(comparison.tensors, "tensor")
        count += f", with {plural(comparison.gradients, 'gradient')}" * bool(comparison.gradients)
        detail = f"eager's bits in the results, the inputs and the state ({count})"
        return Answer("output", "exact", True, [detail])
    details = list(filter(None, (difference.what, difference.where, comparison.advice)))
    if comparison.eager_repeats:
        return Answer("output", "NOT exact", False, details)
    return Answer("output", "eager does not repeat itself", False, details)


def speed(comparison: Comparison | None) -> Answer:
    if not comparison:
        return Answer("speed", "not measured", None, ["compare=True does that too"])
    ours, eager = comparison.compiled, comparison.eager
    ratio = eager.seconds / ours.seconds
    details = [
        f"{duration(ours.seconds)} against {duration(eager.seconds)}, on {comparison.device}",
        f"peak memory {size(ours.peak_bytes)} against {size(eager.peak_bytes)}",
    ]
    if comparison.device == "cpu" and ratio < 1 and _total(ours, FUSED):
        details.append("on the CPU, a small region runs as PyTorch ops until it is called often")
    return Answer("speed", f"{ratio:.2f}× as fast as eager", ratio >= 1, details)


def shares(comparison: Comparison | None) -> list[Share]:
    """Where the time goes, the costliest first."""
    if not comparison:
        return []
    sides = ours, eager = comparison.compiled, comparison.eager
    rows = [
        Share(
            kind, _total(ours, kind), _total(eager, kind), [x for x in ours.ops if x.kind == kind]
        )
        for kind in dict.fromkeys(op.kind for side in sides for op in side.ops)
    ]
    # On the CPU the profiler slows the ops themselves. On a GPU it may be denied the kernels.
    if comparison.device.startswith("cuda") and ours.ops and eager.ops:
        idle = [max(side.seconds - sum(op.seconds for op in side.ops), 0) for side in sides]
        rows.append(Share("idle GPU", idle[0], idle[1], ()))
    return sorted(rows, key=lambda row: -row.compiled)


def _total(cost: Cost, kind: str) -> float:
    return sum(op.seconds for op in cost.ops if op.kind == kind)


def replays(calls: Calls, missed: Iterable[Missed]) -> Answer:
    reasons = Counter[str | None]()
    for (_, why_not), count in calls.items():
        reasons[why_not] += count
    total, replayed = reasons.total(), reasons.pop(None, 0)
    several = len({place for place, _ in calls}) > 1
    details = []
    for why_not, count in reasons.most_common():
        places = [file_and_line(place) for place, reason in calls if reason == why_not]
        where = f" ({first_three(places)})" * several
        details.append(f"{count} did not, because {why_not}{where}")
    refused = [miss for miss in missed if miss.reason == Reason.NO_CUDA_GRAPH]
    details += dict.fromkeys(f"{file_and_line(miss.location)}: {miss.detail}" for miss in refused)
    if total:
        summary = f"{replayed} of {plural(total, 'call')} replayed a CUDA graph"
        return Answer("replays", summary, True if 2 * replayed > total else None, details)
    if refused:
        return Answer("replays", "no call replayed a CUDA graph", False, details)
    hint = 'fuserope records CUDA graphs on a GPU, with mode="reduce-overhead"'
    return Answer("replays", "none", None, [hint])


def compiles(records: Sequence[Compile]) -> Answer:
    done = [record for record in records if not record.gave_up]
    if not done:
        return Answer("compiles", "none")
    again = [record for record in done if record.why]
    took = f"{plural(len(again), 'recompile')} took {_time(again)}"
    details = [took if again else "no recompile"]
    groups: dict[tuple[Location, str, bool], list[Compile]] = {}
    for record in records:
        if record.why or record.gave_up:  # guards that differ only in numbers are one cause
            key = record.location, re.sub(r"\d+", "", record.why), record.gave_up
            groups.setdefault(key, []).append(record)
    ranked = sorted(groups.values(), key=lambda g: (not g[0].gave_up, -sum(x.seconds for x in g)))
    details += map(_recompile, ranked)
    good = False if len(done) < len(records) else None
    return Answer("compiles", f"{len(done)} in {_time(done)}", good, details)


def _recompile(group: Sequence[Compile]) -> str:
    first = group[0]
    name = f"{first.name} at {file_and_line(first.location)}"
    why = f". Failed guard: {first.why}" * bool(first.why)
    if first.gave_up:
        return f"{name} hit Dynamo's recompile limit, and ran uncompiled{why}"
    return f"{name}{f' ×{len(group)}' * (len(group) > 1)}, {_time(group)}{why}"


def _time(records: Iterable[Compile]) -> str:
    return duration(sum(record.seconds for record in records))
