"""The host side of a launch, printed as straight-line Python. Loops would double its time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuserope.compat.dispatch import allocator, current_index
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints, host_function, span
from fuserope.kernels import reference
from fuserope.kernels.codegen.code import Program
from fuserope.kernels.launch.binaries import MAX_PROGRAMS, Launch
from fuserope.kernels.launch.tables import table_of
from fuserope.kernels.lower import Lowered
from fuserope.kernels.target import interpreting

Call = Callable[[Sequence[Any], Sequence[Tensor]], "list[Tensor] | None"]
"""Takes the op's arguments, and buffers for its outputs or `()`. None if the key is another.

If it needs nothing but addresses, it has a `replayer`, from offsets and scalars to a `Replay`.
"""


def key_function(plan: Plan) -> Callable[..., tuple[Any, ...]]:
    """From the op's arguments to all that a `Call` depends on."""
    return eval(f"lambda {_arguments(plan)}: {_key(plan, 'x{}.data_ptr()')}")


@dataclass(frozen=True)
class Calls:
    """Makes the `Call` for each set of sizes that one lowering serves."""

    inputs: tuple[Layout, ...]
    lowered: Lowered
    grids: Callable[[Sequence[int]], list[tuple[int, ...]]]
    """For each launch, the number of programs and then its sizes."""
    bind: Callable[..., Call]

    @classmethod
    def of(
        cls,
        plan: Plan,
        inputs: tuple[Layout, ...],
        lowered: Lowered,
        launches: Sequence[Launch],
        device: torch.device,
    ) -> Calls:
        """`inputs` are the layouts that `lowered` is for, which need not be the planned ones."""
        scope: dict[str, Any] = {
            "torch": torch,
            "reference": reference,
            "plan": plan,
            "by_aten": lowered.by_aten and reference.Reference(lowered.by_aten),
            "device": device,
            "current_index": current_index(device),
            "allocate": allocator(device),
            "real": lambda tensor: reference.as_bits(as_real(tensor)),
            **{f"t{number}": table_of(v, device) for number, v in enumerate(lowered.tables)},
            **{f"launch{number}": launch for number, launch in enumerate(launches)},
        }
        exec(_source(plan, lowered, device), scope)
        rows = [f"({', '.join((p.programs, *p.sizes))},)" for p in lowered.programs]
        return cls(inputs, lowered, host_function(f"[{', '.join(rows)}]"), scope["bind"])

    def at(self, key: tuple[Any, ...], hints: Hints) -> Call:
        grids = self.grids(hints.values)
        if (programs := max((grid[0] for grid in grids), default=0)) > MAX_PROGRAMS:
            raise ValueError(f"{programs} programs do not fit into one grid")
        layouts = [layout.resolved(hints) for layout in self.lowered.allocations]
        lengths = [hints.of(span(x.shape, x.strides)) * x.dtype.itemsize for x in self.inputs]
        return self.bind(key, lengths, *layouts, *(number for grid in grids for number in grid))


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()


def _arguments(plan: Plan) -> str:
    return "".join(f"x{n}, " for n in range(len(plan.inputs) + plan.numbers + plan.symbols))


def _key(plan: Plan, pointer: str) -> str:
    first_size = len(plan.inputs) + plan.numbers
    layouts = (f"x{n}.stride(), {pointer.format(n)} & 15, " for n in range(len(plan.inputs)))
    sizes = (f"x{first_size + n}, " for n in range(plan.symbols))
    return f"(x0.get_device(), {''.join(layouts)}{''.join(sizes)})"


def _source(plan: Plan, lowered: Lowered, device: torch.device) -> str:
    """Arguments are `x`, their addresses `p`, ATen's results `a`, tables `t`, new buffers `y`."""
    inputs, returned = range(len(plan.inputs)), len(plan.outputs)
    given = [f"a{n}" for n in range(len(lowered.by_aten.outputs) if lowered.by_aten else 0)]
    tables = [f"t{n}" for n in range(len(lowered.tables))]
    made = [f"y{n}" for n in range(len(lowered.allocations))]
    constants = [f"layout{n}" for n in range(len(made))]
    allocations = [f"allocate(*{layout})" for layout in constants]
    outputs = f"[{', '.join(made[:returned])}]"
    others = [*given, *tables, *made]
    if interpreting():
        buffers = [f"real({name})" for name in (*(f"x{n}" for n in inputs), *others)]
    else:
        buffers = [*(f"p{n}" for n in inputs), *(f"{name}.data_ptr()" for name in others)]

    lines = [
        f"{_arguments(plan)}= args",
        *(f"p{n} = x{n}.data_ptr()" for n in inputs),
        f"if {_key(plan, 'p{}')} != key: return None",
        f"if current_index() != {device.index}:",
        "    with torch.cuda.device(device): return call(args, offered)",
        *_before_writes(plan),
        *([f"[{', '.join(given)}] = by_aten(args)"] if given else []),
        f"{outputs} = offered or [{', '.join(allocations[:returned])}]",
        *(f"{name} = {new}" for name, new in zip(made[returned:], allocations[returned:])),
    ]
    for number, program in enumerate(lowered.programs):
        constants += _grid(number, program)
        lines.append(_launch(plan, number, program, buffers))
    body = _function("call(args, offered)", [*lines, f"return {outputs}"])
    if lowered.programs and not given and len(made) == returned and not interpreting():
        body += [*_replayer(plan, lowered.programs, tables), "call.replayer = replayer"]
    header = f"bind({', '.join(['key', 'lengths', *constants])})"
    return "\n".join(_function(header, [*body, "return call"]))


def _replayer(plan: Plan, programs: Sequence[Program], tables: Sequence[str]) -> list[str]:
    """Its caller keeps the device current, and the versions of the tensors that are written."""
    inputs = range(len(plan.inputs))
    addresses = [*(f"p{n}" for n in inputs), *(f"y{n}" for n in range(len(plan.outputs)))]
    buffers = addresses.copy()
    buffers[len(inputs) : len(inputs)] = (f"{table}.data_ptr()" for table in tables)
    lines = [
        f"if ({' | '.join(addresses[: len(inputs)])}) & 15: return False",
        *(f"p{n} += offset{n}" for n in inputs),
        f"if {_overlap(plan)}: return False",
        *(_launch(plan, number, program, buffers) for number, program in enumerate(programs)),
        "return True",
    ]
    replay = _function(f"replay({', '.join(addresses)})", lines)
    scalars = (f"x{len(inputs) + n}" for n in range(plan.numbers + plan.symbols))
    given = ", ".join([*(f"offset{n}" for n in inputs), *scalars])
    return _function(f"replayer({given})", [*replay, "return replay"])


def _function(signature: str, body: Sequence[str]) -> list[str]:
    return [f"def {signature}:", *(f"    {line}" for line in body)]


def _grid(number: int, program: Program) -> list[str]:
    return [f"grid{number}_{n}" for n in range(1 + len(program.sizes))]


def _launch(plan: Plan, number: int, program: Program, buffers: Sequence[str]) -> str:
    programs, *sizes = _grid(number, program)
    pointers = (buffers[slot] for slot, _ in program.buffers)
    floats = (f"float(x{len(plan.inputs) + slot})" for slot in program.numbers)
    return f"launch{number}({', '.join([programs, *pointers, *floats, *sizes])})"


def _before_writes(plan: Plan) -> list[str]:
    if not plan.written:
        return []
    return [
        f"if {_overlap(plan)}: return reference.run(plan, args)",
        f"torch.autograd.graph.increment_version([{', '.join(f'x{n}' for n in plan.written)}])",
    ]


def _overlap(plan: Plan) -> str:
    """Kernels assume that no other input overlaps one that they write. No guard ensures it."""
    pairs = [(a, b) for a in plan.written for b in range(len(plan.inputs)) if a != b]
    return " or ".join(f"-lengths[{a}] < p{a} - p{b} < lengths[{b}]" for a, b in pairs) or "False"
