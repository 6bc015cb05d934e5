"""Prints sections as a C++ function with eager's bits, for regions on the CPU.

Inductor turns a swap of channels into scalar gathers or masks. In a section, each channel's partner
is a plain strided load, which the C++ compiler vectorises.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuserope.ir.plan import Layout
from fuserope.ir.sizes import normal, product
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.codegen.cpp_code import PREAMBLE, STORED
from fuserope.kernels.codegen.cpp_section import LoopPrinter
from fuserope.kernels.schedule.sections import Section

GRAIN_SIZE = 32768
"""Up to so many elements, ATen uses one thread, and so do the loops."""


def emit_cpp(sections: Sequence[Section], layouts: Sequence[Layout], stem: str) -> Program:
    printer = LoopPrinter(layouts)
    code = printer.code
    elements = code.size(normal(sum(product(layout.shape) for layout in layouts)))
    code.line(f"#pragma omp parallel num_threads(threads) if ({elements} > {2 * GRAIN_SIZE})")
    with code.braces(""):
        code.line("const uint32_t zero = unknown_zero;")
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
    name, body = code.function_name(stem), "\n".join(code.lines)
    source = f'{PREAMBLE}\nextern "C" void {name}({", ".join(parameters)}) {{\n{body}\n}}\n'
    return Program(name, source, typed, numbers, tuple(code.sizes), "1", 0, True)
