"""The printed report. Equal layers are grouped, so that its length does not grow with depth."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from fuserope.ir.remarks import (
    Fused,
    Glued,
    Hoisted,
    Location,
    Missed,
    Outside,
    Remark,
    Replacement,
)
from fuserope.report.answers import Answer, Share
from fuserope.report.contents import Contents
from fuserope.report.measurements import FUSED
from fuserope.report.words import duration, file_and_line, first_three, place, plural, size

R = TypeVar("R", bound=Remark)

WIDTH = 100
FORMULA_LINES = 4
RELATED_LINES = 4
TABLE_LINES = 5
ANSWER_DETAILS = 3
NO_GRAPH = (
    "No graph reached fuserope. A function compiles on its first call only, and Dynamo skips one "
    "that has no tensor operation or that it has given up on (torch.compiler.reset() clears that)."
)
NO_ROPE = "Nothing in these graphs looks like RoPE."

_OP_PREFIX = re.compile(r"^\w+::(_scaled_dot_product_)?")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Group(Generic[R]):
    """Records that differ only in their layer."""

    records: tuple[R, ...]

    @property
    def first(self) -> R:
        return self.records[0]

    @property
    def times(self) -> str:
        return f" ×{len(self.records)}" if len(self.records) > 1 else ""

    @property
    def modules(self) -> str:
        """The records' modules, merged as in `blocks.{0-18}.attn, last.attn`."""
        families: dict[str, list[str]] = {}
        for path in dict.fromkeys(record.module for record in self.records):
            families.setdefault(_INDEX.sub("{}", path), []).append(path)
        return first_three([_merge_paths(paths) for paths in families.values() if paths != [""]])


class Table(NamedTuple):
    title: str
    rows: Sequence[Sequence[str]]


def grouped(records: Iterable[R]) -> list[Group[R]]:
    groups: dict[Hashable, list[R]] = {}
    for record in records:
        groups.setdefault(_group_key(record), []).append(record)
    return [Group(tuple(members)) for members in groups.values()]


def _group_key(record: Remark) -> Hashable:
    if isinstance(record, Replacement):
        return record.location, record.layout, record.norm, record.formula
    if isinstance(record, Missed):
        # A detail may name nodes, and Dynamo numbers those through the layers.
        return record.location, record.reason, re.sub(r"_\d+\b", "", record.detail)
    return record.location, record.op if isinstance(record, Outside) else record.what


def _merge_paths(paths: list[str]) -> str:
    columns = zip(*(path.split(".") for path in paths))
    return ".".join(
        column[0] if len(set(column)) == 1 else f"{{{_ranges(map(int, column))}}}"
        for column in columns
    )


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(parts if len(parts) <= 4 else [*parts[:2], "…", parts[-1]])


def counts(remarks: Sequence[Remark]) -> str:
    kinds = {"fused": Replacement, "missed": Missed, "hoisted": Hoisted}
    return ", ".join(
        f"{sum(isinstance(remark, kind) for remark in remarks)} {name}"
        for name, kind in kinds.items()
    )


def headline(contents: Contents) -> str:
    return f"fuserope: {counts(contents.remarks)} in {plural(len(contents.graphs), 'graph')}"


def notes(contents: Contents) -> list[str]:
    """Hints at why less was fused than one might expect."""
    remarks, graphs = contents.remarks, contents.graphs
    mentioned = any(not isinstance(remark, Outside) for remark in remarks)
    found = [] if mentioned else [NO_ROPE if graphs else NO_GRAPH]
    named = {remark.location for remark in remarks if isinstance(remark, Missed)}
    breaks = (graph.broken_at for graph in graphs if graph.broken_at not in named)
    if places := [place(location) for location in dict.fromkeys(breaks) if location]:
        found.append(
            f"Nothing is fused across a graph break. Dynamo broke at {first_three(places)}."
        )
    return found


def title(record: Remark) -> str:
    if isinstance(record, Replacement):
        return "; ".join(filter(None, (record.layout, record.norm)))
    if isinstance(record, Outside):
        return record.op
    return str(record.reason) if isinstance(record, Missed) else record.what


def facts(group: Group[R]) -> list[tuple[str, str]]:
    """The labelled rows that follow a group's title and place."""
    record: Remark = group.first
    rows = [("in", group.modules)]
    if isinstance(record, Replacement):
        rows.append(("runs", record.formula))
    elif isinstance(record, Missed):
        node = f" (node {record.node})" if record.node else ""
        rows += [("why", record.detail + node), ("fix", record.advice)]
    else:
        removed = sum(r.removed for r in group.records if isinstance(r, Hoisted))
        rows.append(("saves", f"{removed} {'copy' if removed == 1 else 'copies'}"))
    return [(label, text) for label, text in rows if text]


def related(group: Group[R]) -> list[Location]:
    """The last few source lines that take part in a miss."""
    misses = [record for record in group.records if isinstance(record, Missed)]
    return list(dict.fromkeys(line for miss in misses for line in miss.related))[-RELATED_LINES:]


def ordered(remarks: Sequence[Remark], *kinds: type) -> list[Group[Remark]]:
    """The groups of these kinds of remark, in the order of `kinds`."""
    chosen = (remark for remark in remarks if isinstance(remark, kinds))
    return sorted(grouped(chosen), key=lambda group: kinds.index(type(group.first)))


def paragraph(group: Group[R]) -> str:
    record = group.first
    lines = _wrap(f"{type(record).__name__.lower()}{group.times}: ", title(record), "  ")
    lines.append(f"  at    {place(record.location)}")
    if record.location.code:
        lines.append(f"        {record.location.code}")
    for index, line in enumerate(related(group)):
        where = f"line {line.line}" if line.file == record.location.file else place(line)
        lines.append(f"  {'' if index else 'with':<6}{where}: {line.code}")
    for label, text in facts(group):
        wrapped = _wrap(f"  {label:<6}", text, " " * 8)
        if label == "runs" and len(wrapped) > FORMULA_LINES:
            wrapped[FORMULA_LINES - 1 :] = [" " * 8 + "… (in full: report.fused[i].formula)"]
        lines += wrapped
    return "\n".join(lines)


def glue_table(contents: Contents) -> Table:
    """One row for each group of glue regions, the costliest first."""
    groups = grouped(remark for remark in contents.remarks if isinstance(remark, Glued))
    costs = sorted(((contents.cost(g.records), g) for g in groups), key=lambda pair: -pair[0])
    rows = [
        (
            f"×{len(group.records)}",
            contents.spelled(cost),
            file_and_line(group.first.location),
            group.first.norm or group.first.formula,
        )
        for cost, group in costs
    ]
    return Table(f"glue: {sum(len(group.records) for group in groups)} fused", rows)


def time_table(shares: Sequence[Share]) -> Table:
    rows = [(x.kind, duration(x.compiled), eager_time(x), costliest_ops(x)) for x in shares]
    return Table("where the time goes, in one call under the profiler:", rows)


def eager_time(share: Share) -> str:
    return f"eager {duration(share.eager)}" * bool(share.eager)


def costliest_ops(share: Share) -> str:
    if share.kind == FUSED:  # their names say nothing
        return plural(sum(x.count for x in share.ops), "call")
    return first_three([f"{_OP_PREFIX.sub('', x.op)} ×{x.count}" for x in share.ops])


def outside_table(remarks: Sequence[Remark]) -> Table:
    groups = grouped(remark for remark in remarks if isinstance(remark, Outside))
    sums = [
        (sum(r.bytes for r in g.records), sum(r.count for r in g.records), g.first) for g in groups
    ]
    sums.sort(key=lambda row: -row[0])
    rows = [
        (f"×{count}", size(moved), file_and_line(first.location), first.op, first.why)
        for moved, count, first in sums
    ]
    moved, count = sum(row[0] for row in sums), sum(row[1] for row in sums)
    return Table(f"outside any region: {plural(count, 'op')}, {size(moved)}", rows)


def _printed(table: Table, attribute: str) -> list[str]:
    """The first rows of a table as one paragraph, or no paragraph if it is empty."""
    shown = table.rows[:TABLE_LINES]
    widths = [max(map(len, column)) for column in zip(*shown)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]
    lines = [line if len(line) <= WIDTH else line[: WIDTH - 1] + "…" for line in lines]
    if hidden := len(table.rows) - len(shown):
        lines.append(f"  … and {hidden} more, in report.{attribute}")
    return ["\n".join([table.title, *lines])] if lines else []


def _answer(answer: Answer) -> list[str]:
    details = list(answer.details[1:])
    if (hidden := len(details) - ANSWER_DETAILS) > 0:
        details[ANSWER_DETAILS:] = [f"… and {hidden} more, on the page that report.save() writes"]
    first = ": ".join([answer.summary, *answer.details[:1]])
    lines = _wrap(f"  {answer.label:<10}", first, " " * 14)
    return lines + [line for detail in details for line in _wrap(" " * 12, detail, " " * 14)]


def summary(contents: Contents) -> str:
    """The whole printed report. Misses come late, where a terminal leaves them in view."""
    remarks = contents.remarks
    head = [headline(contents), *(line for answer in contents.answers for line in _answer(answer))]
    body = _printed(time_table(contents.shares), "comparison")
    body += [paragraph(group) for group in ordered(remarks, Fused, Hoisted)]
    body += _printed(glue_table(contents), "glue")
    body += [paragraph(group) for group in ordered(remarks, Missed)]
    body += ["\n".join(_wrap("", note, "")) for note in notes(contents)]
    body += _printed(outside_table(remarks), "outside")
    return "\n\n".join(["\n".join(head), *body])


def _wrap(prefix: str, text: str, indent: str) -> list[str]:
    lines: list[str] = []
    for line in text.splitlines() or [""]:
        lines += textwrap.wrap(
            line,
            WIDTH,
            initial_indent=indent if lines else prefix,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return lines or [prefix]
