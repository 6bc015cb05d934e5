"""Draws a few dozen nodes as SVG, top to bottom, with no need for Graphviz."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from html import escape

from fuserope.report.graphs import Line

ROW, HEIGHT, GAP, CHARACTER, LABEL = 46, 30, 10, 6.1, 24
SWEEPS = 4


@dataclass(eq=False)
class _Box:
    """A node, or with no `line` a point where a long edge crosses a row."""

    line: Line | None
    row: int
    outside: bool = False
    x: float = 0
    above: list[_Box] = field(default_factory=list)
    below: list[_Box] = field(default_factory=list)

    @property
    def labels(self) -> list[str]:
        if self.line is None:
            return []
        name = _short_name(self.line.name) if self.outside else self.line.op.rpartition(".")[2]
        return [_clip(text) for text in (name, self.line.type.replace(" ", "")) if text]

    @property
    def width(self) -> float:
        return CHARACTER * max(map(len, self.labels)) + 12 if self.labels else 0


def picture(lines: Mapping[str, Line], names: Collection[str], fused: str = "") -> str:
    """The nodes called `names`, with their inputs dashed. The node called `fused` stands out."""
    boxes = _connect(lines, [line for line in lines.values() if line.name in names])
    if not boxes:
        return ""
    rows = [[box for box in boxes if box.row == n] for n in range(max(b.row for b in boxes) + 1)]
    for _ in range(SWEEPS):
        for row in rows:
            _arrange(row, [box.above for box in row])
        for row in reversed(rows):
            _arrange(row, [box.above + box.below for box in row])
    left = min(box.x - box.width / 2 for box in boxes) - 2
    width = max(box.x + box.width / 2 for box in boxes) + 2 - left
    height = ROW * (len(rows) - 1) + HEIGHT + 4
    shapes = [_edge(box, target) for box in boxes for target in box.below]
    shapes += [_node(box, fused) for box in boxes]
    return (
        f'<svg role="img" aria-label="subgraph" width="{width:.0f}" '
        f'viewBox="{left:.0f} -2 {width:.0f} {height}">{"".join(shapes)}</svg>'
    )


def _connect(lines: Mapping[str, Line], members: list[Line]) -> list[_Box]:
    """Make the boxes. A node sits as low as its users allow, and an input above each user."""
    boxes: dict[str, _Box] = {}
    for line in members:
        row = max((boxes[name].row for name in line.inputs if name in boxes), default=0) + 1
        boxes[line.name] = _Box(line, row)
    for line in reversed(members):
        if rows := [boxes[user.name].row for user in members if line.name in user.inputs]:
            boxes[line.name].row = min(rows) - 1
    everything = []
    for line in members:
        target = boxes[line.name]
        for name in line.inputs:
            source = boxes.get(name) or _Box(lines[name], target.row - 1, outside=True)
            bends = [_Box(None, row) for row in range(source.row + 1, target.row)]
            everything += [source] if source.outside else bends
            for upper, lower in itertools.pairwise([source, *bends, target]):
                upper.below.append(lower)
                lower.above.append(upper)
        everything.append(target)
    return everything


def _arrange(row: list[_Box], neighbours: list[list[_Box]]) -> None:
    """Move each box towards its neighbours. Boxes that would overlap move together."""
    wanted = {
        box: statistics.fmean(other.x for other in near or box.below or [box])
        for box, near in zip(row, neighbours)
    }
    row.sort(key=wanted.__getitem__)
    clusters: list[list[_Box]] = []
    for box in row:
        box.x = wanted[box]
        clusters.append([box])
        while len(clusters) > 1 and clusters[-1][0].x < _right_of(
            clusters[-2][-1], clusters[-1][0]
        ):
            merged = clusters[-2] + clusters.pop()
            for first, second in itertools.pairwise(merged):
                second.x = _right_of(first, second)
            shift = statistics.fmean(wanted[member] - member.x for member in merged)
            for member in merged:
                member.x += shift
            clusters[-1] = merged


def _right_of(first: _Box, second: _Box) -> float:
    return first.x + (first.width + second.width) / 2 + GAP


def _edge(source: _Box, target: _Box) -> str:
    top, bottom = source.row * ROW + HEIGHT, target.row * ROW
    middle = (top + bottom) // 2
    path = f"M{source.x:.0f} {top}C{source.x:.0f} {middle} {target.x:.0f} {middle} "
    return f'<path d="{path}{target.x:.0f} {bottom}"/>'


def _node(box: _Box, fused: str) -> str:
    top = box.row * ROW
    if box.line is None:
        return f'<path d="M{box.x:.0f} {top}v{HEIGHT}"/>'
    kind = "fr-input" if box.outside else "fr-call" if box.line.name == fused else "fr-op"
    hint = escape(f"{box.line.name} = {box.line.code}\n{box.line.type}\n{box.line.location}")
    texts = "".join(
        f'<text x="{box.x:.0f}" y="{top + 13 + 12 * index}">{escape(label)}</text>'
        for index, label in enumerate(box.labels)
    )
    return (
        f'<g class="{kind}"><title>{hint}</title><rect x="{box.x - box.width / 2:.0f}" y="{top}" '
        f'width="{box.width:.0f}" height="{HEIGHT}" rx="5"/>{texts}</g>'
    )


def _short_name(name: str) -> str:
    """Shorten a name like `l_self_modules_q_norm_parameters_weight_` to `q_norm.weight`."""
    if name.startswith("l_") and name.endswith("_"):
        name = name[2:-1].rpartition("_modules_")[2]
    return name.replace("_parameters_", ".").replace("_buffers_", ".")


def _clip(text: str) -> str:
    return text if len(text) <= LABEL else text[: LABEL - 1] + "…"
