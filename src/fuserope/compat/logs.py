"""torch's structured trace, and Dynamo's record of the functions that it has compiled."""

from __future__ import annotations

import itertools
import re
from traceback import FrameSummary
from typing import Any, NamedTuple

from torch import fx

from fuserope.compat.isolation import FORGOTTEN
from fuserope.compat.versions import private

get_compilation_metrics = private("torch._dynamo.utils.get_compilation_metrics", list)
trace_structured = private("torch._logging.trace_structured", False)
trace_log = private("torch._logging._internal.trace_log", False)
_tracing_context = private("torch._guards.TracingContext.try_get", lambda: None)
_compile_id = private("torch._guards.CompileContext.current_compile_id", lambda: None)
_NO_GUARD = "BACKEND_MATCH", FORGOTTEN
"""How Dynamo's reason begins if the earlier compile is not one of the same backend."""


def compiling() -> str:
    """The function whose graph is being compiled, with the id that torch's own logs give it."""
    context, number = _tracing_context(), _compile_id()
    name = context.traced_code[0].co_name if context and context.traced_code else "graph"
    return _short(name) if number is None else f"{_short(name)} [{number}]"


def _short(name: str) -> str:
    return name.replace("torch_dynamo_resume_in_", "")


def compile_id() -> str:
    """Such as `3/1`, for the second compile of the fourth function."""
    return str(_compile_id())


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


class Attempt(NamedTuple):
    """One compile of a function by Dynamo, for any backend."""

    id: str
    name: str
    file: str
    line: int
    seconds: float
    earlier: str
    failed_guard: str
    """The guard, of the compile with the id `earlier`, that caused this one. Else empty."""
    hit_limit: bool
    loop_break: tuple[str, int, str] | None
    """The file, line and cause of a graph break under a loop, or in what the loop calls."""


class Attempts:
    """Follows Dynamo's metrics from now on. Dynamo keeps only the last 64, so ask often."""

    def __init__(self) -> None:
        self._last = next(reversed(get_compilation_metrics()), None)

    def new(self) -> list[Attempt]:
        newest_first = reversed(get_compilation_metrics())
        frames = list(itertools.takewhile(lambda frame: frame is not self._last, newest_first))
        self._last = frames[0] if frames else self._last
        return [
            _attempt(x) for x in reversed(frames) if x.is_forward is not False and not x.is_runtime
        ]


def _attempt(frame: Any) -> Attempt:
    file, line = frame.co_filename or "<unknown>", frame.co_firstlineno or 0
    failure, loop_break = frame.fail_reason or "", None
    if "graph break in loop" in failure:
        place = frame.fail_user_frame_filename or file, frame.fail_user_frame_lineno or line
        loop_break = *place, failure.splitlines()[0]
    earlier, _, guard = (frame.recompile_reason or "").partition("\n")[0].partition(": ")
    return Attempt(
        str(frame.compile_id),
        _short(frame.co_name or "function"),
        file,
        line,
        (frame.end_time_us - frame.start_time_us) / 1e6,
        earlier,
        "" if guard.startswith(_NO_GUARD) else _in_words(guard.partition("  # ")[0].strip()),
        "RecompileLimit" in (frame.fail_type or "") or "recompile limit" in failure,
        loop_break,
    )


def _in_words(guard: str) -> str:
    found = re.match(r"___check_(obj|type)_id\((.*), \d+\)", guard)
    return f"the {found[1].replace('obj', 'identity')} of {found[2]}" if found else guard
