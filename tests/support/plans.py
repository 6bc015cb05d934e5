"""The plans and kernels that a function would get on a GPU, made without one."""

import re
import subprocess

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fuserope.graph.examples import call
from fuserope.graph.flow import Flow
from fuserope.graph.node_info import GraphInfo
from fuserope.graph.trace import Mode, Tracer
from fuserope.kernels.exact.formula_choice import lower_unchecked
from fuserope.kernels.launch.executable import Executable
from fuserope.kernels.target import Target
from fuserope.passes.snapshot import Snapshot
from fuserope.patterns.rope.pattern import Rope
from fuserope.regions.grouping import Grouping


def dynamo_graph(function, *args):
    graphs = []

    class Captured(Exception):
        pass

    def capture(module, inputs):
        graphs.append(torch.fx.GraphModule(module, Snapshot(module).graphs[module]))
        raise Captured

    torch.compiler.reset()
    try:
        with torch.no_grad():
            torch.compile(function, backend=capture, dynamic=False)(*args)
    except Exception:
        if not graphs:
            raise
    return graphs[0]


def cuda_plan(function, *args, pattern=Rope):
    """The plan of the one region in `function`, for CUDA tensors laid out like `args`."""
    with torch.no_grad():
        _move_to_cuda(module := dynamo_graph(function, *args))
        info = GraphInfo(Flow(module, Mode.current(), Tracer()))
    grouping = Grouping(pattern(info, []))
    group = grouping.next_group()
    return grouping.retry_without_node(
        group, lambda barred, _: grouping.pattern.extract(group, barred)
    ).plan


def _move_to_cuda(module):
    def value(node):
        return node.meta["example_value"]

    with FakeTensorMode():
        for node in module.graph.nodes:
            if node.op == "placeholder":
                x = value(node)
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda:0")
                node.meta["example_value"] = fake
            elif node.op != "output":
                args, kwargs = torch.fx.map_arg((node.args, node.kwargs), value)
                node.meta["example_value"] = call(node, args, kwargs)


def programs(plan, target):
    """The kernels of `plan`, with ATen's order wherever it is known."""
    return lower_unchecked(plan, (), target).programs


def run_unchecked(plan, args):
    """Runs the kernels of `plan` with the likeliest formulas, which no probe has accepted."""
    device = args[0].device
    lowered = lower_unchecked(plan, (), Target.of(device))
    return Executable(plan, lowered, device).bind(()).call(*args)


def runner_of(remark):
    """What runs the op that a report names."""
    return getattr(torch.ops.fuserope, remark.op).default.runner


def machine_code(compiled, folder):
    """The SASS of a kernel for NVIDIA, which shows what the assembler has made of its PTX."""
    import triton

    (path := folder / "kernel.cubin").write_bytes(compiled.kernel)
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", path], text=True)


def keeps_the_order_of_its_dots(compiled):
    """Whether a thread holds two neighbours of each factor. With more, Triton permutes the sum."""
    return set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"])) == {"2"}
