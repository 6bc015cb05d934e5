"""The patch of Dynamo that keeps its trace faithful to the program, and read-backs in it.

Both are decided before any backend is called, so `install` wraps `compile_frame`. A frame of ours
is traced with hooks in place, under an `Observer`, which may ask for another attempt. The frames of
other backends pass through.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, Literal, Protocol
from unittest.mock import patch

import torch
from torch import fx

from fuserope.compat import (
    autograd_function,
    checkpoint,
    dynamic_inputs,
    dynamo_rewrites,
    flex_attention,
    inner_compiles,
    library_paths,
    module_guards,
    value_guards,
)
from fuserope.compat.artifacts import saving_for
from fuserope.compat.collector import without_full_gc
from fuserope.compat.frames import Frame, made_by_the_frame, stack_of
from fuserope.compat.hooks import SIDE_EFFECT, PathObserver, exc, setting, unwrap, variables
from fuserope.compat.imports import when_imported
from fuserope.compat.recompiles import own_size_guards
from fuserope.compat.value_guards import GuardedValue, guard_value
from fuserope.compat.versions import private, signature_mismatch

convert_frame = private("torch._dynamo.convert_frame")
_NEEDED = (
    "torch._dynamo.convert_frame:compile_frame"
    "(code, globals, locals, builtins, closure, compiler_fn, one_graph)",
    "torch._dynamo.variables.builder:wrap_fx_proxy(tx, proxy)",
    *value_guards.NEEDED,
    *module_guards.NEEDED,
    *(f"torch._dynamo.config:{name}" for name in dynamo_rewrites.CONFIG),
)
_PARTS = library_paths, dynamo_rewrites, inner_compiles, flex_attention, checkpoint
_PATH_HOOKS = [hook for part in (*_PARTS, autograd_function) for hook in part.HOOKS.items()]
# These instructions change only the temporaries of a comprehension or of a call.
_TEMPORARIES = {"FOR_ITER", "LIST_APPEND", "LIST_EXTEND", "DICT_MERGE", "DICT_UPDATE", "MAKE_CELL"}


class Observer(Protocol):
    """Follows the tracing of one frame, through all of its attempts."""

    @property
    def paths(self) -> PathObserver | None:
        """The observer of branches. None if the trace may differ from the uncompiled program."""

    def read_back(
        self, method: str, tensor: fx.Node, stack: Sequence[Frame], dynamo_captures: bool
    ) -> Literal["scalar", "lengths"] | GuardedValue | None:
        """How to trace `tensor.item()` or `.tolist()`; None leaves it to Dynamo.

        "scalar" makes an `item` node. "lengths" makes a `clone` node, and a list that holds it.
        """

    def created(self, node: fx.Node, stack: Sequence[Frame]) -> None:
        """Called when Dynamo has made `node`, before it computes its fake value."""

    def side_effect(self, code: CodeType, appends: bool, local: bool) -> None:
        """Called when `code` changes a Python object: perhaps a new list, or its own dict."""

    def finish(self, module: fx.GraphModule) -> None:
        """The backend will get `module` next."""

    def retry(self, error: Exception, may_break: bool) -> bool:
        """The attempt has failed. Returns whether another may do better, or raises `skip_frame`."""

    @property
    def speculating(self) -> bool:
        """Whether this attempt has captured anything."""


Start = Callable[[Any, Mapping[str, Any]], Observer | None]
"""Given a backend and its `options`, returns an observer, or None to leave Dynamo as it is."""

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def incompatibility() -> str | None:
    """Why the patch does not fit this version of torch, if it does not."""
    return signature_mismatch(*_NEEDED, *_READ_BACK_HOOKS)


def missing_hook() -> str | None:
    """Why a trace may differ from the uncompiled program on this version of torch, if it may."""
    return incompatibility() or signature_mismatch(*(target for target, _ in _PATH_HOOKS))


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, (exc.Unsupported, exc.UserError, exc.SkipFrame))


def is_failed_op(error: Exception) -> bool:
    """Whether a call has raised on fake values."""
    return isinstance(error, exc.TorchRuntimeError)


def skip_frame(cause: str, in_backend: bool = False) -> Exception:
    """The error on which Dynamo runs a frame uncompiled."""
    return exc.SkipFrame(cause) if in_backend else exc.Unsupported(cause, "fuserope", True)


def install(start: Start) -> None:
    """Wrap `compile_frame`, once, unless there is an `incompatibility`."""
    if incompatibility():
        return
    original = convert_frame.compile_frame
    if getattr(original, "patched_by_fuserope", False):
        return
    signature = inspect.signature(original)

    @functools.wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        compiler = call.arguments["compiler_fn"]
        backend = unwrap((not _observer.get() and saving_for.get()) or compiler)
        observer = None if call.arguments.get("export") else start(*backend)
        with setting(_observer, observer):
            if observer is None:
                return original(*args, **kwargs)
            call.arguments["compiler_fn"] = _Observed(compiler, observer)
            while True:
                try:
                    with _hooks(observer), _quiet(observer), without_full_gc():
                        result = original(*call.args, **call.kwargs)
                except Exception as error:
                    if not observer.retry(error, not call.arguments["one_graph"]):
                        raise
                else:
                    module_guards.guard_modules(result.tracer_output.output_graph)
                    return result

    compile_frame.patched_by_fuserope = True  # type: ignore[attr-defined]
    convert_frame.compile_frame = compile_frame
    when_imported("torch._dynamo.aot_compile", _pass_on_the_backend)


def _pass_on_the_backend(module: Any) -> None:
    """Patch `aot_compile` to note its backend, which it does not tell Dynamo."""
    name = "aot_compile_fullgraph"
    if signature_mismatch(f"{module.__name__}:{name}(model, example_inputs, hooks, backend)"):
        return
    original = getattr(module, name)

    @functools.wraps(original)
    def aot_compile(*args: Any, **kwargs: Any) -> Any:
        backend = inspect.signature(original).bind(*args, **kwargs).arguments["backend"]
        with setting(saving_for, backend):
            return original(*args, **kwargs)

    setattr(module, name, aot_compile)


def last_read_back(module: fx.GraphModule) -> tuple[str, int] | None:
    """The file and line of the `.item()` at which Dynamo ended this graph, if it did."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    if reason and reason.user_stack and ("Tensor.item()" in reason.reason):
        return reason.user_stack[-1].filename, reason.user_stack[-1].lineno
    return None


class _Observed:
    """Stands in for the backend."""

    def __init__(self, compiler: Any, observer: Observer) -> None:
        self.compiler, self.observer = compiler, observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiler, name)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.observer.finish(module)
        shapes: Any = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
        if self.observer.speculating:  # Inductor traces the `item` nodes again.
            shapes.settings = dataclasses.replace(shapes.settings, allow_scalar_outputs=True)
        with own_size_guards(shapes):
            return self.compiler(module, inputs)


@contextmanager
def _hooks(observer: Observer) -> Iterator[None]:
    """Install all hooks for the block. Dynamo's compile lock keeps other threads from them."""
    with ExitStack() as stack:
        for target, hook in _READ_BACK_HOOKS.items():
            stack.enter_context(_hooked(target, hook, observer, observer))
        if observer.paths and not missing_hook():
            stack.enter_context(torch._dynamo.config.patch(dynamo_rewrites.CONFIG))
            for target, hook in _PATH_HOOKS:
                stack.enter_context(_hooked(target, hook, observer, observer.paths))
        if observer.paths and not signature_mismatch(*dynamic_inputs.NEEDED, *dynamic_inputs.HOOKS):
            stack.enter_context(dynamic_inputs.without_duck_sizing())
            for target, hook in dynamic_inputs.HOOKS.items():
                stack.enter_context(_hooked(target, hook, observer, None))
        yield


def _hooked(target: str, hook: Any, observer: Observer, subject: Any) -> Any:
    """Replace a method by `hook(original, subject, ...)`, but not for a compile inside this one."""
    path, _, name = target.partition("(")[0].rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)
    static = isinstance(inspect.getattr_static(owner, name), staticmethod)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if _observer.get() is observer:
            return hook(original, subject, *args, **kwargs)
        return original(*args, **kwargs)

    return patch.object(owner, name, staticmethod(method) if static else method)


@contextmanager
def _quiet(observer: Observer) -> Iterator[None]:
    """Keep torch from logging data-dependent errors that only the speculation has caused."""
    logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    thread = threading.get_ident()

    def keep(record: logging.LogRecord) -> bool:
        ours = observer.speculating and record.thread == thread
        return not (ours and record.levelno >= logging.WARNING)

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _call_method(
    original: Any, observer: Observer, self: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    plain = type(self) is variables.TensorVariable and not args and not kwargs
    if name in ("item", "tolist") and plain and tx.output.current_tracer.parent is None:
        captures = tx.one_graph or torch._dynamo.config.capture_scalar_outputs
        kind = observer.read_back(name, self.as_proxy().node, list(stack_of(tx)), captures)
        if isinstance(kind, GuardedValue):
            guard_value(tx.output.shape_env, kind)
            return variables.ConstantVariable.create(kind.value)
        if kind == "scalar":
            return _add_call(tx, "item", self)
        if kind == "lengths":
            copy = _add_call(tx, "clone", self)
            return variables.ListVariable([copy], mutation_type=variables.base.ValueMutationNew())
    return original(self, tx, name, args, kwargs)


def _add_call(tx: Any, method: str, tensor: Any) -> Any:
    proxy = tx.output.create_proxy("call_method", method, (tensor.as_proxy(),), {})
    allowed = patch.object(tx.fake_mode, "allow_scalar_outputs", True)
    with allowed, torch._dynamo.config.patch(capture_scalar_outputs=True):
        return variables.builder.wrap_fx_proxy(tx, proxy)


def _create_proxy(original: Any, observer: Observer, self: Any, *args: Any, **kwargs: Any) -> Any:
    proxy = original(self, *args, **kwargs)
    observer.created(proxy.node, list(stack_of(self.output_graph.current_tx)))
    return proxy


def _check_side_effect(original: Any, observer: Observer, self: Any, item: Any) -> Any:
    if observer.speculating:
        tx = self.output_graph_weakref().current_tx
        instruction = tx.current_instruction.opname
        new_cell = isinstance(item, variables.CellVariable) and instruction != "STORE_DEREF"
        if instruction not in _TEMPORARIES and not new_cell:
            appends = type(item) is variables.ListVariable and item.source is None
            local = type(item) is variables.ConstDictVariable and made_by_the_frame(tx, item)
            observer.side_effect(tx.f_code, appends, local)
    return original(self, item)


_READ_BACK_HOOKS: dict[str, Any] = {
    "torch._dynamo.variables:TensorVariable.call_method"
    "(self, tx, name, args, kwargs)": _call_method,
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy"
    "(self, kind, target, args, kwargs)": _create_proxy,
    SIDE_EFFECT: _check_side_effect,
}
