"""The report as HTML, with no script and nothing to fetch. All text passes through `escape`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape

from fuserope.ir.remarks import Fused, Glued, Hoisted, Location, Missed, Remark, Replacement
from fuserope.report import text
from fuserope.report.answers import Answer
from fuserope.report.contents import Contents
from fuserope.report.graphs import Graph
from fuserope.report.measurements import OpTime
from fuserope.report.picture import picture
from fuserope.report.words import duration, file_and_line, place

HEAD = '<!DOCTYPE html>\n<html lang="en">\n<meta name="generator" content="fuserope">\n'
"""How every saved page begins."""
SHOWN_ROWS, SHOWN_CARDS = 8, 3
"""The rest of a list is folded."""

# Every rule is scoped and every colour translucent, to suit any notebook and its theme.
_STYLE = """
.fr { font: 14px/1.45 system-ui, sans-serif; max-width: 1400px; margin: 0 auto; text-align: left }
.fr h1 { font-size: 20px; margin: 12px 0 }
.fr h2 { font-size: 15px; margin: 0 0 8px; overflow-wrap: anywhere }
.fr section { border: 1px solid #8885; border-radius: 8px; padding: 12px 16px; margin: 12px 0 }
.fr .fr-tag { border-radius: 4px; padding: 1px 7px; margin-right: 8px; white-space: nowrap }
.fr .fr-fused { background: #2a93 } .fr .fr-missed { background: #e624 }
.fr .fr-hoisted { background: #38e3 } .fr .fr-glue { background: #a6e3 }
.fr h3 { font-size: 12px; margin: 0; opacity: .65; text-transform: uppercase }
.fr p { margin: 4px 0; overflow-wrap: anywhere }
.fr summary { cursor: pointer } .fr .fr-note, .fr .fr-more > summary { opacity: .65 }
.fr .fr-answers { display: grid; grid-template-columns: repeat(auto-fit, minmax(250px, 1fr));
  gap: 12px }
.fr .fr-answers section { margin: 0 } .fr .fr-answers h2 { font-size: 17px; margin: 2px 0 6px }
.fr .fr-good { background: #2a92 } .fr .fr-bad { background: #e623 }
.fr .fr-row { display: flex; flex-wrap: wrap; gap: 0 14px; padding: 3px 0; align-items: baseline;
  border-top: 1px solid #8883 }
.fr .fr-row::before { content: ""; width: 0 }
.fr .fr-row > * { flex: 1 1 20em; min-width: 0; overflow-wrap: anywhere }
.fr .fr-row > .fr-number { flex: 0 0 5em; text-align: right }
.fr .fr-row > .fr-name { flex: 0 1 19em } .fr .fr-row > .fr-kind { flex: 0 0 8em }
.fr summary.fr-row::before { content: "▸" } .fr summary.fr-row:hover { background: #8882 }
.fr [open] > summary.fr-row::before { content: "▾" }
.fr summary.fr-row + div { padding: 8px 0 8px 14px }
.fr .fr-row > .fr-bar { flex: 0 0 90px } .fr .fr-bar i { display: block; height: 9px;
  background: #38ea; border-radius: 2px }
.fr dl { display: grid; grid-template-columns: 3em minmax(0, 1fr); gap: 2px 8px; margin: 0 }
.fr dt, .fr dd { float: none; width: auto; margin: 0; padding: 0; font-weight: normal }
.fr dt { opacity: .65 } .fr dd { white-space: pre-wrap; overflow-wrap: anywhere }
.fr pre, .fr code { font: 12px/1.5 ui-monospace, "DejaVu Sans Mono", monospace; color: inherit }
.fr pre { background: #8881; border-radius: 6px; padding: 8px; margin: 0; max-height: 640px;
  overflow: auto; white-space: pre }
.fr .fr-views { display: flex; flex-wrap: wrap; gap: 12px 24px; margin-top: 12px }
.fr .fr-views > div { flex: 1 1 420px; min-width: 0 }
.fr figure { margin: 0 0 12px; min-width: 0 }
.fr figcaption { opacity: .65; margin-bottom: 6px }
.fr svg { max-width: 100%; height: auto }
.fr path { fill: none; stroke: #888 }
.fr rect { fill: #8882; stroke: #888 }
.fr .fr-input rect { fill: none; stroke-dasharray: 3 2 }
.fr .fr-call rect { fill: #2a94; stroke: #2a9 }
.fr text { font: 10px ui-monospace, "DejaVu Sans Mono", monospace; fill: currentColor;
  text-anchor: middle }
.fr text + text { opacity: .65 }
"""


def document(contents: Contents) -> str:
    return (
        f'{HEAD}<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>fuserope report</title>\n{fragment(contents)}\n</html>\n"
    )


def fragment(contents: Contents) -> str:
    """The page's body, as a notebook shows it."""
    misses, hoists = (text.ordered(contents.remarks, kind) for kind in (Missed, Hoisted))
    parts = [
        f"<h1>{escape(text.headline(contents))}</h1>",
        f'<div class="fr-answers">{"".join(map(_answer, contents.answers))}</div>',
        _time(contents),
        _folded([f"<section>{_card(group)}</section>" for group in misses], SHOWN_CARDS),
        *(f"<p>{escape(note)}</p>" for note in text.notes(contents)),
        _regions(contents),
        _outside(text.outside_table(contents.remarks)),
        _folded([f"<section>{_card(group)}</section>" for group in hoists], SHOWN_CARDS),
    ]
    return f'<style>{_STYLE}</style>\n<div class="fr">\n' + "\n".join(parts) + "\n</div>"


def _answer(answer: Answer) -> str:
    style = {True: "fr-good", False: "fr-bad", None: ""}[answer.good]
    details = _folded([f"<p>{escape(detail)}</p>" for detail in answer.details], SHOWN_CARDS)
    head = f"<h3>{answer.label}</h3><h2>{escape(answer.summary)}</h2>"
    return f'<section class="{style}">{head}{details}</section>'


def _time(contents: Contents) -> str:
    shares = contents.shares
    bar, rows = _bars([share.compiled for share in shares]), []
    for share in shares:
        ops = [
            _row(_number(duration(x.seconds)), bar(x.seconds), _cell(_op(x, contents)))
            for x in share.ops
        ]
        cells = (
            _number(duration(share.compiled)),
            bar(share.compiled),
            _cell(share.kind, "fr-kind"),
            _cell(text.eager_time(share), "fr-kind"),
            _cell(text.costliest_ops(share)),
        )
        rows.append(_row(*cells, inside=_folded(ops, SHOWN_ROWS)))
    return _section("Where the time goes", "One call under the profiler.", rows)


def _op(time: OpTime, contents: Contents) -> str:
    region = contents.region_of(time)
    return f"{time.op} ×{time.count}" + (f", at {file_and_line(region.location)}" if region else "")


def _regions(contents: Contents) -> str:
    groups = (g for equals in text.ordered(contents.remarks, Fused, Glued) for g in _by_op(equals))
    ranked = sorted(((contents.cost(g.records), g) for g in groups), key=lambda pair: -pair[0])
    bar, rows = _bars([cost for cost, _ in ranked]), []
    for cost, group in ranked:
        record = group.first
        assert isinstance(record, Replacement)
        what = text.title(record) if isinstance(record, Fused) else record.norm or record.formula
        cells = (
            _number(contents.spelled(cost)),
            bar(cost),
            f'<span class="fr-kind">{_tag(group)}</span>',
            _cell(file_and_line(record.location), "fr-name"),
            _cell(what),
        )
        inside = _facts(group) + _figures(record, contents.owners[id(record)])
        rows.append(_row(*cells, inside=inside))
    order = "their time in the forward pass" if contents.shares else "the size of their results"
    note = f"By {order}. Open one for its graph, plan and kernel."
    return _section("Fused regions", note, rows)


def _outside(table: text.Table) -> str:
    rows = [
        _row(
            _number(moved),
            _number(count),
            _cell(line, "fr-name"),
            _cell(f"{op}: {why}"),
        )
        for count, moved, line, op, why in table.rows
    ]
    return _section(table.title[0].upper() + table.title[1:], "By the bytes they move.", rows)


def _section(title: str, note: str, rows: Sequence[str]) -> str:
    head = f'<h2>{escape(title)}</h2><p class="fr-note">{escape(note)}</p>'
    return f"<section>{head}{_folded(rows, SHOWN_ROWS)}</section>" if rows else ""


def _folded(items: Sequence[str], shown: int) -> str:
    if len(items) <= shown + 1:
        return "\n".join(items)
    tail = f"<summary>{len(items) - shown} more</summary>" + "\n".join(items[shown:])
    return "\n".join([*items[:shown], f'<details class="fr-more">{tail}</details>'])


def _row(*cells: str, inside: str = "") -> str:
    """With something `inside`, the row unfolds."""
    line = "".join(cells)
    if not inside:
        return f'<div class="fr-row">{line}</div>'
    return f'<details><summary class="fr-row">{line}</summary><div>{inside}</div></details>'


def _cell(content: str, style: str = "") -> str:
    return f'<span class="{style}">{escape(content)}</span>'


def _number(content: str) -> str:
    return _cell(content, "fr-number")


def _bars(costs: Sequence[float]) -> Callable[[float], str]:
    """Returns a function that draws a bar, which is full for the largest of `costs`."""
    full = max(costs, default=0) or 1
    return lambda cost: f'<span class="fr-bar"><i style="width: {cost / full:.0%}"></i></span>'


def _by_op(group: text.Group[Remark]) -> list[text.Group[Remark]]:
    """Split a group by op: regions with one description can still have different kernels."""
    parts: dict[str, list[Remark]] = {}
    for record in group.records:
        parts.setdefault(record.op if isinstance(record, Replacement) else "", []).append(record)
    return [text.Group(tuple(records)) for records in parts.values()]


def _tag(group: text.Group[Remark]) -> str:
    kind = "glue" if isinstance(group.first, Glued) else type(group.first).__name__.lower()
    return f'<span class="fr-tag fr-{kind}">{kind}{group.times}</span>'


def _card(group: text.Group[Remark]) -> str:
    return f"<h2>{_tag(group)}{escape(text.title(group.first))}</h2>{_facts(group)}"


def _facts(group: text.Group[Remark]) -> str:
    record = group.first
    rows = [("at", _source(record.location))]
    if lines := text.related(group):
        rows.append(("with", "\n".join(map(_source, lines))))
    for label, value in text.facts(group):
        rows.append((label, f"<code>{escape(value)}</code>" if label == "runs" else escape(value)))
    if isinstance(record, Glued):
        rows.append(("gives", escape(text.title(record))))
    return f"<dl>{''.join(f'<dt>{label}</dt><dd>{value}</dd>' for label, value in rows)}</dl>"


def _source(line: Location) -> str:
    return f"{escape(place(line))}  <code>{escape(line.code)}</code>"


def _figures(record: Replacement, graph: Graph) -> str:
    path, _ = graph.call_of(record)
    before, after = graph.nodes_before.get(path, {}), graph.nodes_after[path]
    results = [
        name for name, line in after.items() if line.op == "getitem" and record.call in line.inputs
    ]
    old = _figure(f"Before: {len(record.nodes)} nodes", picture(before, record.nodes))
    new = _figure("After: one call", picture(after, {record.call, *results}, record.call))
    plan = _figure("Plan", f"<pre>{escape(record.plan)}</pre>")
    kernel = _figure(f"Kernel of {record.op}", f"<pre>{escape(record.kernel_source)}</pre>")
    return f'<div class="fr-views"><div>{old}</div><div>{new}{plan}{kernel}</div></div>'


def _figure(caption: str, content: str) -> str:
    return f"<figure><figcaption>{escape(caption)}</figcaption>{content}</figure>"
