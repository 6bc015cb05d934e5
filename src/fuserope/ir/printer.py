"""Prints a plan for people: one line for each value, as the report and the golden tests show it.

glue(x0: fp32[4, 8] strides (8, 1)):
  %0 = mul(x0, 2): fp32[4, 8]
  return %0 strides (8, 1)
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fuserope.ir.attributes import Entries, OperandStrides, Permutation
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.values import Value

_SHORT = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def format_plan(plan: Plan) -> str:
    names: dict[Value, str] = {}
    body: list[str] = []
    for value in plan.values:
        if leaf := _leaf(value):
            names[value] = leaf
            continue
        names[value] = f"%{len(body)}"
        given = ", ".join([*map(names.__getitem__, value.args), *_attributes(value.attrs)])
        body.append(
            f"{names[value]} = {value.op}({given}): {tensor_type(value.dtype, value.shape)}"
        )
    body += (f"write {names[x.value]} to {names[x.target]}" for x in plan.writes)
    body += (f"return {names[x.value]} {_strides(x.layout)}" for x in plan.outputs)
    tensors = (
        f"x{n}: {tensor_type(x.dtype, x.shape)} {_strides(x)}" for n, x in enumerate(plan.inputs)
    )
    scalars = *(f"n{n}" for n in range(plan.numbers)), *(f"s{n}" for n in range(plan.symbols))
    return "\n  ".join([f"{plan.kind}({', '.join([*tensors, *scalars])}):", *body])


def _leaf(value: Value) -> str | None:
    if value.op == "number":
        return repr(value.attrs.number)
    stem = {"input": "x", "argument": "n"}.get(value.op)
    return stem and f"{stem}{value.attrs.slot}"


def _attributes(attrs: Any) -> list[str]:
    if isinstance(attrs, OperandStrides):
        return [f"strides={list(attrs)}"]
    if isinstance(attrs, Permutation | Entries):
        return [str(list(attrs))]
    return [f"{name}={item}" for name, item in attrs._asdict().items()]


def _strides(layout: Layout) -> str:
    return f"strides {layout.strides}" + " as complex" * layout.complex


def tensor_type(dtype: object, shape: Iterable[object]) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _SHORT.get(name, name)
