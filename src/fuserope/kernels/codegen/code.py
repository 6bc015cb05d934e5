"""The text of one function, under construction and finished."""

from __future__ import annotations

import hashlib
from collections import ChainMap, Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuserope.ir import sizes
from fuserope.ir.sizes import Size


@dataclass(frozen=True)
class Program:
    """A kernel's text. Its arguments are `buffers`, `numbers` and `sizes`, in that order."""

    name: str
    source: str
    buffers: tuple[tuple[int, torch.dtype], ...]
    numbers: tuple[int, ...]
    sizes: tuple[str, ...]
    """Host code over the symbols `s`, like `programs`."""
    programs: str
    warps: int
    int64_offsets: bool
    shared: int = 0
    """The bytes of shared memory that it uses beyond what Triton knows of."""
    early: frozenset[int] = frozenset()
    """The buffers that it reads before its wait for the kernel ahead."""


class Code:
    """Lines, names and parameters. Equal right-hand sides in scope get one variable."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.known: ChainMap[Hashable, str] = ChainMap()
        self.buffers: set[int] = set()
        self.numbers: set[int] = set()
        self.sizes: dict[str, str] = {}
        """Host code for each size parameter, and the parameter's name."""
        self.shared, self.early = 0, set[int]()
        self._depth = 1
        self._counts: Counter[str] = Counter()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def name(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def function_name(self, stem: str) -> str:
        """A name for the function that ends in a hash of its lines."""
        body = "\n".join(self.lines)
        return f"{stem}_{hashlib.sha256(body.encode()).hexdigest()[:8]}"

    def let(self, stem: str, text: str) -> str:
        if text.isidentifier():
            return text
        if text not in self.known:
            self.known[text] = self.name(stem)
            self.line(f"{self.known[text]} = {text}")
        return self.known[text]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._depth, self.known = self._depth + 1, self.known.new_child()
        yield
        self._depth, self.known = self._depth - 1, self.known.parents

    def buffer(self, slot: int) -> str:
        self.buffers.add(slot)
        return f"buffer{slot}"

    def number(self, slot: int) -> str:
        self.numbers.add(slot)
        return f"number{slot}"

    def size(self, size: Size) -> str:
        """A constant factor stays in the kernel, where it proves that addresses are aligned."""
        if isinstance(size, int):
            return str(size)
        factor, rest = size.as_content_primitive()
        name = self.host_value(sizes.source(rest))
        return name if factor == 1 else f"({factor} * {name})"

    def host_value(self, source: str) -> str:
        """A parameter that the host computes from the symbols `s`."""
        return self.sizes.setdefault(source, f"size{len(self.sizes)}")
