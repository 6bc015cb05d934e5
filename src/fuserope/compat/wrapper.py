"""The shortest way from Inductor's generated Python to an op."""

from __future__ import annotations

import hashlib
import importlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fuserope.compat.dispatch import is_profiling
from fuserope.compat.versions import misfit

Replay = Callable[..., bool]
"""Repeats a call, given the addresses of its input buffers and its results. False if it cannot."""
Replayer = Callable[[Sequence[Any], Sequence[int]], "Replay | None"]
"""Takes the arguments of a call that has run, and each tensor's offset in its buffer, in bytes."""

MAX_REPLAYS = 256
LARGE_BYTES = 2**24
"""A buffer of this size takes so long to fill that allocating it again costs nothing."""

_HOOKS = "torch._inductor.codegen.custom_extern_kernel_codegen"
_NEEDED = (
    "torch._inductor.codegen.wrapper:ExternKernelAllocLine(wrapper, node)",
    "torch._inductor.codegen.wrapper:AllocateLine(wrapper, node)",
    "torch._inductor.codegen.wrapper:NullLine(wrapper)",
    "torch._inductor.codegen.wrapper:MemoryPlanningLine.plan(self, state)",
    "torch._inductor.sizevars:SizeVarAllocator.optimization_hint(self, expr, fallback)",
    "torch._inductor.ir:MultiOutput",
    "torch._inductor.ir:NoneLayout",
)


def bypass_dispatcher(op: Any, run: Callable[..., Any], replayer: Replayer | None) -> None:
    """Make Inductor's code call `run`, the op's implementation. A profiler still sees the op.

    With a `replayer`, Inductor offers the buffers for the results, so it can reuse dead ones as it
    does for its own kernels. A call with known layouts then needs only addresses, and no views:

        y if op.replay(key, x.data_ptr(), y.data_ptr()) else op.into(key, (x,), (y,), view_of_x)
    """
    if misfit(f"{_HOOKS}:CUSTOM_EXTERN_KERNEL_CODEGEN", f"{_HOOKS}:CustomCodegen(python)"):
        return
    hooks = importlib.import_module(_HOOKS)
    name, replays = f"torch.ops.{op}", dict[Any, Replay]()

    def direct(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs) if kwargs or is_profiling() else run(*args)

    def into(key: Any, buffers: Sequence[Tensor], offered: Sequence[Tensor], *args: Any) -> Any:
        if is_profiling():
            return op(*args)
        results = run(*args, offered=offered)
        if not key:
            return results
        signed = 0 in args[len(buffers) :]  # a key cannot tell 0.0 from -0.0
        if replayer and not (signed or any(buffer.data_ptr() % 16 for buffer in buffers)):
            offsets = [x.data_ptr() - buffer.data_ptr() for x, buffer in zip(args, buffers)]
            if len(replays) >= MAX_REPLAYS:
                replays.clear()
            if again := replayer(args, offsets):
                replays[key] = again
        return results

    def replay(key: Any, *addresses: int) -> bool:
        again = replays.get(key)
        try:
            return again is not None and not is_profiling() and again(*addresses)
        except Exception:  # `into` meets it too, and knows what to do
            return False

    def write_call(node: Any, write: Callable[[Any], None]) -> None:
        if misfit(*_NEEDED):  # Asked only now, because Inductor is slow to import.
            del hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[name]
            _write_stock_call(node)
            return
        for line in _lines(node, name, fills=replayer is not None):
            write(line)

    op.direct, op.into, op.replay = direct, into, replay
    hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = hooks.CustomCodegen(python=write_call)


def _write_stock_call(node: Any) -> None:
    from torch._inductor.virtualized import V

    V.graph.wrapper_code.generate_fallback_kernel(node)


def _lines(node: Any, name: str, fills: bool) -> list[Any]:
    from torch._inductor import config, ir
    from torch._inductor.codegen import wrapper as lines
    from torch._inductor.virtualized import V

    graph, wrapper = V.graph, V.graph.wrapper_code
    # In torch 2.14, a call with one result is that result.
    outputs = [node] if isinstance(node.layout, ir.Layout) else node.outputs

    @dataclass
    class CallLine(lines.ExternKernelAllocLine):
        def codegen(self, code: Any) -> None:
            result = "" if isinstance(node.layout, ir.NoneLayout) else f"{node.get_name()} = "
            self.wrapper.writeline(result + _call(node, name, outputs))

    @dataclass
    class ReleaseLine(lines.MemoryPlanningLine):
        """Inductor keeps dead buffers for reuse, up to an estimate of the peak that is too high."""

        def plan(self, state: Any) -> Any:
            for dead in state.reuse_pool.values():
                dead[:] = [line for line in dead if _size_hint(line.node) < LARGE_BYTES]
            return lines.NullLine(self.wrapper)

    plain = config.memory_planning or config.fx_wrapper or node.codegen_kwargs()
    unread = (
        type(output) is not ir.MultiOutput or output.get_name() in graph.removed_buffers
        for output in node.outputs
    )
    if plain or not fills or any(unread):
        node.python_kernel_name = f"{name}.direct"
        return [lines.ExternKernelAllocLine(wrapper, node)]
    for output in outputs:
        graph.unaligned_buffers.discard(output.get_name())  # so only aligned ones are reused
        output.codegen_size_asserts = output.codegen_alignment_asserts = lambda _: None
    allocations = [lines.AllocateLine(wrapper, output) for output in outputs]
    return [*allocations, ReleaseLine(wrapper), CallLine(wrapper, node)]


def _size_hint(buffer: Any) -> int:
    """In bytes. 0 if it depends on data."""
    from torch._inductor.virtualized import V

    size = V.graph.sizevars.optimization_hint(buffer.get_numel(), fallback=0)
    return int(size * buffer.get_dtype().itemsize)


def _call(node: Any, name: str, outputs: Sequence[Any]) -> str:
    args, offered = node.codegen_args(), [output.get_name() for output in outputs]
    views = args[: len(node.inputs)]
    buffers = [re.sub(r"^reinterpret_tensor\((\w+), .*\)$", r"\1", view) for view in views]
    layouts = [x.get_layout() for x in node.inputs]
    names = set(compile(_tuple(args), "", "eval").co_names)
    sizes = [size for x in layouts for size in (*x.size, *x.stride, x.offset)]
    symbols = {str(symbol) for size in sizes for symbol in getattr(size, "free_symbols", ())}
    if not (symbols <= names and all(map(str.isidentifier, buffers))):
        return f"{name}.into({', '.join(['None', '()', _tuple(offered), *args])})"
    # Equal keys mean equal layouts, so all the layers of a model share one.
    unnamed = [view.replace(buffer, "", 1) for view, buffer in zip(views, buffers)]
    digest = hashlib.sha256(repr((layouts, unnamed)).encode()).hexdigest()[:16]
    key = _tuple([repr(digest), *sorted(symbols), *args[len(views) :]])
    addresses = [f"{buffer}.data_ptr()" for buffer in (*buffers, *offered)]
    results = offered[0] if len(offered) == 1 else _tuple(offered)
    first = ", ".join([key, _tuple(buffers), _tuple(offered), *args])
    return f"{results} if {name}.replay({', '.join([key, *addresses])}) else {name}.into({first})"


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
