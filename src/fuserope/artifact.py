"""A compiled graph with all that it needs to run, in a form that torch can save."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from fuserope.compat import artifacts
from fuserope.compat.tracing import graph_modules
from fuserope.ir.inputs import InputMemory
from fuserope.ir.plan_text import StoredOp
from fuserope.ir.schedule import Schedule
from fuserope.kernels.custom_ops.batch import building
from fuserope.kernels.custom_ops.plan_op import PlanOp
from fuserope.kernels.custom_ops.prepare import op_of
from fuserope.passes.snapshot import Snapshot
from fuserope.report.recording import publish_late
from fuserope.runtime.cuda_graphs import Replays
from fuserope.runtime.guard import guarded
from fuserope.runtime.program import program

Run = Callable[..., Any]


@dataclass
class Parts:
    compiled: Run | None
    """By Inductor."""
    module: fx.GraphModule | None
    """The rewritten graph."""
    schedule: Schedule
    original: Callable[[], fx.GraphModule]
    inputs: Sequence[InputMemory] | None
    """None if the rewrite has assumed nothing about them."""

    def assemble(self) -> Run:
        run = self.compiled or self._without_inductor()
        return run if self.inputs is None else guarded(run, self.original, self.inputs)

    def _without_inductor(self) -> Run:
        module, schedule = self.module, self.schedule
        assert module
        run = program(module, schedule)
        if not (plan := schedule.capturing):
            return run

        def give_up(cause: str) -> None:
            publish_late(replace(plan.failure, detail=f"{plan.failure.detail}: {cause}"))

        return Replays(run, lambda: program(module, schedule, True), plan, give_up)


class Artifact(artifacts.SerializableCallable):
    """Its plans are stored as text, and define their ops when it is loaded."""

    def __init__(self, parts: Parts, saved: bytes | None = None) -> None:
        self._parts, self._saved, self._run = parts, saved, parts.assemble()

    def __call__(self, *args: Any) -> Any:
        return self._run(*args)

    @classmethod
    def serialize_compile_artifacts(cls, fn: Artifact) -> bytes:
        if fn._saved:
            return fn._saved
        parts = fn._parts
        module, schedule = parts.module, parts.schedule
        assert module
        graphs = (x.graph for x in graph_modules(module))
        targets = {node.target for graph in graphs for node in graph.nodes}
        if any(getattr(target, "has_history", False) for target in targets):
            message = (
                "fuserope: a saved graph that needs gradients runs unfused under fuserope_eager"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            module, schedule, targets = parts.original(), Schedule(), set()
        ops = sorted(op.stored.dumps() for x in targets for op in PlanOp.family(x) if op.stored)
        if parts.compiled:
            body = artifacts.dump_compiled(parts.compiled)
        else:
            body = artifacts.dump_graph(Snapshot(module).as_module())
        original = artifacts.dump_graph(parts.original())
        return pickle.dumps((ops, bool(parts.compiled), body, schedule, original, parts.inputs))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Artifact:
        ops, by_inductor, body, schedule, original, inputs = pickle.loads(data)
        with building(stored := list(map(StoredOp.loads, ops))):
            for op in stored:
                op_of(op)
            compiled = artifacts.load_compiled(body) if by_inductor else None
            module = None if by_inductor else artifacts.load_graph(body)
        unfused = functools.partial(artifacts.load_graph, original)
        return cls(Parts(compiled, module, schedule, unfused, inputs), data)
