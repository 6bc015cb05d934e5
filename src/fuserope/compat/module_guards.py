"""The guards that Dynamo leaves out to save time: on hooks, and on the metadata of weights.

It ignores a hook that is added after compiling, and a `forward` that is replaced on a class. It
skips a tensor while the dict that holds it is unchanged, and so misses `.half()`, `.to(...)` and
`.data = ...`. Its own guards for these cost several times as much as the function generated here.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as modules

from fuserope.compat.artifacts import is_packaging
from fuserope.compat.tracing import pytree
from fuserope.compat.value_guards import make_guard

NEEDED = (
    "torch._C._dynamo.guards:TensorGuards",
    "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
    "torch._dynamo.source:LocalSource",
)
_ARGUMENT = re.compile(r"L\['\w+'\](\[('\w+'|\d+)\])*")
_VARIABLE = re.compile(r"___v\d+")
Sizes = Sequence[Sequence[int | None]]


def guard_modules(output: Any) -> None:
    """Add the guard to the `OutputGraph` of a frame that has been traced."""
    hooks: dict[str, None] = {}
    tensors, kinds, zeros, names = {}, set(), [], _Variables(output)
    has_backward = torch.is_grad_enabled() or _has_history(output.graph)
    for guard in output.guards:
        source, kind = guard.originating_source, guard.create_fn_name()
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and source.member.endswith("_hooks"):
            if has_backward or "backward" not in source.member:
                attributes = names.define(f"{names.of(source.base)}.__dict__")
                hooks[f"{attributes}[{source.member!r}]"] = None
            kinds.add(type(names.value(source.base)))
        elif kind == "TENSOR_MATCH" and not isinstance(source, torch._dynamo.source.LocalSource):
            tensor = names.value(source)
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                tensors[id(tensor)] = source, tensor
        elif kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and _ARGUMENT.fullmatch(source.name):
            number = names.value(source)  # Dynamo takes -0.0 for 0.0
            zeros += [f"repr({source.name}) == '{number}'"] * (type(number) is float and not number)
    conditions = [*(f"not {table}" for table in hooks), *zeros]
    scope: dict[str, Any] = {"___count_global_hooks": _count_global_hooks}
    if hooks:
        conditions.append(f"___count_global_hooks() == {_count_global_hooks()}")
    if kinds and not is_packaging():  # an artifact cannot hold the identity of a function
        forwards = [(kind, kind.forward) for kind in kinds]
        scope["___same_classes"] = lambda: all(kind.forward is old for kind, old in forwards)
        conditions.append("___same_classes()")
    if tensors:
        layouts = [output.input_source_to_sizes_strides[x] for x, _ in tensors.values()]
        sizes, strides = ([_static(x[key]) for x in layouts] for key in ("size", "stride"))
        scope["___same_metadata"] = _SameMetadata(sizes, strides)
        conditions.append(
            f"___same_metadata({', '.join(names.of(x) for x, _ in tensors.values())})"
        )
    if conditions:
        text = "fuserope expects the same hooks, `forward`s, kinds of weights and signs of zeros"
        scope = {"___same_modules": _Conditions(names.body(" and ".join(conditions)), scope)}
        output.guards.add(make_guard(["___same_modules(L, G)"], text, scope))


class _Variables:
    """Gives a variable to each of Dynamo's sources, and to each step of the path to it.

    Dynamo would find those common steps in the text of a guard, in seconds for a deep model.
    """

    def __init__(self, output: Any) -> None:
        self.values = {**_builtins(), "L": output.local_scope, "G": output.global_scope}
        self.names: dict[str, str] = {}
        self.code: dict[str, str] = {}

    def of(self, source: Any) -> str:
        if (code := source.name) not in self.names:
            base = getattr(source, "base", None)
            if base is not None and base.name in code:
                code = code.replace(base.name, self.of(base), 1)
            self.names[source.name] = self.define(code)
        return self.names[source.name]

    def define(self, code: str) -> str:
        if code not in self.names:
            name = self.names[code] = f"___v{len(self.code)}"
            self.code[name], self.values[name] = code, eval(code, self.values)
        return self.names[code]

    def value(self, source: Any) -> Any:
        return self.values[self.of(source)]

    def body(self, result: str) -> list[str]:
        """The lines of a function that returns `result`. Only what it uses twice is assigned."""
        uses = Counter(_VARIABLE.findall(result))
        for name, code in reversed(self.code.items()):
            uses.update(_VARIABLE.findall(code) if uses[name] else ())

        def spelled(code: str) -> str:
            return _VARIABLE.sub(
                lambda x: x[0] if uses[x[0]] > 1 else spelled(self.code[x[0]]), code
            )

        shared = [f"{name} = {spelled(code)}" for name, code in self.code.items() if uses[name] > 1]
        return [*shared, f"return {spelled(result)}"]


class _Conditions:
    """A function of a frame's locals and globals, which an artifact can hold."""

    def __init__(self, body: list[str], scope: dict[str, Any]) -> None:
        self.parts, names = (body, scope), _builtins() | scope
        exec("\n    ".join(["def hold(L, G):", *body]), names)
        self.hold = names["hold"]

    def __reduce__(self) -> Any:
        return type(self), self.parts

    def __call__(self, *frame: Any) -> bool:
        return bool(self.hold(*frame))


def _builtins() -> dict[str, Any]:
    """The functions that the name of a source may call."""
    return dict(torch._dynamo.guards._get_closure_vars())


def _has_history(graph: fx.Graph) -> bool:
    """Whether it may turn gradients on, or has an autograd node to attach a backward hook to."""
    if any(name in str(x.target) for x in graph.nodes for name in ("grad_enabled", "inference")):
        return True
    values = pytree.tree_leaves([node.meta.get("example_value") for node in graph.nodes])
    return any(isinstance(x, Tensor) and x.requires_grad and not x.is_leaf for x in values)


def has_global_hooks() -> bool:
    return any(_count_global_hooks())


def _count_global_hooks() -> tuple[int, ...]:
    return (
        len(modules._global_forward_hooks),
        len(modules._global_forward_pre_hooks),
        len(modules._global_backward_hooks),
        len(modules._global_backward_pre_hooks),
    )


def _static(numbers: Sequence[Any]) -> list[int | None]:
    return [n if type(n) is int else None for n in numbers]


class _SameMetadata:
    """Compares tensors with those of its first call, which Dynamo has checked in full."""

    def __init__(self, sizes: Sizes, strides: Sizes) -> None:
        self.sizes, self.strides = sizes, strides
        self.guards: Any = None

    def __reduce__(self) -> Any:
        return type(self), (self.sizes, self.strides)

    def __call__(self, *tensors: Tensor) -> bool:
        if self.guards is None:
            kind: Any = torch._C._dynamo.guards.TensorGuards
            self.guards = kind(
                *tensors, dynamic_dims_sizes=self.sizes, dynamic_dims_strides=self.strides
            )
        return bool(self.guards.check(*tensors))
