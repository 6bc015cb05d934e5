"""The guards that Dynamo leaves out to save time: on hooks, and on the metadata of weights.

It ignores a hook that is added after compiling, and a `forward` that is replaced on a class. It
skips a tensor while the dict that holds it is unchanged, and so misses `.half()`, `.to(...)` and
`.data = ...`. Its own guards for these cost several times as much as the function generated here.
While none of the dicts of a deep model changes, that function need not walk its modules.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as modules

from fuserope.compat import dict_watcher
from fuserope.compat.artifacts import is_packaging
from fuserope.compat.guard_code import FrameFunction, Variables
from fuserope.compat.tracing import pytree
from fuserope.compat.value_guards import make_guard

NEEDED = (
    "torch._C._dynamo.guards:TensorGuards",
    "torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT",
    "torch._dynamo.source:LocalSource",
)
_ARGUMENT = re.compile(r"L\['\w+'\](\[('\w+'|\d+)\])*")
MIN_WATCHED = 128
"""With fewer hook tables and weights, walking to them takes no longer."""
Sizes = Sequence[Sequence[int | None]]


def guard_modules(output: Any) -> None:
    """Add the guard to the `OutputGraph` of a frame that has been traced."""
    hooks: dict[str, None] = {}
    tensors, kinds, conditions, names = {}, set(), [], Variables(output)
    has_backward = torch.is_grad_enabled() or _has_history(output.graph)
    for guard in output.guards:
        source, kind = guard.originating_source, guard.create_fn_name()
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and source.member.endswith("_hooks"):
            if has_backward or "backward" not in source.member:
                attributes = names.define(f"{names.of(source.base)}.__dict__")
                hooks[names.define(f"{attributes}[{source.member!r}]")] = None
            kinds.add(type(names.value(source.base)))
        elif kind == "TENSOR_MATCH" and not isinstance(source, torch._dynamo.source.LocalSource):
            tensor = names.value(source)
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                tensors[id(tensor)] = source
        elif kind in ("CONSTANT_MATCH", "EQUALS_MATCH") and _ARGUMENT.fullmatch(source.name):
            number = names.value(source)  # Dynamo takes -0.0 for 0.0
            if type(number) is float and not number:
                conditions.append(f"repr({source.name}) == '{number}'")
    if not (tensors or hooks or conditions):
        return
    scope: dict[str, Any] = {"___count_global_hooks": _count_global_hooks}
    if hooks:
        conditions.append(f"___count_global_hooks() == {_count_global_hooks()}")
    if kinds and not is_packaging():  # an artifact cannot hold the identity of a function
        forwards = [(kind, kind.forward) for kind in kinds]
        scope["___same_classes"] = lambda: all(kind.forward is old for kind, old in forwards)
        conditions.append("___same_classes()")
    sources = sorted(tensors.values(), key=lambda x: not names.is_held(names.of(x)))
    layouts = [output.input_source_to_sizes_strides[x] for x in sources]
    sizes, strides = ([_static(x[key]) for x in layouts] for key in ("size", "stride"))
    scope["___same_metadata"] = _SameMetadata(sizes, strides)

    def function(tables: Iterable[str], weights: Iterable[str]) -> FrameFunction:
        metadata = [f"___same_metadata({', '.join(weights)})"] * bool(tensors)
        parts = [*(f"not {table}" for table in tables), *conditions, *metadata]
        return FrameFunction(names.body(" and ".join(parts)), scope)

    weights = list(map(names.of, sources))
    check: Callable[..., bool] = (whole := function(hooks, weights))
    if sum(map(names.is_held, [*hooks, *weights])) >= MIN_WATCHED and not is_packaging():
        others = ["*held", *filterfalse(names.is_held, weights)]
        rest = function(filterfalse(names.is_held, hooks), others)
        check = _Watched(whole, rest, names, hooks, weights)
    text = "fuserope expects the same hooks, `forward`s, kinds of weights and signs of zeros"
    output.guards.add(make_guard(["___same_modules(L, G)"], text, {"___same_modules": check}))


class _Watched:
    """Does the `whole` check, or only its `rest` while no dict of the modules has changed.

    The rest gets those of the `weights` that such dicts hold. Equal models share the guard.
    """

    def __init__(
        self,
        whole: FrameFunction,
        rest: FrameFunction,
        names: Variables,
        hooks: Iterable[str],
        weights: Iterable[str],
    ) -> None:
        tables, held = (list(filter(names.is_held, x)) for x in (hooks, weights))
        roots, dicts = names.dicts_around([*tables, *held])
        key = "".join(f"id({root}), " for root in roots)
        lists = dicts + tables, held, names.owners_of(dicts)
        parts = ", ".join(f"[{', '.join(x)}]" for x in lists)
        self.key, self.parts = (FrameFunction(names.body(x), {}).hold for x in (key, parts))
        self.whole, self.rest = whole.hold, rest.hold
        self.changes, self.weights = -1, dict[Any, Callable[[], tuple[Any, ...]]]()

    def __call__(self, *frame: Any) -> bool:
        if self.changes != (changes := dict_watcher.changes.value):
            self.changes, self.weights = changes, {}  # they may change in every call
        elif borrow := self.weights.get(key := self.key(*frame)):
            weights = borrow()
            if dict_watcher.changes.value == changes:
                return bool(self.rest(*frame, weights))
        elif dict_watcher.can_watch() and self.whole(*frame):
            dict_watcher.watch(dicts := self.parts(*frame)[0])
            again, weights, owners = self.parts(*frame)  # another thread may have been at work
            if all(map(operator.is_, dicts, again)) and self.whole(*frame):
                self.weights[key] = dict_watcher.borrowed(weights, owners, changes)
        return bool(self.whole(*frame))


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
