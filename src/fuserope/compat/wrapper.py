"""The shortest way from Inductor's generated Python to an op."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


def bypass_dispatcher(op: Any, run: Callable[..., Any], fills: bool) -> None:
    """Make Inductor's code call `run`, the op's implementation. A profiler still sees the op.

    With `fills`, Inductor offers the buffers for the results, so it can reuse dead ones as it does
    for its own kernels. It still takes the results from what `run` returns.
    """
    from torch._inductor import config
    from torch._inductor.codegen import custom_extern_kernel_codegen as hooks
    from torch._inductor.codegen.wrapper import AllocateLine, ExternKernelAllocLine
    from torch._inductor.virtualized import V

    profiling, name = torch._C._autograd._profiler_enabled, f"torch.ops.{op}"

    def direct(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs) if kwargs or profiling() else run(*args)

    def into(offered: Any, *args: Any) -> Any:
        return op(*args) if profiling() else run(*args, offered=offered)

    @dataclass
    class IntoLine(ExternKernelAllocLine):
        def codegen(self, code: Any) -> None:
            offered = "".join(f"{output.get_name()}, " for output in self.node.outputs)
            args = [f"({offered})", *self.node.codegen_args()]
            self.wrapper._generate_extern_kernel_alloc_helper(self.node, args)

    def write_call(node: Any, write: Callable[[Any], None]) -> None:
        wrapper = V.graph.wrapper_code
        plain = config.memory_planning or config.fx_wrapper or node.codegen_kwargs()
        if plain or not fills or not all(map(_is_read, node.outputs)):
            node.python_kernel_name = f"{name}.direct"
            write(ExternKernelAllocLine(wrapper, node))
            return
        for output in node.outputs:
            V.graph.unaligned_buffers.discard(output.get_name())  # so only aligned ones are reused
            output.skip_size_stride_alignment_checks = True
            write(AllocateLine(wrapper, output))
        node.python_kernel_name = f"{name}.into"
        write(IntoLine(wrapper, node))

    op.direct, op.into = direct, into
    hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = hooks.CustomCodegen(python=write_call)


def _is_read(output: Any) -> bool:
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    return type(output) is ir.MultiOutput and output.get_name() not in V.graph.removed_buffers
