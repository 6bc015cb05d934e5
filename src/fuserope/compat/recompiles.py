"""Keeps the graphs that fuserope asks for out of Dynamo's recompile limit.

A graph is *extra* if it was compiled because one of our guards rejected a call: a guarded value, a
setting, a hook, a kernel's size, or what the uncompiled path reads. Another backend may have needed
no graph there, so it does not count. Nor does a graph whose static size has become dynamic.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch

from fuserope.compat.hooks import setting, unwrap
from fuserope.compat.value_guards import OWN_GUARD, size_source
from fuserope.compat.versions import private, signature_mismatch

MAX_EXTRA = 16
"""Beyond so many extra graphs of one function, a call that would need another runs uncompiled.
Under `fullgraph=True` none may, so only Dynamo's accumulated limit holds."""

convert_frame, types = private("torch._dynamo.convert_frame"), private("torch._dynamo.types")
NEEDED = (
    "torch._dynamo.convert_frame:_compile"
    "(code, globals, locals, builtins, closure, compiler_fn, one_graph)",
    "torch._dynamo.types:FrameExecStrategy",
    "torch._dynamo.convert_frame:FRAME_COMPILE_COUNTER",
    "torch._dynamo.eval_frame:_debug_get_cache_entry_list",
    "torch._dynamo.cache_size:_has_same_id_matched_objs(frame, cache_entry)",
)


class Input(NamedTuple):
    """A tensor that a graph was traced with."""

    shape: Sequence[int]
    history: Any
    """Dynamo's `FrameStateSizeEntry`, which later compiles update."""
    static: Sequence[int]
    """The axes that another size would have made dynamic."""


@dataclass
class GraphRecord:
    """What we know of one entry in Dynamo's cache."""

    extra: bool
    earlier: Sequence[GraphRecord]
    conditions: set[str] = field(default_factory=set)
    """Those of Dynamo's guards that are there for our sake, as Python source."""
    guards: list[Any] = field(default_factory=list)
    """Those that Dynamo has added on the uncompiled path. Once they are built, their code."""
    inputs: dict[str, Input] = field(default_factory=dict)

    @property
    def outgrown(self) -> bool:
        return any(x.history.is_size_dynamic(i) for x in self.inputs.values() for i in x.static)


compiling: ContextVar[GraphRecord | None] = ContextVar("compiling", default=None)


@contextmanager
def own_size_guards(shapes: Any) -> Iterator[None]:
    """Take the guards that the block adds to a `ShapeEnv` for ours."""
    known = len(shapes.guards)
    yield
    if record := compiling.get():
        added = (guard.expr for guard in shapes.guards[known:])
        traceable = (x for x in added if all(map(shapes.var_to_sources.get, x.free_symbols)))
        record.conditions.update(size_source(shapes, x) for x in traceable)


@contextmanager
def own_guards(output: Any) -> Iterator[None]:
    """Take the guards that the block adds to an `OutputGraph`, and to its sizes, for ours."""
    known = len(output.guards)
    with own_size_guards(output.shape_env):
        yield
    if (record := compiling.get()) and len(output.guards) > known:
        record.guards += list(output.guards)[known:]


def install(is_ours: Callable[[Any], bool], give_up: Callable[[CodeType], None]) -> None:
    """Wrap the function that applies the limit. `give_up` hears of a call that runs uncompiled."""
    if signature_mismatch(*NEEDED) or hasattr(convert_frame._compile, "patched_by_fuserope"):
        return
    original = convert_frame._compile
    signature = inspect.signature(original)

    @functools.wraps(original)
    def _compile(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs).arguments
        if not (call.get("frame") and is_ours(unwrap(call["compiler_fn"])[0])):
            with setting(compiling, None):
                return original(*args, **kwargs)
        ours = [entry for entry in _cache_entries(call) if _record(entry)]
        same_objects = torch._dynamo.cache_size._has_same_id_matched_objs
        peers = [entry for entry in ours if same_objects(call["frame"], entry)]
        earlier = [*map(_record, peers)]
        record = GraphRecord(any(_rejects(entry, call["locals"]) for entry in peers), earlier)
        if record.extra and not call["one_graph"] and sum(x.extra for x in earlier) >= MAX_EXTRA:
            give_up(call["code"])
            return _run_uncompiled(call["compile_id"])
        free = record.extra + sum(x.extra or x.outgrown for x in earlier)
        all_free = record.extra + sum(_record(entry).extra for entry in ours)
        config = torch._dynamo.config
        accumulated = config.accumulated_recompile_limit
        limits = {
            "recompile_limit": config.recompile_limit + free,
            "accumulated_recompile_limit": accumulated + min(all_free, accumulated),
        }
        with setting(compiling, record), config.patch(limits):
            result = original(*args, **kwargs)
        if result.guarded_code:
            record.guards = [code for guard in record.guards for code in guard.code_list or ()]
            result.guarded_code.guard_manager.fuserope_record = record
        return result

    _compile.patched_by_fuserope = True  # type: ignore[attr-defined]
    convert_frame._compile = _compile


def _cache_entries(call: Mapping[str, Any]) -> Any:
    """A newer torch passes them, as it can keep several caches for one function."""
    if "cache_entries" in call:
        return call["cache_entries"]
    return torch._dynamo.eval_frame._debug_get_cache_entry_list(call["code"])


def _record(entry: Any) -> Any:
    return getattr(entry.guard_manager, "fuserope_record", None)


def _rejects(entry: Any, variables: Mapping[str, Any]) -> bool:
    """Whether one of our guards keeps this graph from a call with these local variables."""
    manager = entry.guard_manager
    scope = {**manager.global_scope, **manager.closure_vars, "L": variables}
    for condition in _record(entry).conditions:
        with suppress(Exception):  # the arguments may be of another kind altogether
            if not eval(condition, scope):
                return True
    failed = manager.check_verbose(dict(variables)).verbose_code_parts
    return any(text.startswith((OWN_GUARD, *_record(entry).guards)) for text in failed)


def _run_uncompiled(compile_id: Any) -> Any:
    """Dynamo's answer for one call that compiles nothing, and uses up none of its limits."""
    convert_frame.FRAME_COMPILE_COUNTER[compile_id.frame_id] -= 1
    strategy = types.FrameExecStrategy(types.FrameAction.SKIP, types.FrameAction.SKIP)
    return types.ConvertFrameReturn(strategy, apply_to_code=False)
