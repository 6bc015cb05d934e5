"""Compiling as a fresh process would, with no effect on what this process has compiled.

`torch.compiler.reset` would do the first by throwing away the user's compiled functions.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any

from torch import nn
from torch._C._dynamo import eval_frame as frames
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.eval_frame import OptimizedModule, innermost_backend
from torch._dynamo.guards import DeletedGuardManagerWrapper

_LOCK = threading.RLock()


def uncompiled(model: Any) -> Any:
    """The module inside the result of `torch.compile`, which itself unwraps only functions."""
    while isinstance(model, OptimizedModule):
        model = model._orig_mod
    return model


@contextmanager
def without_inplace_compiles(model: Any) -> Iterator[None]:
    """Suspend `Module.compile`, which would send calls to the user's backend and its cache."""
    with ExitStack() as stack:
        for module in model.modules() if isinstance(model, nn.Module) else ():
            if module._compiled_call_impl is not None:
                stack.enter_context(_replaced(module, "_compiled_call_impl", None))
        yield


@contextmanager
def isolated(backend: object) -> Iterator[None]:
    """Whatever is compiled inside with `backend`, a new object, is forgotten afterwards.

    Dynamo remembers three things about a function: its compiled versions, of which it allows
    eight; which sizes have varied; and whether to skip it.
    """
    with _LOCK, ExitStack() as stack:
        touched = convert_frame.Tracker()
        stack.callback(_forget, touched, backend)
        stack.enter_context(_replaced(convert_frame, "input_codes", touched))
        stack.enter_context(_replaced(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)))
        stack.enter_context(config.patch(recompile_limit=config.accumulated_recompile_limit))
        yield


def comparable_with_eager(inductor: bool) -> AbstractContextManager[Any]:
    """Compile errors surface, and Inductor draws the random numbers that eager draws."""
    stack = ExitStack()
    stack.enter_context(config.patch(suppress_errors=False))
    if inductor:
        from torch._inductor import config as inductor_config

        stack.enter_context(inductor_config.patch(fallback_random=True))
    return stack


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _forget(touched: convert_frame.Tracker, backend: object) -> None:
    with convert_frame.compile_lock:
        for reference in touched.seen:
            if code := reference():
                _forget_code(code, backend)


def _forget_code(code: CodeType, backend: object) -> None:
    entries = frames._debug_get_cache_entry_list(code)
    ours = [
        entry
        for entry in entries
        if getattr(innermost_backend(entry.backend), "compiler_fn", None) is backend
    ]
    if len(ours) == len(entries):
        frames.reset_code(code)
        return
    for entry in ours:
        guards: Any = entry.guard_manager
        if getattr(guards, "extra_state", None) is not None:
            guards.extra_state.invalidate(entry, _tombstone())
    # Dynamo looked at this code, so it was not skipping it before.
    default = frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(default, default))
    convert_frame.input_codes.add(code)


def _tombstone() -> DeletedGuardManagerWrapper:
    """An entry cannot be removed. But one tied to an object that no frame holds does not count."""
    guards = DeletedGuardManagerWrapper("compiled by fuserope.explain")
    guards.id_matched_objs = {"<fuserope>": weakref.ref(_tombstone)}
    return guards
