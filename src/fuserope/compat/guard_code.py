"""Generates the functions of a guard from Dynamo's sources, and finds the dicts on their paths."""

from __future__ import annotations

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

_VARIABLE = re.compile(r"___v\d+")
_STEP = re.compile(r"(___v\d+)(?:\.(\w+)|\['[^']*'\])")
_ATTRIBUTES = re.compile(r"___v\d+\.__dict__")


class Variables:
    """Gives a variable to each of Dynamo's sources, and to each step of the path to it.

    Dynamo would find those common steps in the text of a guard, in seconds for a deep model.
    """

    def __init__(self, output: Any) -> None:
        self.values = {**_builtins(), "L": output.local_scope, "G": output.global_scope}
        self.names: dict[str, str] = {}
        self.code: dict[str, str] = {}
        self.holders: dict[str, str] = {}
        """The dict that holds a variable, if only dicts lie between that and a module."""

    def of(self, source: Any) -> str:
        if (code := source.name) not in self.names:
            base = getattr(source, "base", None)
            if base is not None and base.name in code:
                code = code.replace(base.name, self.of(base), 1)
            self.names[source.name] = code if code in self.code else self.define(code)
        return self.names[source.name]

    def define(self, code: str) -> str:
        if code not in self.names:
            name = self.names[code] = f"___v{len(self.code)}"
            self.code[name], self.values[name] = code, eval(code, self.values)
            if (step := _STEP.fullmatch(code)) and (holder := self._holder(name, *step.groups())):
                self.holders[name] = holder
        return self.names[code]

    def _holder(self, name: str, base: str, attribute: str | None) -> str | None:
        owner = self.values[base]
        if attribute is None:
            known = self.is_held(base) or _ATTRIBUTES.fullmatch(self.code[base])
            return base if known and type(owner) in (dict, OrderedDict) else None
        own = isinstance(owner, nn.Module) and not hasattr(type(owner), attribute)
        return self.define(f"{base}.__dict__") if own and attribute in vars(owner) else None

    def is_held(self, name: str) -> bool:
        return name in self.holders

    def dicts_around(self, names: Iterable[str]) -> tuple[list[str], list[str]]:
        """The outermost dicts on the paths to these variables, and all of them."""
        roots, dicts = dict[str, None](), dict[str, None]()
        for name in names:
            while (holder := self.holders[name]) not in dicts:
                dicts[holder] = None
                name = holder if self.is_held(holder) else self.code[holder].partition(".")[0]
                if not self.is_held(name):
                    roots[holder] = None
                    break
        return list(roots), list(dicts)

    def owners_of(self, dicts: Iterable[str]) -> list[str]:
        """The modules whose attributes these are, as far as dicts hold them."""
        codes = filter(_ATTRIBUTES.fullmatch, (self.code[name] for name in dicts))
        return list(filter(self.is_held, (code.partition(".")[0] for code in codes)))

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


class FrameFunction:
    """A function of a frame's locals and globals, which an artifact can hold.

    Its body may also use `held`, a third argument.
    """

    def __init__(self, body: list[str], scope: dict[str, Any]) -> None:
        self.parts, names = (body, scope), _builtins() | scope
        exec("\n    ".join(["def hold(L, G, held=()):", *body]), names)
        self.hold = names["hold"]

    def __reduce__(self) -> Any:
        return type(self), self.parts

    def __call__(self, *frame: Any) -> Any:
        return self.hold(*frame)


def _builtins() -> dict[str, Any]:
    """The functions that the name of a source may call."""
    return dict(torch._dynamo.guards._get_closure_vars())
