"""The text of one C++ function under construction."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from fuserope.ir.primitives import arithmetic, logic
from fuserope.kernels.codegen.code import Code

STORED = {torch.bfloat16: "uint16_t", torch.float32: "float", torch.float64: "double"}
OPERATIONS = {
    **{op: entry.cpp for op, entry in arithmetic.ENTRIES.items()},
    **{op: f"{{}} {sign} {{}}" for op, sign in logic.COMPARISONS.items()},
    "select": "{} ? {} : {}",
    "cast": "{}",
}

_PREAMBLE = """#include <cmath>
#include <cstdint>

typedef uint32_t __attribute__((may_alias, aligned(2))) Pair;
union Word { float number; uint32_t bits; };
static inline float number(uint32_t bits) { Word word; word.bits = bits; return word.number; }
static inline uint32_t bits(float number) { Word word; word.number = number; return word.bits; }
static inline float to_bf16(float x) {
    return number(x != x ? 0x7FC00000 : (bits(x) + 0x7FFF + (bits(x) >> 16 & 1)) & 0xFFFF0000);
}
"""


class CppCode(Code):
    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        with self.block(f"{header} {{".strip()):
            yield
        self.line("}")

    def function(self, stem: str, parameters: Sequence[str]) -> tuple[str, str]:
        """A name for the lines so far, and a file that defines it."""
        body = "\n".join(self.lines)
        name = f"{stem}_{hashlib.sha256(body.encode()).hexdigest()[:8]}"
        header = f'extern "C" void {name}({", ".join(parameters)})'
        return name, f"{_PREAMBLE}\n{header} {{\n{body}\n}}\n"


def literal(number: float) -> str:
    return number.hex().replace("inf", "INFINITY").replace("nan", "NAN")


def widened(element: str, dtype: torch.dtype) -> str:
    """An element of memory, as a number."""
    return f"number(uint32_t({element}) << 16)" if dtype == torch.bfloat16 else element


def narrowed(number: str, dtype: torch.dtype) -> str:
    """A number that is already rounded to `dtype`, as an element of memory."""
    return f"bits({number}) >> 16" if dtype == torch.bfloat16 else number
