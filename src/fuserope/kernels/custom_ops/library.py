"""The `torch.ops.fuserope` namespace."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("fuserope", "FRAGMENT")
DEFINING = threading.RLock()
"""Held while looking an op up and defining it."""


def define(name: str, schema: str, run: Callable, fake: Callable, *tags: torch.Tag) -> Any:
    """Define an op without a gradient, and return it. Without `tags`, it takes any strides.

    `Library.define` costs a third of `custom_op`'s host time per call, and profilers see it.
    """
    tags = tags or (torch.Tag.flexible_layout,)
    LIBRARY.define(name + schema, tags=(*tags, torch.Tag.pt2_compliant_tag))
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fuserope::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.fuserope, name).default


def short_name(op: Any) -> str:
    """The name of `op` without its namespace."""
    return str(op.name().partition("::")[2])
