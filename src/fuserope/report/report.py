"""The result of `explain` and `record`."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fuserope.ir.remarks import Fused, Glued, Hoisted, Location, Missed, Outside, Remark
from fuserope.report import answers, page, text
from fuserope.report.contents import Contents
from fuserope.report.folder import DATA, PAGE, STAMP, graph_file, kernel_file, write
from fuserope.report.graphs import Graph
from fuserope.report.measurements import Comparison, Compile

FORMAT_VERSION = 1
_LISTS = {Fused: "fused", Missed: "missed", Hoisted: "hoisted", Glued: "glue", Outside: "outside"}


class Report:
    """What fuserope did to each graph, and what it left alone and why. Print it."""

    def __init__(self) -> None:
        self.graphs: list[Graph] = []
        self.fused: list[Fused] = []
        self.missed: list[Missed] = []
        self.hoisted: list[Hoisted] = []
        self.glue: list[Glued] = []
        self.outside: list[Outside] = []
        """The costliest first."""
        self.calls: Counter[tuple[Location, str | None]] = Counter()
        """How often each graph ran, by the reason why no CUDA graph replayed; None if one did."""
        self.comparison: Comparison | None = None
        """None unless `explain` was asked to compare."""
        self._compiles: list[Compile] = []
        self._update: Callable[[], None] | None = None

    @property
    def compiles(self) -> list[Compile]:
        """Each compile that has ended, with its time and its cause."""
        if self._update:
            self._update()
        return self._compiles

    def __str__(self) -> str:
        return text.summary(self._contents())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.fragment(self._contents())

    def diff(self) -> str:
        """A unified diff of every graph before and after; empty if nothing changed."""
        return "".join(graph.diff() for graph in self.graphs)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the types that JSON has. A record's `graph` is an index in `graphs`."""
        owners = {id(remark): i for i, graph in enumerate(self.graphs) for remark in graph.remarks}

        def plain(record: Remark) -> dict[str, Any]:
            return {**_plain(record), "graph": owners.get(id(record))}

        return {
            "version": FORMAT_VERSION,
            **{name: list(map(plain, getattr(self, name))) for name in _LISTS.values()},
            "comparison": self.comparison and _plain(self.comparison),
            "compiles": list(map(_plain, self.compiles)),
            "calls": [
                {"location": asdict(location), "why_not": why_not, "count": count}
                for (location, why_not), count in self.calls.items()
            ],
            "graphs": [
                {
                    "name": graph.name,
                    "broken_at": graph.broken_at and asdict(graph.broken_at),
                    "before": graph.before,
                    "after": graph.after,
                }
                for graph in self.graphs
            ],
        }

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write `index.html`, `report.json`, the graphs and the kernels. Returns the page's path.

        An earlier report in `folder` is replaced. Any other file in the way is an error.
        """
        files = {
            PAGE: page.document(self._contents()),
            DATA: json.dumps(self.to_dict(), indent=2) + "\n",
        }
        for index, graph in enumerate(self.graphs):
            files[graph_file(index, "before")] = STAMP + graph.before
            files[graph_file(index, "after")] = STAMP + graph.after
        for record in (*self.fused, *self.glue):
            files[kernel_file(record.op)] = STAMP + record.kernel_source
        return write(Path(folder), files)

    def _add(self, graph: Graph) -> None:
        self.graphs.append(graph)
        for remark in graph.remarks:
            getattr(self, _LISTS[type(remark)]).append(remark)
        self.outside.sort(key=lambda record: -record.bytes)

    def _contents(self) -> Contents:
        opening = [
            answers.output(self.comparison),
            answers.speed(self.comparison),
            answers.replays(self.calls, self.missed),
            answers.compiles(self.compiles),
        ]
        remarks = [remark for name in _LISTS.values() for remark in getattr(self, name)]
        return Contents(remarks, self.graphs, opening, answers.shares(self.comparison))


def _plain(record: Any) -> dict[str, Any]:
    return json.loads(json.dumps(asdict(record)))  # type: ignore[no-any-return]
