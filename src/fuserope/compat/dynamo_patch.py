"""The one patch of Dynamo, which keeps read-backs in the graph and libraries on their eager path.

A read-back inside a loop makes Dynamo give up on the whole frame before any backend is called, so
no backend can repair it. `install` therefore wraps `compile_frame`. A frame of one of our backends
is traced under an `Observer`, which may capture read-backs and may ask for another attempt with
fewer of them. With none captured the trace is the stock one. Other backends' frames pass through.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any, Literal, Protocol

import torch
from torch import fx

from fuserope.compat import value_guards
from fuserope.compat.collector import young_objects_only
from fuserope.compat.frames import Frame, made_by_the_frame, stack_of
from fuserope.compat.library_paths import PathObserver, stepper
from fuserope.compat.value_guards import GuardedValue, guard_value
from fuserope.compat.versions import private, signature_mismatch

convert_frame = private("torch._dynamo.convert_frame")
variables = private("torch._dynamo.variables")
_TENSOR = "torch._dynamo.variables:TensorVariable"
_TRACER = "torch._dynamo.output_graph:SubgraphTracer"
_SIDE_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_NEEDED = (
    "torch._dynamo.convert_frame:compile_frame"
    "(code, globals, locals, builtins, closure, compiler_fn, one_graph)",
    f"{_TENSOR}.call_method(self, tx, name, args, kwargs)",
    f"{_TRACER}.create_proxy(self, kind, target, args, kwargs)",
    f"{_SIDE_EFFECTS}.check_allowed_side_effect(self, item)",
    "torch._dynamo.variables.builder:wrap_fx_proxy(tx, proxy)",
    f"{_TRANSLATOR}.step(self)",
    *value_guards.NEEDED,
    "torch._dynamo.config:enable_dynamo_decompositions",
)
SKIPS = private("torch._dynamo.exc.Unsupported", ()), private("torch._dynamo.exc.SkipFrame", ())
# These instructions change only the temporaries of a comprehension or of a call.
_TEMPORARIES = {"FOR_ITER", "LIST_APPEND", "LIST_EXTEND", "DICT_MERGE", "DICT_UPDATE", "MAKE_CELL"}


class Observer(Protocol):
    """Follows the tracing of one frame, through all of its attempts."""

    @property
    def paths(self) -> PathObserver: ...

    def read_back(
        self, method: str, tensor: fx.Node, stack: Sequence[Frame], stock_captures: bool
    ) -> Literal["scalar", "lengths"] | GuardedValue | None:
        """How to trace `tensor.item()` or `.tolist()`; None leaves it to Dynamo.

        "scalar" makes an `item` node. "lengths" makes a `clone` node, and a list that holds it.
        """

    def created(self, node: fx.Node, stack: Iterable[Frame]) -> None:
        """Dynamo has made `node`, and will compute its fake value next."""

    def side_effect(self, code: CodeType, appends: bool, local: bool) -> None:
        """`code` changes a Python object: perhaps a new list, or a dict of its own call."""

    def finish(self, module: fx.GraphModule) -> None:
        """The backend will get `module` next."""

    def retry(self, error: Exception, may_break: bool) -> bool:
        """The attempt has failed. Returns whether another may do better."""

    @property
    def speculating(self) -> bool:
        """Whether this attempt has captured anything."""


Start = Callable[[Any, Mapping[str, Any]], Observer | None]
"""Given a backend and its `options`, returns an observer, or None for stock behaviour."""


def incompatibility() -> str | None:
    """Why the patch does not fit this version of torch, if it does not."""
    return signature_mismatch(*_NEEDED)


def install(start: Start) -> None:
    """Wrap `compile_frame`, once, unless there is an `incompatibility`."""
    if incompatibility():
        return
    stock = convert_frame.compile_frame
    if getattr(stock, "patched_by_fuserope", False):
        return
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        compiler = call.arguments["compiler_fn"]
        observer = None if call.arguments.get("export") else start(*_unwrap(compiler))
        if observer is None:
            return stock(*args, **kwargs)
        call.arguments["compiler_fn"] = _Observed(compiler, observer)
        while True:
            try:
                with _hooks(), _quiet(observer), young_objects_only():
                    return stock(*call.args, **call.kwargs)
            except Exception as error:
                if not observer.retry(error, not call.arguments["one_graph"]):
                    raise

    compile_frame.patched_by_fuserope = True  # type: ignore[attr-defined]
    convert_frame.compile_frame = compile_frame


def last_read_back(module: fx.GraphModule) -> tuple[str, int] | None:
    """The file and line of the `.item()` at which Dynamo ended this graph, if it did."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    if reason and reason.user_stack and ("Tensor.item()" in reason.reason):
        return reason.user_stack[-1].filename, reason.user_stack[-1].lineno
    return None


def _unwrap(compiler: Any) -> tuple[Any, Mapping[str, Any]]:
    """The backend inside the wrappers of Dynamo, DDP and `torch.compile`, and its options."""
    options: Mapping[str, Any] = {}
    while True:
        if isinstance(compiler, torch._TorchCompileWrapper):
            options, compiler = compiler.kwargs.get("options", {}), compiler.compiler_fn
        elif inner := getattr(getattr(compiler, "__self__", None), "backend_compile_fn", None):
            compiler = inner
        elif type(compiler).__name__ == "WrapBackendDebug":
            compiler = compiler._torchdynamo_orig_backend
        else:
            return compiler, options


class _Observed:
    """Stands in for the backend. The hooks find the observer through it."""

    def __init__(self, compiler: Any, observer: Observer) -> None:
        self.compiler, self.observer = compiler, observer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.compiler, name)

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        self.observer.finish(module)
        if self.observer.speculating:  # Inductor traces the `item` nodes again.
            shapes: Any = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
            shapes.settings = dataclasses.replace(shapes.settings, allow_scalar_outputs=True)
        return self.compiler(module, inputs)


def _observer(output: Any) -> Observer | None:
    compiler = getattr(output, "compiler_fn", None)
    return compiler.observer if isinstance(compiler, _Observed) else None


def _paths(tx: Any) -> PathObserver | None:
    observer = _observer(tx.output)
    return observer.paths if observer else None


@contextmanager
def _hooks() -> Iterator[None]:
    """Dynamo's compile lock is held meanwhile, so no other thread sees these."""
    with ExitStack() as stack:
        for path, name, hook in (
            (_TENSOR, "call_method", _call_method),
            (_TRACER, "create_proxy", _create_proxy),
            (_SIDE_EFFECTS, "check_allowed_side_effect", _check_side_effect),
            (_TRANSLATOR, "step", functools.partial(stepper, observer_of=_paths)),
        ):
            owner = pkgutil.resolve_name(path)
            stock = getattr(owner, name)
            if not getattr(stock, "patched_by_fuserope", False):
                wrapper = functools.wraps(stock)(hook(stock))
                wrapper.patched_by_fuserope = True  # type: ignore[attr-defined]
                stack.callback(setattr, owner, name, stock)
                setattr(owner, name, wrapper)
        yield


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


def _call_method(stock: Any) -> Any:
    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        factor = kwargs.get("value", kwargs.get("alpha"))
        if isinstance(factor, variables.ConstantVariable) and _observer(tx.output):
            # Dynamo would split `addcmul_(a, b, value=-1)` into ops that round differently.
            with torch._dynamo.config.patch(enable_dynamo_decompositions=False):
                return stock(self, tx, name, args, kwargs)
        observer = _observer(tx.output) if name in ("item", "tolist") else None
        plain = type(self) is variables.TensorVariable and not args and not kwargs
        if observer and plain and tx.output.current_tracer.parent is None:
            captures = tx.one_graph or torch._dynamo.config.capture_scalar_outputs
            kind = observer.read_back(name, self.as_proxy().node, list(stack_of(tx)), captures)
            if isinstance(kind, GuardedValue):
                guard_value(tx.output.shape_env, kind)
                return variables.ConstantVariable.create(kind.value)
            if kind == "scalar":
                return _add_call(tx, "item", self)
            if kind == "lengths":
                copy = _add_call(tx, "clone", self)
                return variables.ListVariable(
                    [copy], mutation_type=variables.base.ValueMutationNew()
                )
        return stock(self, tx, name, args, kwargs)

    return call_method


def _add_call(tx: Any, method: str, tensor: Any) -> Any:
    proxy = tx.output.create_proxy("call_method", method, (tensor.as_proxy(),), {})
    allowed, tx.fake_mode.allow_scalar_outputs = tx.fake_mode.allow_scalar_outputs, True
    try:
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            return variables.builder.wrap_fx_proxy(tx, proxy)
    finally:
        tx.fake_mode.allow_scalar_outputs = allowed


def _create_proxy(stock: Any) -> Any:
    def create_proxy(self: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = stock(self, *args, **kwargs)
        if observer := _observer(self.output_graph):
            observer.created(proxy.node, stack_of(self.output_graph.current_tx))
        return proxy

    return create_proxy


def _check_side_effect(stock: Any) -> Any:
    def check_allowed_side_effect(self: Any, item: Any) -> Any:
        output = self.output_graph_weakref()
        if (observer := _observer(output)) and observer.speculating:
            instruction = output.current_tx.current_instruction.opname
            new_cell = isinstance(item, variables.CellVariable) and instruction != "STORE_DEREF"
            if instruction not in _TEMPORARIES and not new_cell:
                tx = output.current_tx
                appends = type(item) is variables.ListVariable and item.source is None
                local = type(item) is variables.ConstDictVariable and made_by_the_frame(tx, item)
                observer.side_effect(tx.f_code, appends, local)
        return stock(self, item)

    return check_allowed_side_effect
