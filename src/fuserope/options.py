"""The `fuserope.*` entries of `torch.compile(options=...)`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

PREFIX = "fuserope."


@dataclass(frozen=True)
class Options:
    exact: bool = True
    """Keep the uncompiled model's bits. If off, Inductor compiles all but the fused regions."""
    strict: bool = False
    """Make a missed fusion a compile error."""
    capture: bool = True
    """Keep `.item()` and `.tolist()` of sequence lengths in the graph, to hoist them."""
    glue: bool = True
    """Fuse the norms, activations and other small ops that are no part of a rotation too."""


def split_options(given: Mapping[str, Any], exact: bool = True) -> tuple[Options, dict[str, Any]]:
    """Separate our options from Inductor's. `exact` is the default of that option."""
    valid = [PREFIX + field.name for field in fields(Options)]
    ours = {name: value for name, value in given.items() if str(name).startswith("fuserope")}
    for name, value in ours.items():
        if name not in valid:
            raise ValueError(f"unknown option {name!r}; the valid ones are {', '.join(valid)}")
        if not isinstance(value, bool):
            raise TypeError(f"option {name!r} must be True or False, not {value!r}")
    chosen = replace(Options(exact), **{name.removeprefix(PREFIX): on for name, on in ours.items()})
    return chosen, {name: value for name, value in given.items() if name not in ours}
