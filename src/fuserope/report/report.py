"""The result of `explain` and `record`."""

from __future__ import annotations

import json
import os
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fuserope.ir.remarks import Fused, Glued, Hoisted, Location, Missed, Outside, Remark
from fuserope.report import page, text
from fuserope.report.folder import DATA, PAGE, STAMP, graph_file, kernel_file, write
from fuserope.report.graphs import Graph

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

    def __str__(self) -> str:
        return text.summary(self._remarks(), self.graphs)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return page.fragment(self._remarks(), self.graphs)

    def diff(self) -> str:
        """A unified diff of every graph before and after; empty if nothing changed."""
        return "".join(graph.diff() for graph in self.graphs)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as the types that JSON has. A record's `graph` is an index in `graphs`."""
        owners = {id(remark): i for i, graph in enumerate(self.graphs) for remark in graph.remarks}

        def plain(record: Remark) -> dict[str, Any]:
            return {**json.loads(json.dumps(asdict(record))), "graph": owners.get(id(record))}

        return {
            "version": FORMAT_VERSION,
            **{name: list(map(plain, getattr(self, name))) for name in _LISTS.values()},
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
            PAGE: page.document(self._remarks(), self.graphs),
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

    def _remarks(self) -> list[Remark]:
        return [*self.fused, *self.missed, *self.hoisted, *self.glue, *self.outside]
