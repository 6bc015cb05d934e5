"""The one way to launch a plan's kernels: `bind` its sizes, then `launch` on addresses.

The launch is printed as straight-line Python, since loops would double its host time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuserope.compat.cpp import build
from fuserope.compat.dispatch import allocator, current_index, mark_written
from fuserope.ir.plan import Plan
from fuserope.ir.sizes import Hints, host_function, span
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch.binaries import MAX_PROGRAMS, Kernel, Launch, function_from_source
from fuserope.kernels.launch.tables import table_of
from fuserope.kernels.lower import Lowered
from fuserope.kernels.reference import Reference, as_bits
from fuserope.kernels.target import TYPE_NAMES, Target, interpreting


class Binding(NamedTuple):
    """How a plan runs for one set of sizes and layouts."""

    call: Callable[..., list[Tensor] | None]
    """Takes the op's arguments. Returns its results, or None if it writes what another overlaps."""
    launch: Callable[..., bool] | None = None
    """Takes the addresses of the inputs and of the results, then the plan's numbers, with the
    device current. Returns False on an overlap. None if the kernels need more than that.
    """


class Executable:
    """The kernels of a lowered plan, loaded on a device. Its inputs have the planned layouts."""

    def __init__(
        self, plan: Plan, lowered: Lowered, device: torch.device, misaligned: Set[int] = frozenset()
    ) -> None:
        self.plan, self.lowered, self.device = plan, lowered, device
        self._by_aten = lowered.by_aten and Reference(lowered.by_aten)
        grids = (f"({', '.join((p.programs, *p.sizes))},)" for p in lowered.programs)
        self._grids = host_function(f"[{', '.join(grids)}]")
        self._address = _as_buffer if interpreting() else Tensor.data_ptr
        scope: dict[str, Any] = {
            **{f"t{n}": self._address(table_of(x, device)) for n, x in enumerate(lowered.tables)},
            **{f"kernel{n}": _load(x, device, misaligned) for n, x in enumerate(lowered.programs)},
        }
        exec(_source(plan, lowered), scope)
        self._bind = scope["bind"]

    def bind(self, sizes: Sequence[int]) -> Binding:
        plan, hints, grids = self.plan, Hints(sizes), self._grids(sizes)
        if (programs := max((grid[0] for grid in grids), default=0)) > MAX_PROGRAMS:
            raise ValueError(f"{programs} programs do not fit into one grid")
        lengths = [hints.of(span(x.shape, x.strides)) * x.dtype.itemsize for x in plan.inputs]
        launch = self._bind(*lengths, *itertools.chain(*grids))
        places = _own_allocations(self.lowered)
        layouts = [self.lowered.allocations[place].resolved(hints) for place in places]
        count, device, address = len(plan.inputs), self.device, self._address
        allocate, current = allocator(device), current_index(device)

        def call(*args: Any) -> list[Tensor] | None:
            if current() != device.index:
                with torch.cuda.device(device):
                    return call(*args)
            if plan.written:
                mark_written([args[slot] for slot in plan.written])
            given = self._by_aten(*args) if self._by_aten else []
            made = list(itertools.starmap(allocate, layouts))
            buffers = map(address, (*args[:count], *given, *made))
            return (
                made[: len(plan.outputs)]
                if launch(*buffers, *args[count:][: plan.numbers])
                else None
            )

        def with_scratch(*args: Any) -> bool:
            scratch, end = list(itertools.starmap(allocate, extra)), count + len(plan.outputs)
            return launch(*args[:end], *map(address, scratch), *args[end:])

        if self.lowered.by_aten or interpreting():
            return Binding(call)
        return Binding(call, with_scratch if (extra := layouts[len(plan.outputs) :]) else launch)


def _as_buffer(tensor: Tensor) -> Tensor:
    """`tensor` as Triton's interpreter takes it, in the place of an address."""
    return as_bits(torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach())


def _own_allocations(lowered: Lowered) -> list[int]:
    return [n for n in range(len(lowered.allocations)) if n not in dict(lowered.borrowed)]


def _source(plan: Plan, lowered: Lowered) -> str:
    """The code of `bind`. Inputs are `x`, ATen's results `a`, tables `t` and new buffers `y`."""

    def names(stem: str, count: int) -> list[str]:
        return [f"{stem}{n}" for n in range(count)]

    inputs, made = names("x", len(plan.inputs)), [f"y{n}" for n in _own_allocations(lowered)]
    new = [f"y{dict(lowered.borrowed).get(n, n)}" for n in range(len(lowered.allocations))]
    given = names("a", len(lowered.by_aten.outputs) if lowered.by_aten else 0)
    buffers = [*inputs, *given, *names("t", len(lowered.tables)), *new]
    constants, body = names("length", len(inputs)), [f"if {_overlap(plan)}: return False"]
    for number, program in enumerate(lowered.programs):
        programs, *sizes = grid = names(f"grid{number}_", 1 + len(program.sizes))
        pointers = (buffers[slot] for slot, _ in program.buffers)
        floats = (f"float(number{slot})" for slot in program.numbers)
        body.append(f"kernel{number}({', '.join([programs, *pointers, *floats, *sizes])})")
        constants += grid
    parameters = [*inputs, *given, *made, *names("number", plan.numbers)]
    lines = [f"def bind({', '.join(constants)}):", f"  def launch({', '.join(parameters)}):"]
    return "\n".join([*lines, *(f"    {x}" for x in body), "    return True", "  return launch"])


def _overlap(plan: Plan) -> str:
    """Code that tests whether a written input overlaps another. Kernels assume that none does."""
    at = "x{}.data_ptr()" if interpreting() else "x{}"
    pairs = ((a, b) for a in plan.written for b in range(len(plan.inputs)) if a != b)
    tests = (f"-length{a} < {at.format(a)} - {at.format(b)} < length{b}" for a, b in pairs)
    return " or ".join(tests) or "False"


def signature_of(
    program: Program, misaligned: Set[int] = frozenset()
) -> tuple[dict[str, str], frozenset[str]]:
    """The types of its arguments, and those that are aligned."""
    signature = {f"buffer{slot}": f"*{TYPE_NAMES[dtype]}" for slot, dtype in program.buffers}
    aligned = frozenset(f"buffer{slot}" for slot, _ in program.buffers if slot not in misaligned)
    signature |= {f"number{slot}": "fp64" for slot in program.numbers}
    signature |= {
        f"size{i}": "i64" if program.int64_offsets else "i32" for i in range(len(program.sizes))
    }
    return signature, aligned


def kernel_of(program: Program, misaligned: Set[int] = frozenset()) -> Kernel:
    function = function_from_source(program.source, program.name)
    early = frozenset(f"buffer{slot}" for slot in program.early)
    signature = signature_of(program, misaligned)
    return Kernel(function, *signature, program.warps, shared=program.shared, early=early)


def _load(program: Program, device: torch.device, misaligned: Set[int]) -> Launch:
    if Target.of(device).backend != "cpp":
        return kernel_of(program, misaligned).load(device)
    pointers, numbers, sizes = map(len, (program.buffers, program.numbers, program.sizes))
    function = build(program.source, program.name, pointers=pointers, numbers=numbers, sizes=sizes)
    return lambda _, *args: function(torch.get_num_threads(), *args)
