"""Lays sections out along the grid of one Triton kernel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from fuserope.ir import sizes
from fuserope.ir.plan import Layout
from fuserope.ir.sizes import Hints, Size, span
from fuserope.kernels.codegen.code import Code, Program
from fuserope.kernels.codegen.triton_matrices import MatrixPrinter
from fuserope.kernels.codegen.triton_products import ProductPrinter
from fuserope.kernels.codegen.triton_rings import RingPrinter, reserve_rings
from fuserope.kernels.codegen.triton_section import SectionPrinter
from fuserope.kernels.codegen.triton_walks import WalkPrinter
from fuserope.kernels.schedule import tiling
from fuserope.kernels.schedule.sections import Section
from fuserope.kernels.target import Target

# Leaves room for the padding of the last tile.
_INT32_LIMIT = 2**31 - 2**22
_FEW_WARPS = 2**11
"""Such a kernel takes less time than the start of the next, which need not wait for its turn."""


def emit(
    sections: Sequence[Section], layouts: Sequence[Layout], hints: Hints, target: Target, stem: str
) -> Program:
    warps, heights = tiling.choose(sections, layouts, hints)
    extents = [span(layout.shape, layout.strides) for layout in layouts]
    int64_offsets = not all(
        hints.less(n, _INT32_LIMIT) for n in extents + [s.row_count for s in sections]
    )
    kind = MatrixPrinter if any(section.column for section in sections) else SectionPrinter
    printer = kind(layouts, hints, target, int64_offsets)
    code = printer.code
    code.line("program = tl.program_id(0)" + (".to(tl.int64)" if int64_offsets else ""))
    reserve_rings(printer, sections)
    if not any(section.dots for section in sections):
        tiles = (hints.of(tiling.covered(*x)) / x[1] for x in zip(sections, heights))
        if few := sum(tiles) * warps <= _FEW_WARPS:
            printer.start_next()
        printer.wait(sections if few else ())
    if shares := tiling.round_shares(sections, heights):
        grid = _in_rounds(printer, sections, heights, shares)
    else:
        grid = _one_after_another(printer, sections, heights)

    buffers, numbers = sorted(code.buffers), sorted(code.numbers)
    parameters = [*map(code.buffer, buffers), *map(code.number, numbers), *code.sizes.values()]
    name, body = code.function_name(stem), "\n".join(code.lines)
    head = f"@triton.jit\ndef {name}({', '.join(parameters)}):"
    source = f"{printer.arithmetic.preamble}\n\n{head}\n{body}\n"
    typed = tuple((slot, layouts[slot].dtype) for slot in buffers)
    arguments = typed, tuple(numbers), tuple(code.sizes)
    return Program(
        name, source, *arguments, grid, warps, int64_offsets, code.shared, frozenset(code.early)
    )


def _one_after_another(
    printer: SectionPrinter, sections: Sequence[Section], heights: Sequence[int]
) -> str:
    """Gives each section a range of the programs. Returns their number, as host code."""
    code, start = printer.code, "0"
    counts: list[int | str] = []
    for number, (section, height) in enumerate(zip(sections, heights)):
        counts.append(_tile_count(tiling.covered(section, height), height))
        static = sum(count for count in counts if isinstance(count, int))
        total = " + ".join([str(static), *(count for count in counts if isinstance(count, str))])
        end = total if total.isdigit() or number == len(sections) - 1 else code.host_value(total)
        with _branch(code, f"program < {end}", number, len(sections)):
            if not section.dots and any(other.dots for other in sections):
                printer.wait([section], then_start=True)
            walker = (
                RingPrinter if section.rings else ProductPrinter if section.dots else WalkPrinter
            )
            own = walker(printer) if section.tile else printer
            own.section(section, height, "program" if start == "0" else f"(program - {start})")
        start = end
    return start


def _in_rounds(
    printer: SectionPrinter,
    sections: Sequence[Section],
    heights: Sequence[int],
    shares: Sequence[int],
) -> str:
    code, start = printer.code, 0
    code.line(f"lap, turn = program // {sum(shares)}, program % {sum(shares)}")
    for number, (section, height, share) in enumerate(zip(sections, heights, shares)):
        with _branch(code, f"turn < {start + share}", number, len(sections)):
            printer.section(section, height, f"(lap * {share} + turn - {start})", share)
        start += share
    return f"({_tile_count(sections[0].row_count, heights[0] * shares[0])}) * {start}"


def _branch(code: Code, condition: str, number: int, count: int) -> AbstractContextManager[None]:
    header = "else:" if number == count - 1 else f"{'elif' if number else 'if'} {condition}:"
    return code.block(header) if count > 1 else nullcontext()


def _tile_count(rows: Size, height: int) -> int | str:
    if isinstance(rows, int):
        return -(-rows // height)
    return f"({sizes.source(rows)} + {height - 1}) // {height}"
