"""Guards on values that Python needs while Dynamo traces, and that only tensors can tell."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fuserope.compat.artifacts import dump_graph, is_packaging, load_graph
from fuserope.compat.symbols import expression, has_guards
from fuserope.compat.tracing import python_source
from fuserope.compat.versions import signature_mismatch

NEEDED = (
    "torch._dynamo.guards:GuardBuilder.add_python_lambda_leaf_guard_to_root"
    "(self, code_parts, verbose_code_parts, closure_vars)",
    "torch._dynamo.source:GlobalStateSource",
)
OWN_GUARD = "fuserope"
"""The text of each of our guards begins so."""


class GuardedValue(NamedTuple):
    """A tensor's `tolist()`, which a few ops compute from the inputs of the graph."""

    value: Any
    inputs: Sequence[fx.Node]
    """Placeholders, and nodes that give sizes."""
    recipe: fx.GraphModule
    steps: Sequence[fx.Node]
    """The nodes of Dynamo's graph that `recipe` copies."""
    waits: bool
    """Whether reading it waits for a GPU."""
    on_host: bool
    """Whether `recipe` takes copies of the inputs on the CPU."""
    written: Sequence[fx.Node]
    """The placeholders that the graph has written to so far. No input may overlap them."""


def can_install_guards() -> bool:
    """Whether any function can be a guard. In an artifact, only one that can be pickled can."""
    return has_guards() and not is_packaging() and not signature_mismatch(*NEEDED)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def overlap(inputs: Sequence[Any], written: Sequence[torch.Tensor]) -> bool:
    """Whether the storage of a tensor among `inputs` meets that of a `written` one."""

    def spans(values: Sequence[Any]) -> list[tuple[int, int]]:
        memories = (x.untyped_storage() for x in values if isinstance(x, torch.Tensor))
        return [(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in memories]

    pairs = itertools.product(spans(written), spans(inputs)) if written else ()
    return any(start < other_end and other < end for (start, end), (other, other_end) in pairs)


class _GivesValue:
    """All versions of a frame share one read-back, and a CUDA graph's capture gets none."""

    def __init__(
        self, name: str, recipe: fx.GraphModule | bytes, value: Any, waits: bool, on_host: bool
    ) -> None:
        self.recipe = load_graph(recipe) if isinstance(recipe, bytes) else recipe
        self.name, self.value, self.waits, self.on_host = name, value, waits, on_host

    def __reduce__(self) -> Any:
        settings = self.value, self.waits, self.on_host
        return type(self), (self.name, dump_graph(self.recipe), *settings)

    def __call__(self, frame: dict[str, Any], inputs: Any, written: Any) -> bool:
        if (self.waits and is_capturing()) or overlap(inputs, written):
            return False
        if self.name not in frame:  # Dynamo makes this dictionary anew for each call
            if self.on_host:
                inputs = host_copies(inputs, frame.setdefault("___copies", {}))
            frame[self.name] = self.recipe.forward(*inputs).tolist()
        return bool(frame[self.name] == self.value)


def host_copies(inputs: Sequence[Any], known: dict[Any, Any]) -> list[Any]:
    """`inputs` with each tensor on the CPU. `known` keeps the copies for the next guard."""
    for x in inputs:
        if isinstance(x, torch.Tensor) and x not in known:
            known[x] = x.cpu()
    return [known[x] if isinstance(x, torch.Tensor) else x for x in inputs]


def guard_value(shapes: Any, known: GuardedValue) -> None:
    """Keep the compiled frame for calls that give the same value."""
    if known.inputs:
        inputs, written = (
            ", ".join(_source(shapes, node) for node in nodes)
            for nodes in (known.inputs, known.written)
        )
        name = "___value_" + hashlib.sha256((known.recipe.code + inputs).encode()).hexdigest()[:12]
        check = _GivesValue(name, known.recipe, known.value, known.waits, known.on_host)
        text = f"fuserope compiled the path for which a test of {inputs} gives {known.value}"
        call = f"{name}(L, [{inputs}], [{written}])"
        _install(make_guard([call], text, {name: check}, _add_read_back))


def guard_capturing() -> None:
    condition = f"___is_capturing() == {is_capturing()}"
    text = f"a CUDA graph is {'' if is_capturing() else 'not '}being captured"
    _install(make_guard([condition], text, {"___is_capturing": is_capturing}))


def install_guard(name: str, check: Callable[..., bool], arguments: str, text: str) -> None:
    """Keep the frame being compiled for the calls in which `check(arguments)` is true."""
    compiling = torch._guards.CompileContext.current_compile_id
    frame = compiling()

    def holds(*args: Any) -> bool:
        """Dynamo raises if a new guard fails, as it may when another thread is at work."""
        return check(*args) or (frame is not None and compiling() == frame)

    _install(make_guard([f"{name}({arguments})"], text, {name: holds}))


def _install(guard: Any) -> None:
    torch._dynamo.guards.install_guard(guard)


def _add_check(
    builder: Any, guard: Any, conditions: Sequence[str], text: str, scope: Mapping[str, Any]
) -> None:
    names = {**torch._dynamo.guards._get_closure_vars(), **scope}
    builder.add_python_lambda_leaf_guard_to_root(conditions, [text], closure_vars=names)


def _add_read_back(*args: Any, **kwargs: Any) -> None:
    """Dynamo sorts guards by their function's line, so this one waits for the GPU last."""
    _add_check(*args, **kwargs)


def make_guard(
    conditions: Sequence[str], text: str, scope: Mapping[str, Any], add: Any = _add_check
) -> Any:
    """A guard of Python expressions over `scope` and the frame. It runs after Dynamo's own."""
    text = text if text.startswith(OWN_GUARD) else f"{OWN_GUARD}: {text}"
    create = functools.partial(add, conditions=conditions, text=text, scope=scope)
    return torch._dynamo.source.GlobalStateSource().make_guard(create)


def size_source(shapes: Any, expr: Any) -> str:
    """Code that computes an expression of size symbols from the frame's variables."""
    symbols = sorted(expr.free_symbols, key=str)
    sources = ", ".join(shapes.var_to_sources[symbol][0].name for symbol in symbols)
    return f"(lambda {', '.join(map(str, symbols))}: {python_source(expr)})({sources})"


def _source(shapes: Any, node: fx.Node) -> str:
    """Code that gives the value of `node`, from the frame's variables."""

    def text(number: Any) -> str:
        if isinstance(number, tuple):
            return f"({''.join(f'{text(item)}, ' for item in number)})"
        return size_source(shapes, expression(number))

    value = node.meta["example_value"]
    return node.meta["grapharg"].source.name if isinstance(value, torch.Tensor) else text(value)
