"""A copy of a call that can be made again and again, with the same state at the same addresses.

A cache would otherwise grow or overflow, and a new copy for each call would replay no CUDA graph.
"""

from __future__ import annotations

import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import CellType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fuserope.compat.dispatch import version_of
from fuserope.compat.isolation import uncompiled, without_inplace_compiles
from fuserope.graph.walk import reached
from fuserope.testing.copies import Call, copy_function, copying, is_plain_tensor, named_values
from fuserope.testing.differences import Observed, reachable


class Rewinding:
    """Copies a call with every object that its function names, such as a cache or an optimizer."""

    def __init__(self, given: Call) -> None:
        fn, memo = uncompiled(given.fn), dict[int, Any]()
        inner = fn.func if isinstance(fn, functools.partial) else fn
        with ExitStack() as stack:
            for module in modules(given._replace(fn=fn)).values():
                if isinstance(module, nn.modules.lazy.LazyModuleMixin):
                    raise ValueError("call a model with lazy modules once before you compare it")
                stack.enter_context(without_inplace_compiles(module))
            with copying(fn):
                copy_function(inner, memo, _state)
                self.call = Call(*copy.deepcopy((fn, given.args, dict(given.kwargs)), memo))
        pairs = [(x, memo[id(x)]) for x in memo.get(id(memo), ())]
        self._originals = [x for x, _ in pairs if is_plain_tensor(x)]
        self._marks = self._write_marks()
        lazy = {id(x.state) for _, x in pairs if isinstance(x, torch.optim.Optimizer)}
        self._steps = [step for pair in pairs if id(pair[1]) not in lazy for step in _undo(*pair)]
        self._steps += (step for x in memo.values() for step in _rebind(x))
        self._lazy_steps = [step for pair in pairs if id(pair[1]) in lazy for step in _undo(*pair)]

    def reset_optimizers(self) -> None:
        """`rewind` keeps the state that an optimizer has made, so that no first step is timed."""
        for step in self._lazy_steps:
            step()

    def rewind(self) -> None:
        if self._write_marks() != self._marks:
            raise ValueError(
                "compare=True runs on copies, but the call has written to an original tensor, as "
                "through a global of a method; pass its owner as an argument, and use that"
            )
        with torch.no_grad():
            for step in self._steps:
                step()

    def named_tensors(self) -> Observed:
        """The tensors inside what the function names, and their gradients."""
        found = reachable(_named(self.call.fn))
        return {name: x for name, x in found if isinstance(x, Tensor)}

    def _write_marks(self) -> list[tuple[int | None, int]]:
        return [(version_of(x), id(x.grad if x.is_leaf else None)) for x in self._originals]


def modules(call: Call) -> dict[str, nn.Module]:
    """All modules of a call, by their paths. Those of a model that is itself called start at it."""
    fn = call.fn.func if isinstance(call.fn, functools.partial) else call.fn
    roots = {"self": getattr(fn, "__self__", fn), **_named(fn), "partial": call.fn}
    found = reachable(roots | {"args": call.args, "kwargs": call.kwargs})
    paths = {name: x for name, x in found if isinstance(x, nn.Module)}
    return {"" if name == "self" else name.removeprefix("self."): x for name, x in paths.items()}


def _state(fn: Callable[..., Any]) -> dict[str, Any]:
    """What a function names, but for classes, Python modules and sentinels."""
    values = named_values(fn).items()
    return {
        n: x for n, x in values if not isinstance(x, type | ModuleType) and type(x) is not object
    }


def _named(fn: Callable[..., Any]) -> dict[str, Any]:
    """The state of a function, and of the functions that it names."""
    if not isinstance(fn := fn.func if isinstance(fn, functools.partial) else fn, FunctionType):
        return {}
    functions = reached([fn], lambda f: (x for x in _state(f).values() if type(x) is FunctionType))
    found: dict[str, Any] = {}
    for function in functions:
        for name, x in _state(function).items():
            found[name if found.get(name, x) is x else f"{function.__name__}.{name}"] = x
    return found


def _undo(original: Any, twin: Any) -> Iterator[Callable[[], Any]]:
    """The steps that give one copied object its present state again."""
    if is_plain_tensor(twin):
        yield functools.partial(_refill_tensor, twin, twin.detach(), original)
    elif isinstance(twin, torch.Generator):
        yield functools.partial(twin.set_state, twin.get_state())
    elif not isinstance(twin, Tensor):
        for container in (twin, getattr(twin, "__dict__", None)):
            if isinstance(container, dict | list | set | deque):
                yield functools.partial(_refill, container, _items(container))


def _rebind(twin: Any) -> Iterator[Callable[[], Any]]:
    """The steps that undo a copied function's `global` and `nonlocal` assignments."""
    if isinstance(twin, CellType):
        yield functools.partial(setattr, twin, "cell_contents", twin.cell_contents)
    elif isinstance(twin, FunctionType) and "__name__" not in twin.__globals__:
        yield functools.partial(twin.__globals__.update, dict(twin.__globals__))


def _refill_tensor(twin: Tensor, memory: Tensor, original: Tensor) -> None:
    distinct = tuple(slice(None if stride else 1) for stride in memory.stride())
    memory[distinct] = original[distinct]
    if not twin.is_set_to(memory):
        twin.data = memory
    if twin.is_leaf and twin.requires_grad:
        twin.grad = None if original.grad is None else original.grad.clone()


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, items: list[Any]) -> None:
    """Dynamo's guards are slower on a dict that has been written, so only a changed one is."""
    now = _items(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)
