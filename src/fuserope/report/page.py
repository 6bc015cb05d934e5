"""The report as HTML, with no script and nothing to fetch. All text passes through `escape`."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from fuserope.ir.remarks import Fused, Glued, Hoisted, Location, Missed, Remark, Replacement
from fuserope.report import text
from fuserope.report.graphs import Graph
from fuserope.report.picture import picture

HEAD = '<!DOCTYPE html>\n<html lang="en">\n<meta name="generator" content="fuserope">\n'
"""How every saved page begins."""

# Every rule is scoped and every colour translucent, to suit any notebook and its theme.
_STYLE = """
.fr { font: 14px/1.45 system-ui, sans-serif; max-width: 1400px; margin: 0 auto; text-align: left }
.fr h1 { font-size: 20px; margin: 12px 0 }
.fr h2 { font-size: 15px; margin: 0 0 8px; overflow-wrap: anywhere }
.fr section { border: 1px solid #8885; border-radius: 8px; padding: 12px 16px; margin: 12px 0 }
.fr .fr-tag { border-radius: 4px; padding: 1px 7px; margin-right: 8px; white-space: nowrap }
.fr .fr-fused { background: #2a93 } .fr .fr-missed { background: #e624 }
.fr .fr-hoisted { background: #38e3 } .fr .fr-glued { background: #a6e3 }
.fr td { padding: 1px 14px 1px 0; text-align: left; vertical-align: top }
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


def document(remarks: Sequence[Remark], graphs: Sequence[Graph]) -> str:
    return (
        f'{HEAD}<meta charset="utf-8">\n<meta name="color-scheme" content="light dark">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>fuserope report</title>\n{fragment(remarks, graphs)}\n</html>\n"
    )


def fragment(remarks: Sequence[Remark], graphs: Sequence[Graph]) -> str:
    """The page's body, as a notebook shows it. Misses come first."""
    owners = {id(remark): graph for graph in graphs for remark in graph.remarks}
    parts = [f"<h1>fuserope: {escape(text.headline(remarks, len(graphs)))}</h1>"]
    parts += [f"<p>{escape(note)}</p>" for note in text.notes(remarks, graphs)]
    groups = text.ordered(remarks, Missed, Hoisted, Fused, Glued)
    for group in (part for equals in groups for part in _by_op(equals)):
        record = group.first
        views = _figures(record, owners[id(record)]) if isinstance(record, Replacement) else ""
        if isinstance(record, Glued):  # a model has many
            views = f"<details><summary>Graph, plan and kernel</summary>{views}</details>"
        parts.append(f"<section>{_facts(group)}{views}</section>")
    if (outside := text.outside_table(remarks)).rows:
        rows = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in outside.rows)
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        parts.append(f"<section><h2>{escape(outside.title)}</h2><table>{table}</table></section>")
    return f'<style>{_STYLE}</style>\n<div class="fr">\n' + "\n".join(parts) + "\n</div>"


def _by_op(group: text.Group[Remark]) -> list[text.Group[Remark]]:
    """Split a group by op: regions with one description can still have different kernels."""
    parts: dict[str, list[Remark]] = {}
    for record in group.records:
        parts.setdefault(record.op if isinstance(record, Replacement) else "", []).append(record)
    return [text.Group(tuple(records)) for records in parts.values()]


def _facts(group: text.Group[Remark]) -> str:
    record = group.first
    kind = type(record).__name__.lower()
    rows = [("at", _source(record.location))]
    if lines := text.related(group):
        rows.append(("with", "\n".join(map(_source, lines))))
    for label, value in text.facts(group):
        rows.append((label, f"<code>{escape(value)}</code>" if label == "runs" else escape(value)))
    return (
        f'<h2><span class="fr-tag fr-{kind}">{kind}{group.times}</span>'
        f"{escape(text.title(record))}</h2>"
        f"<dl>{''.join(f'<dt>{label}</dt><dd>{value}</dd>' for label, value in rows)}</dl>"
    )


def _source(line: Location) -> str:
    return f"{escape(text.place(line))}  <code>{escape(line.code)}</code>"


def _figures(record: Replacement, graph: Graph) -> str:
    # Names are unique within one graph only, and the region may be in a nested one.
    paths = [
        path
        for path, lines in graph.nodes_after.items()
        if record.call in lines and record.op in lines[record.call].op
    ]
    path = paths[0] if paths else ""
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
