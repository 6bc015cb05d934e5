"""What the text and the page are made from."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fuserope.ir.remarks import Remark, Replacement
from fuserope.report.answers import Answer, Share
from fuserope.report.graphs import Graph
from fuserope.report.measurements import OpTime
from fuserope.report.words import duration, size


@dataclass(frozen=True)
class Contents:
    remarks: Sequence[Remark]
    graphs: Sequence[Graph]
    answers: Sequence[Answer] = ()
    shares: Sequence[Share] = ()

    @functools.cached_property
    def owners(self) -> dict[int, Graph]:
        """The graph of each remark that has one, by the remark's id."""
        return {id(remark): graph for graph in self.graphs for remark in graph.remarks}

    def cost(self, records: Iterable[Remark]) -> float:
        """The time of these regions if ops were timed, and else the bytes of their results."""
        regions = [record for record in records if isinstance(record, Replacement)]
        if self.shares:
            return sum(self._seconds[record.op] for record in regions)
        calls = (self.owners[id(x)].call_of(x)[1] for x in regions if id(x) in self.owners)
        return sum(call.bytes for call in calls if call)

    def spelled(self, cost: float) -> str:
        return duration(cost) if self.shares else size(int(cost))

    def region_of(self, time: OpTime) -> Replacement | None:
        """The first region with this op. Those of a backward pass have no record."""
        return next(iter(self._regions.get(_region_op(time), ())), None)

    @functools.cached_property
    def _regions(self) -> dict[str, list[Replacement]]:
        regions: dict[str, list[Replacement]] = {}
        for remark in self.remarks:
            if isinstance(remark, Replacement):
                regions.setdefault(remark.op, []).append(remark)
        return regions

    @functools.cached_property
    def _seconds(self) -> dict[str, float]:
        """For one region. Those with the same op share its time equally."""
        seconds = dict.fromkeys(self._regions, 0.0)
        for time in (time for share in self.shares for time in share.ops):
            if (op := _region_op(time)) in seconds:
                seconds[op] += time.seconds / len(self._regions[op])
        return seconds


def _region_op(time: OpTime) -> str:
    """An op that has a backward pass adds a suffix to its region's name."""
    return time.op.removeprefix("fuserope::").partition("_grad")[0]
