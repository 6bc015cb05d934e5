import torch

from fuserope.graph.flow import Flow
from fuserope.graph.trace import Mode, Tracer
from fuserope.passes.inline import inline


def test_a_trailing_default_is_left_out_as_the_dispatcher_does():
    """Inductor's lowering of `add` takes no positional alpha."""
    calls = []

    def backend(module, inputs):
        flow = Flow(module, Mode.current(), Tracer())
        for node in [x for x in flow.graph.nodes if x.op == "call_function"]:
            assert inline(flow, node, flow.facts[node].trace)
        calls.extend(x.args[1:] for x in flow.graph.nodes if x.op == "call_function")
        return module

    add = torch.ops.aten.add.Scalar
    torch.compile(lambda x: add(add(x, 0.5), 0.25, 2), backend=backend)(torch.ones(3))
    assert calls == [(0.5,), (0.25, 2)]
