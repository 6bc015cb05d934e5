"""Prints sections as a C++ function, for large regions on the CPU.

Inductor turns a swap of channels into scalar gathers or masks. In a section, each channel's partner
is a plain strided load, which the C++ compiler vectorises.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuserope.ir.plan import CAUSAL_CONV, GATED_DELTA, Layout, Plan
from fuserope.ir.sizes import Hints, product
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.codegen.cpp_code import STORED
from fuserope.kernels.codegen.cpp_matrices import MatrixLoops
from fuserope.kernels.codegen.cpp_section import Loops
from fuserope.kernels.schedule.sections import Section

MIN_ELEMENTS = 2**16
"""Below this, a call from Inductor's code costs more than it saves. A state needs twice this."""


def is_worthwhile(plan: Plan, hints: Hints) -> bool:
    """Plans with indices or float16 are left to Inductor, as are writes other than of a matrix."""
    dtypes = {value.dtype for value in plan.values}
    size = sum(hints.of(product(value.shape)) for value in plan.results)
    if plan.kind == GATED_DELTA:
        stored = {x.dtype for x in plan.inputs} | {x.dtype for x in plan.results}
        dtypes = stored | dtypes - {torch.bool}
        size //= 2
    elif plan.writes or plan.kind == CAUSAL_CONV:
        return False
    gathers = any(value.op == "take" for value in plan.values)
    return dtypes <= STORED.keys() and not gathers and size >= MIN_ELEMENTS


def emit_cpp(sections: Sequence[Section], layouts: Sequence[Layout], stem: str) -> Program:
    printer = MatrixLoops(layouts) if any(s.column for s in sections) else Loops(layouts)
    code = printer.code
    code.line("#pragma omp parallel num_threads(threads)")
    with code.braces(""):
        for section in sections:
            printer.section(section)
    typed = tuple((slot, layouts[slot].dtype) for slot in sorted(code.buffers))
    numbers = tuple(sorted(code.numbers))
    parameters = [
        "int threads",
        *(f"{STORED[dtype]}* __restrict {code.buffer(slot)}" for slot, dtype in typed),
        *(f"double {code.number(slot)}" for slot in numbers),
        *(f"int64_t {name}" for name in code.sizes.values()),
    ]
    name, source = code.function(stem, parameters)
    return Program(name, source, typed, numbers, tuple(code.sizes), "1", 0, True)
