"""The result of `explain` and `record`."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fuserope.ir.remarks import Fused, Glued, Hoisted, Missed, Outside, Remark
from fuserope.report import page, text
from fuserope.report.folder import DATA, PAGE, STAMP, graph_file, kernel_file, write
from fuserope.report.graphs import Graph

FORMAT_VERSION = 1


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
            fields = {name: _plain(value) for name, value in asdict(record).items()}
            return {**fields, "graph": owners.get(id(record))}

        return {
            "version": FORMAT_VERSION,
            "fused": [plain(record) for record in self.fused],
            "missed": [plain(record) for record in self.missed],
            "hoisted": [plain(record) for record in self.hoisted],
            "glue": [plain(record) for record in self.glue],
            "outside": [plain(record) for record in self.outside],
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
        self.fused += [remark for remark in graph.remarks if isinstance(remark, Fused)]
        self.missed += [remark for remark in graph.remarks if isinstance(remark, Missed)]
        self.hoisted += [remark for remark in graph.remarks if isinstance(remark, Hoisted)]
        self.glue += [remark for remark in graph.remarks if isinstance(remark, Glued)]
        self.outside += [remark for remark in graph.remarks if isinstance(remark, Outside)]
        self.outside.sort(key=lambda record: -record.bytes)

    def _remarks(self) -> list[Remark]:
        return [*self.fused, *self.missed, *self.hoisted, *self.glue, *self.outside]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return list(value)
    return str(value) if isinstance(value, str) else value
