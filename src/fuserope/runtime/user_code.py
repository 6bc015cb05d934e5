"""Decides whether a replay may skip the Python code of custom ops and of tensor subclasses.

Before a recording for new sizes, one call runs that code under a `Watch`. So it never runs more
often than in eager, until it is known to change nothing.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch import fx

from fuserope.graph.examples import tensors_in
from fuserope.graph.source_lines import target_name
from fuserope.runtime.watched_state import Watch

MAX_SETBACKS = 8
"""Code may fill a cache in its first calls, and a setting may change now and then."""


class UserCode(fx.Interpreter):
    """`names` are those of the nodes that run such code."""

    def __init__(self, module: fx.GraphModule, names: Collection[str]) -> None:
        super().__init__(module)
        self.extra_traceback, self.names = False, frozenset(names)
        self.setbacks, self.problem = 0, ""
        self.cleared: set[Hashable] = set()
        """The sizes at which the code has been seen to change nothing."""
        self._known, self._current, self._lock = Watch(), Watch(), threading.Lock()
        self._is_same = self._known.check()

    def version(self) -> int:
        """A number that changes with the Python state that the code reads."""
        if not self._is_same():
            self._start_over("the Python state that a custom op or a subclass reads keeps changing")
        return self.setbacks

    def run_watched(self, sizes: Hashable, args: Sequence[Any]) -> Any:
        with self._lock:
            self._current, before = Watch(), self.setbacks
            try:
                results = self.run(*args)
            finally:
                self.env.clear()
                self.args_iter = iter(())
            if self.setbacks == before:
                self._known.update(self._current)
                self._is_same = self._known.check()
                self.cleared.add(sizes)
        return results

    def run_node(self, node: fx.Node) -> Any:
        if node.name not in self.names or self._current.problem:
            return super().run_node(node)
        with self._current.watching(tensors_in([self.env[x] for x in node.all_input_nodes])):
            result = super().run_node(node)
        if problem := self._current.problem:
            self._start_over(f"the Python code of `{target_name(node)}` {problem}")
        return result

    def _start_over(self, problem: str) -> None:
        self.setbacks, self.problem = self.setbacks + 1, problem
        self.cleared, self._known = set(), Watch()
        self._is_same = self._known.check()
