"""Prints one operation, cast or number in Triton, as its target rounds it correctly."""

from __future__ import annotations

import math

import torch

from fuserope.ir.primitives import PRIMITIVES
from fuserope.ir.primitives.entry import Arithmetic, Helper, Logic
from fuserope.ir.values import FLOAT8
from fuserope.kernels.target import TYPE_NAMES, Target

_KINDS = {torch.bfloat16: "bf16", torch.float16: "f16"}

# Given an operand of another width, LLVM would abort the process.
_PACKED = """
@triton.jit
def {name}(a, b):
    tl.static_assert(a.dtype == {dtype} and b.dtype == {dtype})
    if a.numel == 1 and b.numel == 1:
        y = tl.inline_asm_elementwise("{single} $0, $1, $2;", "=h,h,h", [a, b], {dtype}, True, 1)
    else:
        y = tl.inline_asm_elementwise("{single}x2 $0, $1, $2;", "=r,r,r", [a, b], {dtype}, True, 2)
    return y
"""

# Converting one value at a time runs at an eighth of the rate.
_ROUND = """
@triton.jit
def {name}(x):
    tl.static_assert(x.dtype == tl.float32)
    if x.numel == 1:
        y = x.to({dtype})
    else:
        y = tl.inline_asm_elementwise(
            "cvt.rn.{kind}x2.f32 $0, $2, $1;", "=r,r,r", [x], {dtype}, True, 2
        )
    return y
"""

# The interpreter truncates to bfloat16 instead of rounding, and mishandles its denormals.
_TO_BF16 = """
@triton.jit
def to_bf16(x):
    bits = x.to(tl.uint32, bitcast=True)
    rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
"""
_FROM_BF16 = """
@triton.jit
def from_bf16(x):
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
"""


def type_name(dtype: torch.dtype) -> str:
    held = torch.uint8 if dtype in FLOAT8 else dtype
    return "tl.int1" if dtype == torch.bool else str(held).replace("torch.", "tl.")


class TritonArithmetic:
    """Returns code for one operation, and collects the helper functions that the code calls."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.interpreted = target.backend == "interpreter"
        self._helpers: dict[str, None] = {}

    @property
    def preamble(self) -> str:
        imports = "import triton\nimport triton.language as tl\n"
        return imports + "\n".join(sorted(self._helpers, key=lambda text: "@" in text))

    def number(self, value: float, dtype: torch.dtype) -> str:
        if dtype in FLOAT8 or not dtype.is_floating_point:
            return f"tl.full((1, 1), {int(value)}, {type_name(dtype)})"
        if dtype.itemsize == 2:
            return self.cast(self.number(value, torch.float32), torch.float32, dtype)
        if value == 0 and math.copysign(1, value) < 0:
            return f"{self.number(0.0, dtype)} * -1.0"  # tl.full drops the sign of zero
        literal = repr(value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full((1, 1), {literal}, {type_name(dtype)})"

    def cast(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        if self.interpreted and source == torch.bfloat16:
            x = self.use(Helper("from_bf16({})", _FROM_BF16), x)
            return x if target == torch.float32 else f"{x}.to({type_name(target)})"
        if self.interpreted and target == torch.bfloat16:
            return self.use(Helper("to_bf16({})", _TO_BF16), x)
        text = f"{x if x.isidentifier() else f'({x})'}.to({type_name(target)})"
        if not source.is_floating_point and source.itemsize >= target.itemsize >= 4:
            # Triton merges an integer's conversion with a narrowing that follows, and so drops a
            # rounding. The sum keeps the two apart, and is itself removed by LLVM.
            return f"({text} + 0.0)" if target.is_floating_point else text
        return text

    def rounded(self, x: str, source: torch.dtype, target: torch.dtype) -> str:
        """`cast` for an intermediate. Before a store, the compiler packs the conversions itself."""
        packs = self.target.backend == "cuda" and int(self.target.arch) >= 80
        if not (packs and source == torch.float32 and target in _KINDS):
            return self.cast(x, source, target)
        name = f"to_{TYPE_NAMES[target]}"
        code = _ROUND.format(name=name, kind=_KINDS[target], dtype=type_name(target))
        return self.use(Helper(name + "({})", code), x)

    def operation(self, op: str, args: list[str], dtype: torch.dtype) -> str:
        if dtype.itemsize != 2 or op == "select":
            return self._from_entry(op, args, dtype)
        if op in ("add", "sub", "mul") and self._packs(dtype):
            name, single = f"{op}_{TYPE_NAMES[dtype]}", f"{op}.rn.{_KINDS[dtype]}"
            code = _PACKED.format(name=name, single=single, dtype=type_name(dtype))
            return self.use(Helper(name + "({}, {})", code), *args)
        widened = [self.cast(x, dtype, torch.float32) for x in args]
        return self.rounded(self._from_entry(op, widened, torch.float32), torch.float32, dtype)

    def _packs(self, dtype: torch.dtype) -> bool:
        """Whether the GPU has paired 16-bit arithmetic, without which RoPE is compute-bound."""
        needed = 90 if dtype == torch.bfloat16 else 60
        return self.target.backend == "cuda" and int(self.target.arch) >= needed

    def cases(self, dtype: torch.dtype) -> list[str]:
        """The keys of `Arithmetic.triton` that apply, from the most special to the least."""
        backend, name = self.target.backend, str(dtype).removeprefix("torch.")
        paired = [f"paired {name}"] if self.target.pairs_products else []
        integer = [] if dtype.is_floating_point else ["integer"]
        return [*paired, f"{backend} {name}", name, *integer, backend, "any"]

    def _from_entry(self, op: str, args: list[str], dtype: torch.dtype) -> str:
        entry = PRIMITIVES[op]
        assert isinstance(entry, Arithmetic | Logic)
        text = next(entry.triton[case] for case in self.cases(dtype) if case in entry.triton)
        return self.use(text, *args)

    def use(self, text: str | Helper, *args: str) -> str:
        """Fill `args` into `text`, and note the definition that it needs."""
        if isinstance(text, Helper):
            self._helpers[text.definition] = None
            text = text.text
        return text.format(*args)
