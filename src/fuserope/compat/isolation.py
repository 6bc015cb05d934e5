"""Compiling as a fresh process would, with no effect on what this process has compiled.

`torch.compiler.reset` would do the first by throwing away the user's compiled functions.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType, FunctionType, MethodType
from typing import Any
from unittest.mock import patch

from torch import nn

from fuserope.compat.hooks import unwrap
from fuserope.compat.versions import private

frames = private("torch._C._dynamo.eval_frame")
config = private("torch._dynamo.config")
convert_frame = private("torch._dynamo.convert_frame")
eval_frame = private("torch._dynamo.eval_frame")
pgo = private("torch._dynamo.pgo")
OptimizedModule = private("torch._dynamo.eval_frame.OptimizedModule")
innermost_fn = private("torch._dynamo.eval_frame.innermost_fn")
_LOCK = threading.RLock()
FORGOTTEN = "compiled by fuserope.explain"


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given to make `model`; otherwise `model` itself."""
    if isinstance(model, OptimizedModule):
        return uncompiled(model._orig_mod)
    if isinstance(model, MethodType):
        function = uncompiled(model.__func__)
        return model if function is model.__func__ else MethodType(function, model.__self__)
    if isinstance(model, FunctionType) and not getattr(model, "_torchdynamo_disable", False):
        return innermost_fn(model)
    return model


@contextmanager
def without_inplace_compiles(model: Any) -> Iterator[None]:
    """Suspend `Module.compile` and any compiled `forward`: they go to the user's own backend."""
    owner = getattr(model, "__self__", model)
    with ExitStack() as stack:
        for module in owner.modules() if isinstance(owner, nn.Module) else ():
            if module._compiled_call_impl is not None:
                stack.enter_context(patch.object(module, "_compiled_call_impl", None))
            if (forward := uncompiled(module.forward)) != module.forward:
                stack.enter_context(patch.object(module, "forward", forward))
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
        stack.enter_context(patch.object(convert_frame, "input_codes", touched))
        stack.enter_context(patch.object(pgo, "_CODE_STATE", defaultdict(pgo.CodeState)))
        stack.enter_context(config.patch(recompile_limit=config.accumulated_recompile_limit))
        yield


def ignoring_compiles(backend_type: type) -> AbstractContextManager[Any]:
    """Functions that were compiled with a backend of this type run uncompiled.

    The stance "force_eager" would also stop what a library compiles for itself, and
    `flex_attention` would then run another kernel than in the uncompiled model.
    """
    original = eval_frame._callback_from_stance

    def choose(callback: Any) -> Any:
        return None if isinstance(unwrap(callback)[0], backend_type) else original(callback)

    return patch.object(eval_frame, "_callback_from_stance", choose)


def comparable_with_eager(inductor: bool) -> AbstractContextManager[Any]:
    """Compile errors surface, and Inductor draws the random numbers that eager draws."""
    stack = ExitStack()
    stack.enter_context(config.patch(suppress_errors=False))
    if inductor:
        from torch._inductor import config as inductor_config

        stack.enter_context(inductor_config.patch(fallback_random=True))
    return stack


def _forget(touched: Any, backend: object) -> None:
    with convert_frame.compile_lock:
        for reference in touched.seen:
            if code := reference():
                _forget_code(code, backend)


def _forget_code(code: CodeType, backend: object) -> None:
    entries = frames._debug_get_cache_entry_list(code)
    ours = [entry for entry in entries if unwrap(entry.backend)[0] is backend]
    if len(ours) == len(entries):
        frames.reset_code(code)
        return
    for entry in ours:
        guards: Any = entry.guard_manager
        if invalidate := getattr(frames, "_invalidate_cache_entry", None):
            invalidate(guards, _tombstone())
        elif getattr(guards, "extra_state", None) is not None:
            guards.extra_state.invalidate(entry, _tombstone())
    # Dynamo looked at this code, so it was not skipping it before.
    default = frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(default, default))
    convert_frame.input_codes.add(code)


def _tombstone() -> Any:
    """Guards for a cache entry that cannot be removed, so that it neither matches nor counts."""
    from torch._dynamo.guards import DeletedGuardManagerWrapper

    guards = DeletedGuardManagerWrapper(FORGOTTEN)
    guards.id_matched_objs = {"<fuserope>": weakref.ref(_tombstone)}
    return guards
