"""torch's structured trace, and Dynamo's record of the functions that it gave up on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from traceback import FrameSummary
from typing import Any

from torch import fx

from fuserope.compat.versions import private

get_compilation_metrics = private("torch._dynamo.utils.get_compilation_metrics", list)
trace_structured = private("torch._logging.trace_structured", False)
trace_log = private("torch._logging._internal.trace_log", False)
_tracing_context = private("torch._guards.TracingContext.try_get", lambda: None)
_compile_id = private("torch._guards.CompileContext.current_compile_id", lambda: None)


def compiling() -> str:
    """The function whose graph is being compiled, with the id that torch's own logs give it."""
    context, compile_id = _tracing_context(), _compile_id()
    name = context.traced_code[0].co_name if context and context.traced_code else "graph"
    name = name.replace("torch_dynamo_resume_in_", "")
    return name if compile_id is None else f"{name} [{compile_id}]"


def ending_break(module: fx.GraphModule) -> FrameSummary | None:
    """The line at which Dynamo had to end this graph, if the function did not simply return."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    return reason.user_stack[-1] if reason and reason.graph_break and reason.user_stack else None


def tracing() -> bool:
    """Whether `TORCH_TRACE`, or anything else, listens to the structured trace."""
    return bool(trace_structured and trace_log and trace_log.handlers)


def trace_artifact(name: str, text: str) -> None:
    metadata = {"name": name, "encoding": "string"}
    trace_structured("artifact", metadata_fn=lambda: metadata, payload_fn=lambda: text)


class LoopBreaks:
    """Follows Dynamo's metrics from now on. Dynamo keeps only the last 64, so ask often."""

    def __init__(self) -> None:
        self._last = next(reversed(get_compilation_metrics()), None)

    def new(self) -> Iterator[tuple[str, int, str]]:
        """The file, line and cause of each new graph break under a loop, or in what it calls."""
        newest_first = reversed(get_compilation_metrics())
        frames = list(itertools.takewhile(lambda frame: frame is not self._last, newest_first))
        self._last = frames[0] if frames else self._last
        for frame in reversed(frames):
            if frame.fail_reason and "graph break in loop" in frame.fail_reason:
                file = frame.fail_user_frame_filename or frame.co_filename or "<unknown>"
                line = frame.fail_user_frame_lineno or frame.co_firstlineno or 0
                yield file, line, frame.fail_reason.splitlines()[0]
