"""A decode step's plan in words, for reports."""

from __future__ import annotations

from collections import Counter

from fuserope.ir.decode import (
    CAUSAL_CONV,
    KEY,
    VALUE,
    Apply,
    Constant,
    DigitIndex,
    Load,
    Position,
    Result,
    StepPlan,
)
from fuserope.regions.pattern import Words

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


def describe(plan: StepPlan) -> Words:
    _, heads, keys, values = plan.extents
    if plan.kind == CAUSAL_CONV:
        layout = f"causal convolution step, {values} channels"
    else:
        layout = f"gated delta step, {heads} heads of {keys}×{values}"
    layout += ", state updated in place" if plan.updates else ""
    # A norm's statistic is the only sum over keys that does not vary along the values.
    sums = [
        call.buffers[0].stores[0].position
        for call in plan.calls
        if call.op.startswith(("sum", "linalg"))
    ]
    axes = [{digit.axis for at in position for digit, _ in at.terms} for position in sums]
    norm = "L2" if any(KEY in found and VALUE not in found for found in axes) else ""
    return Words(layout, norm, _formula(plan))


def _formula(plan: StepPlan) -> str:
    """One line for each store, and one for each value that is used twice."""
    texts: list[str] = []
    shown = [_shown(plan, number) for number in range(len(plan.values))]
    operations = [x for n, x in enumerate(plan.values) if isinstance(x, Apply) and shown[n] == n]
    uses = Counter(shown[number] for value in operations for number in value.operands)
    uses.update(shown[store.value] for store in plan.stores)
    lines: list[str] = []
    for number, value in enumerate(plan.values):
        if shown[number] != number or isinstance(value, Result):
            text = texts[shown[number]]
        elif isinstance(value, Constant):
            text = f"{float(value.text):g}"
        elif isinstance(value, Load):
            text = f"x{value.source}{_position(plan, value.position)}"
        else:
            parts = [texts[operand] for operand in value.operands]
            infix = f" {_INFIX.get(value.op)} ".join(parts)
            text = f"({infix})" if value.op in _INFIX else f"{value.op}({', '.join(parts)})"
            if uses[number] > 1:
                lines.append(f"t{len(lines)} = {infix if value.op in _INFIX else text}")
                text = f"t{len(lines) - 1}"
        texts.append(text)
    targets = [(f"y{n}", s) for n, output in enumerate(plan.outputs) for s in output.stores]
    targets += [(f"x{source}", store) for source, store in plan.updates]
    lines += [f"{name}{_position(plan, at)} = {texts[value]}" for name, (at, value) in targets]
    return "\n".join(lines)


def _shown(plan: StepPlan, number: int) -> int:
    """Casts are not shown, and a call is shown as its formula."""
    value = plan.values[number]
    if isinstance(value, Result):
        return _shown(plan, value.formula)
    is_cast = isinstance(value, Apply) and value.op == "cast"
    return _shown(plan, value.operands[0]) if isinstance(value, Apply) and is_cast else number


def _position(plan: StepPlan, position: Position) -> str:
    return f"[{', '.join(_index(plan, index) for index in position)}]"


def _index(plan: StepPlan, index: DigitIndex) -> str:
    letters = "bhkc" if plan.kind == CAUSAL_CONV else "bhkv"
    parts = []
    for digit, factor in index.terms:
        text = plan.spell(digit, letters).replace(" ", "")
        parts.append(text + (f"*{factor}" if factor > 1 else ""))
    return "+".join([*parts, str(index.offset)] if index.offset or not parts else parts)
