"""The two `torch.compile` backends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fuserope.artifact import Artifact, Parts
from fuserope.compat import accelerate_patch, dynamo_patch
from fuserope.compat.artifacts import is_packaging, offer_to_precompile
from fuserope.compat.backends import DYNAMO_SIGNALS, Inductor, register_backend, reset_cuda_graphs
from fuserope.compat.caches import source_digest
from fuserope.compat.exporting import warn_on_export
from fuserope.compat.versions import warn_if_untested
from fuserope.ir.remarks import Missed
from fuserope.kernels.launch.builders import warm_up
from fuserope.options import Options, split_options
from fuserope.passes.context import Context
from fuserope.passes.hoist_capture import Capture, forget, why_stock
from fuserope.passes.pipeline import abandon, rewrite
from fuserope.passes.snapshot import Snapshot
from fuserope.report.graphs import listing
from fuserope.report.recording import publish, wants_graphs
from fuserope.report.strict import MissedFusionError, enforce, violations


class Backend:
    """Rewrites Dynamo's graph, then hands it to Inductor or runs it itself."""

    def __init__(self, name: str, *, inductor: bool) -> None:
        self.__name__ = name
        self.inductor = inductor
        self.defaults = Options(exact=not inductor)
        self._cut_off: dict[int, list[Missed]] = {}

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        warn_if_untested()
        ours, theirs = split_options(options or {}, self.defaults)
        inductor = Inductor(mode, theirs) if self.inductor or mode or theirs else None
        cuda_graphs = bool(inductor and inductor.wants_cuda_graphs)
        context = Context(ours, self.inductor, self._cut_off, cuda_graphs)
        original = Snapshot(module)
        before = listing(module) if wants_graphs() else {}
        nodes = len(module.graph.nodes)
        rewrite(module, inputs, context, original)
        after = listing(module) if before else {}
        compiled = None
        if self.inductor and inductor and not (ours.strict and violations(context.remarks)):
            try:
                removed = nodes - len(module.graph.nodes)
                compiled = inductor.compile(module, inputs, source_digest(), removed)
            except DYNAMO_SIGNALS:
                raise
            except Exception as error:
                if all(isinstance(remark, Missed) for remark in context.remarks):
                    raise
                abandon(module, context, original, error)
                compiled, after = inductor.compile(module, inputs, source_digest()), before
        publish(module, context.remarks, before, after)
        if ours.strict:
            enforce(context.remarks)
        original.drop_metadata()
        parts = Parts(compiled, module, context.schedule, original.as_module, context.inputs)
        if not is_packaging():
            return parts.assemble()
        offer_to_precompile(module, artifact := Artifact(parts))
        return artifact

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        forget(self)
        self._cut_off.clear()
        if self.inductor:
            reset_cuda_graphs()


fuserope = Backend("fuserope", inductor=True)
fuserope_eager = Backend("fuserope_eager", inductor=False)


def _observe(backend: Any, options: Mapping[str, Any]) -> Capture | None:
    """Called before Dynamo traces a frame, whichever backend it is for."""
    if not isinstance(backend, Backend):
        return None
    warm_up()
    try:
        ours, _ = split_options(options, backend.defaults)
    except (TypeError, ValueError):  # The backend raises this again, where the user expects it.
        return None
    return None if why_stock(ours) else Capture(backend, ours, final=(MissedFusionError,))


def register() -> None:
    """Make the names known where the entry points are not installed, as in a source tree."""
    warn_if_untested()
    for backend in (fuserope, fuserope_eager):
        register_backend(backend.__name__, backend)
    dynamo_patch.install(_observe)
    warn_on_export(lambda backend: isinstance(backend, Backend))
    accelerate_patch.install([fuserope.__name__, fuserope_eager.__name__])
