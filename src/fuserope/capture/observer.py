"""Decides which read-backs stay in the graph while Dynamo traces, so that they can be hoisted.

Before:  graph; n = lengths.max().item(); graph; n = lengths.max().item(); graph
After:   one graph, with two `item` nodes

Each capture is a guess. When one turns out to be unsafe, or the frame fails to compile, the frame
is traced again with that line left to Dynamo, which breaks the graph there as it always has.
"""

from __future__ import annotations

import itertools
import linecache
import logging
import operator
import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NoReturn

import torch
from torch import fx

from fuserope.capture.eager_path import EagerPath
from fuserope.capture.guarded_values import erase_unused, evaluate_early
from fuserope.capture.hoist_segments import hoist_segments
from fuserope.capture.read_backs import segments
from fuserope.capture.read_backs.grids import is_grid
from fuserope.capture.read_backs.handlers import has_handler
from fuserope.capture.read_backs.items import (
    CaptureDeclined,
    is_about_lengths,
    is_asserted,
    is_operator,
    passes_scalars_on,
)
from fuserope.capture.read_backs.segment_source import treats_segments_alike
from fuserope.compat.dynamo_patch import incompatibility, last_read_back
from fuserope.compat.frames import Frame
from fuserope.compat.symbols import unbacked_symbols
from fuserope.compat.tracing import FakeTensor, HigherOrderOperator, graph_modules
from fuserope.compat.value_guards import GuardedValue
from fuserope.graph.examples import example, tensors_in
from fuserope.graph.flow import Flow
from fuserope.graph.source_lines import module_path, target_name
from fuserope.graph.trace import Mode, Tracer
from fuserope.ir.remarks import Location, Missed, Reason, Remark
from fuserope.options import Options

log = logging.getLogger("fuserope.capture")

ADVICE = "Read the value once, before the loop over the layers, and pass it to each layer."
SWITCH = "FUSEROPE_CAPTURE"
_REMARKS = "fuserope_remarks"
_IN_PYTHON = "Python code needs the value"
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_INLINE = "<listcomp>", "<genexpr>"
_MAX_ATTEMPTS = 4
_MAX_GRIDS = 2
"""Each costs a compile. With more of them the graph breaks, and its sizes can be dynamic."""


@dataclass(frozen=True)
class _ReadBack:
    """A line that reads back."""

    location: Location
    module: str = field(compare=False)
    node: str = field(compare=False)
    noteworthy: bool = field(compare=False)


@dataclass
class _Backlog:
    """A frame that Dynamo skips has no graph, so its remarks wait for the backend's next one."""

    waiting: dict[Location, Missed] = field(default_factory=dict)
    reported: set[Location] = field(default_factory=set)
    grids: dict[Location, set[str]] = field(default_factory=dict)


_backlogs: weakref.WeakKeyDictionary[Any, _Backlog] = weakref.WeakKeyDictionary()


def forget(backend: Any) -> None:
    _backlogs.pop(backend, None)


def capture_remarks(module: fx.GraphModule, options: Options) -> list[Remark]:
    """What was decided while Dynamo traced this graph, before the backend was called."""
    remarks: list[Remark] = module.meta.pop(_REMARKS, [])
    cause = capture_disabled_reason(options)
    if cause and (line := last_read_back(module)):
        site = _site(module.graph.output_node().prev, *line)
        remarks += [_missed(site, cause)] if site.noteworthy else []
    return remarks


def capture_disabled_reason(options: Options) -> str | None:
    """Why Dynamo is left to treat read-backs in its own way, if it is."""
    if not options.capture:
        return "the option `fuserope.capture` is off"
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0 has switched the capture off"
    return incompatibility()


class Capture:
    """Observes the tracing of one frame; see `compat.dynamo_patch.Observer`."""

    def __init__(
        self, backend: Any, options: Options, paths: EagerPath | None, final: type[Exception]
    ) -> None:
        """An error of the type `final` is the user's to see, and ends all attempts."""
        self.final = final
        self.paths, self.captures = paths, not capture_disabled_reason(options)
        self.backlog = _backlogs.setdefault(backend, _Backlog())
        self.banned: set[_ReadBack] = set()
        self.attempts = 1
        self._begin_attempt()

    def _begin_attempt(self) -> None:
        self.sites: dict[_ReadBack, None] = {}
        self.failure: tuple[_ReadBack, str] | None = None
        self.expected: _ReadBack | None = None
        self.graph: fx.Graph | None = None
        self.origins: dict[fx.Node, _ReadBack] = {}
        """The captured read-backs, and what is computed from them up to the op that takes it."""
        self.splits: dict[fx.Node, fx.Node] = {}
        """For work on stand-in segments, the split that it comes from."""
        self.open_split: fx.Node | None = None
        self.owner: CodeType | None = None
        """The function whose source has been checked for the open split."""
        self.evaluated: list[fx.Node] = []
        if self.paths:
            self.paths.begin_attempt()

    @property
    def speculating(self) -> bool:
        return bool(self.sites)

    def read_back(
        self, method: str, tensor: fx.Node, stack: Sequence[Frame], dynamo_captures: bool
    ) -> Literal["scalar", "lengths"] | GuardedValue | None:
        value = example(tensor)
        if not self.captures or type(value) is not FakeTensor or value.dtype not in _INTEGERS:
            return None
        site = _site(tensor, stack[0].code.co_filename, stack[0].line)
        scalar = method == "item" or value.ndim == 0
        if site in self.banned or self.attempts > _MAX_ATTEMPTS or value.constant is not None:
            return None
        if scalar and dynamo_captures:
            return None
        if is_grid(tensor) and (grid := evaluate_early(tensor)):
            seen = self.backlog.grids.setdefault(site.location, set())
            seen.add(str(grid.value))
            if len(seen) <= _MAX_GRIDS or not grid.inputs:
                self.evaluated += grid.steps
                return grid
        if not scalar:
            outer = list(itertools.dropwhile(lambda f: f.code.co_name in _INLINE, stack))
            owner, *callers = outer or stack
            self.owner = owner.code
            if value.ndim != 1 or not treats_segments_alike(owner, callers):
                if not dynamo_captures:
                    self._note(site, "the list is used for more than `split`, `zip` and `cat`")
                return None
        self.sites[site], self.expected = None, site
        return "scalar" if scalar else "lengths"

    def created(self, node: fx.Node, stack: Sequence[Frame]) -> None:
        if self.paths and node.op.startswith("call"):
            self.paths.created(node, stack)
        if self.sites and node.op.startswith("call") and any(map(has_handler, stack)):
            self._fail(list(self.sites)[-1], "a `try` or a `with` may handle an error after it")
        if self.expected:
            if node.graph is not self.graph:  # Dynamo has restarted, to place a graph break.
                self.graph, self.open_split = node.graph, None
            self.origins[node], self.expected = self.expected, None
        elif source := next((x for x in node.all_input_nodes if x in self.origins), None):
            try:
                self._follow(node, source)
            except CaptureDeclined as declined:
                self._fail(self.origins[source], str(declined))

    def _follow(self, node: fx.Node, source: fx.Node) -> None:
        split = next((self.splits[x] for x in node.all_input_nodes if x in self.splits), None)
        if split:
            segments.redirect_use(node, split)
            if node.target is segments.cat_stand_in:
                self.open_split = None
                return
            self.splits[node] = split
        elif source.target == "clone":
            segments.redirect_split(node)
            self.splits[node] = self.open_split = node
        elif node.target is operator.floordiv and node.args[1] in self.origins:
            raise CaptureDeclined("Python divides by the value, which raises if it is 0", node)
        elif not passes_scalars_on(node) and not is_operator(node):
            raise CaptureDeclined(_misuse(node), node)
        elif is_operator(node) or isinstance(node.target, HigherOrderOperator):
            return
        self.origins[node] = self.origins[source]

    def side_effect(self, code: CodeType, appends: bool, local: bool) -> None:
        harmless = appends if code is self.owner else local
        split = None if harmless else self.open_split
        if split and split.graph is self.graph and not split.graph.find_nodes(op="output"):
            self._fail(self.origins[split], "the loop over the segments changes a Python object")

    def finish(self, module: fx.GraphModule) -> None:
        if self.failure:  # Dynamo has turned the exception into a graph break.
            self._fail(*self.failure)
        captured = [x for x in module.graph.nodes if x in self.origins]
        erase_unused(module.graph, self.evaluated + (self.paths.evaluated if self.paths else []))
        remarks: list[Remark] = []
        if lists := [x for x in captured if x.target == "clone"]:
            try:
                flow = Flow(module, Mode.current(), Tracer())
                remarks += hoist_segments(flow, lists)
            except CaptureDeclined as declined:
                site = self.origins.get(declined.culprit, self.origins[lists[0]])
                self._fail(site, str(declined))
        self._check_scalars(module, [x for x in captured if x.target == "item"])
        for node in captured:
            self.backlog.waiting.pop(self.origins[node].location, None)
        remarks += self.backlog.waiting.values()
        self.backlog.reported |= self.backlog.waiting.keys()
        self.backlog.waiting.clear()
        module.meta[_REMARKS] = remarks

    def _check_scalars(self, module: fx.GraphModule, items: list[fx.Node]) -> None:
        """Check that each scalar reaches an op, and that no shape or assertion depends on it."""
        for item in items:
            # An assertion can pin the symbol to one value, after which no shape shows it.
            if not unbacked_symbols(example(item)) or is_asserted(item):
                self._fail(self.origins[item], "a shape or an assertion depends on the value")
        output = module.graph.output_node()
        sites = {s: self.origins[x] for x in items for s in unbacked_symbols(example(x))}
        unused = set(sites)
        graphs = [x.graph for x in graph_modules(module)]
        for node in (node for graph in graphs for node in graph.nodes) if sites else ():
            for symbol in unbacked_symbols(tensors_in(example(node))) & sites.keys():
                self._fail(sites[symbol], "a shape depends on the value")
            for symbol in unbacked_symbols(list(map(example, node.all_input_nodes))) & sites.keys():
                if is_operator(node):
                    unused.discard(symbol)
                elif node is output:
                    self._fail(sites[symbol], _IN_PYTHON)
                elif not passes_scalars_on(node):
                    self._fail(sites[symbol], _misuse(node))
        for symbol in unused:
            self._fail(sites[symbol], _IN_PYTHON)

    def retry(self, error: Exception, may_break: bool) -> bool:
        cause = getattr(error, "inner_exception", error)
        summary = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if isinstance(cause, self.final):
            return False
        if not self.sites:
            in_backend = cause is not error
            again = not in_backend and self.paths and self.paths.retry(error, summary, may_break)
            self._begin_attempt()
            return bool(again)
        guess = list(self.sites)[-1], f"the frame does not compile as a whole ({summary})"
        site, detail = self.failure or guess
        traceback = None if self.failure else error
        log.debug("not capturing %s: %s", site.location, detail, exc_info=traceback)
        self._note(site, detail)
        self.banned.add(site)
        self.attempts += 1
        self._begin_attempt()
        return True

    def _fail(self, site: _ReadBack, detail: str) -> NoReturn:
        self.failure = site, detail
        raise RuntimeError(f"fuserope gave up a capture at {site.location}: {detail}")

    def _note(self, site: _ReadBack, cause: str) -> None:
        if site.noteworthy and site.location not in self.backlog.reported:
            self.backlog.waiting.setdefault(site.location, _missed(site, cause))


def _missed(site: _ReadBack, cause: str) -> Missed:
    detail = f"this read-back waits for the device and breaks the graph: {cause}"
    return Missed(site.location, site.module, Reason.HOST_SYNC, site.node, detail, ADVICE)


def _site(tensor: fx.Node, file: str, line: int) -> _ReadBack:
    code = linecache.getline(file, line).strip()
    location = Location(file, line, code)
    return _ReadBack(location, module_path(tensor), tensor.name, is_about_lengths(tensor, code))


def _misuse(node: fx.Node) -> str:
    return f"the value goes to `{target_name(node)}`, and only ops of `torch.ops` may take it"
