"""The `torch.compile` backend."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from torch import fx

from fuserope.artifact import Artifact
from fuserope.capture.eager_path import EagerPath
from fuserope.capture.observer import Capture, capture_remarks, forget
from fuserope.compat import accelerate_patch, dynamo_patch, recompiles
from fuserope.compat.artifacts import is_packaging, offer_to_precompile, serialisable
from fuserope.compat.backends import Inductor, register_backend, reset_cuda_graphs
from fuserope.compat.exporting import warn_on_export
from fuserope.compat.versions import warn_if_untested
from fuserope.deploy.inductor import compile_with_inductor
from fuserope.graph.source_lines import missed
from fuserope.ir.remarks import Location, Missed, Reason
from fuserope.kernels.launch.builders import hash_triton, warm_up
from fuserope.options import Options, split_options
from fuserope.passes.context import Context
from fuserope.passes.pipeline import compile_passes, run_passes, undone_on_error
from fuserope.passes.snapshot import Snapshot
from fuserope.report.recording import note_compile, publish_late, publish_miss, reported
from fuserope.report.strict import MissedFusionError
from fuserope.runtime.analysis import analyse
from fuserope.runtime.entry import entry_point
from fuserope.runtime.spec import RuntimeSpec

NAMES = "fuserope", "fuserope_eager"


class Backend:
    """Rewrites Dynamo's graph, and runs it as straight-line code or from a CUDA graph."""

    __name__ = NAMES[0]

    def __init__(self) -> None:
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
        ours, theirs = split_options(options or {})
        context, captured = Context(ours, self._cut_off), capture_remarks(module, ours)
        if not ours.exact:
            inductor = Inductor(mode, theirs)
            return serialisable(compile_with_inductor(module, inputs, inductor, context, captured))
        _skip_unless_faithful(module)
        cuda_graphs = _wants_cuda_graphs(mode, theirs)
        original, spec = Snapshot(module), RuntimeSpec()
        with reported(module, context.remarks, ours.strict):
            with undone_on_error(context, original):
                passes = compile_passes(ours, saved=is_packaging())
                flow, changed = run_passes(module, inputs, passes, context, original)
                spec = analyse(flow, changed, cuda_graphs, context.remarks)
            context.remarks[:0] = captured
        original.drop_metadata()
        if not is_packaging():
            return entry_point(module, spec, original.as_module)
        offer_to_precompile(module, artifact := Artifact.of(module, spec, original.as_module))
        return artifact

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        forget(self)
        self._cut_off.clear()
        reset_cuda_graphs()


fuserope = fuserope_eager = Backend()


def _skip_unless_faithful(module: fx.GraphModule) -> None:
    """Without all of our hooks in Dynamo, its trace may not be the uncompiled program."""
    if lacking := dynamo_patch.missing_hook():
        detail = f"this runs uncompiled, because its trace might have other bits: {lacking}"
        advice = "Use a version of torch that this version of fuserope is tested with."
        publish_late(missed(module.graph.output_node().prev, Reason.OTHER_PATH, detail, advice))
        raise dynamo_patch.skip_frame(detail, in_backend=True)


def _wants_cuda_graphs(mode: str | None, options: Mapping[str, Any]) -> bool:
    """Validates the mode and Inductor's options, and warns of those that have no effect."""
    wanted = bool(mode or options) and Inductor(mode, options).wants_cuda_graphs
    if ignored := sorted(options.keys() - {"triton.cudagraphs"}):
        _warn_of_ignored(", ".join(ignored))
    return wanted


@functools.cache
def _warn_of_ignored(names: str) -> None:
    message = (
        f"fuserope does not use Inductor, and ignores its options ({names}). To compile with "
        "Inductor, which changes the bits, add the option `fuserope.exact`: False."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _is_ours(backend: Any) -> bool:
    return isinstance(backend, Backend)


def _options_for(backend: Any, options: Mapping[str, Any]) -> Options | None:
    """None for another backend, and for bad options, which ours raises on when it is called."""
    try:
        return split_options(options)[0] if _is_ours(backend) else None
    except (TypeError, ValueError):
        return None


def _is_exact(backend: Any, options: Mapping[str, Any]) -> bool:
    return bool((ours := _options_for(backend, options)) and ours.exact)


def _observe(backend: Any, options: Mapping[str, Any]) -> Capture | None:
    """Called before Dynamo traces a frame, whichever backend it is for."""
    if not (ours := _options_for(backend, options)):
        return None
    note_compile()
    warm_up()
    paths = EagerPath(_is_exact, publish_miss) if ours.exact else None
    return Capture(backend, ours, paths, MissedFusionError)


def _report_uncompiled(code: CodeType) -> None:
    place = Location(code.co_filename, code.co_firstlineno)
    detail = (
        f"a call of `{code.co_name}` runs uncompiled, because fuserope's own guards have "
        f"already asked for {recompiles.MAX_EXTRA} more graphs of it"
    )
    advice = 'Find what keeps changing with `TORCH_LOGS="recompiles"`.'
    publish_late(Missed(place, "", Reason.OTHER_PATH, "", detail, advice))


def register() -> None:
    """Make the names known where the entry points are not installed, as in a source tree."""
    warn_if_untested()
    for name in NAMES:
        register_backend(name, fuserope)
    dynamo_patch.install(_observe)
    recompiles.install(_is_ours, _report_uncompiled)
    warn_on_export(_is_ours)
    accelerate_patch.install(NAMES)
    hash_triton()
