"""What a node reads and writes."""

import torch

from fuserope.graph.flow import Flow, has_unknown_effect
from fuserope.graph.trace import Mode, Tracer


def test_a_query_of_the_device_has_no_effect():
    graph = torch.fx.Graph()
    query = graph.call_function(torch.cuda.get_device_capability)
    graph.output(())
    flow = Flow(torch.fx.GraphModule({}, graph), Mode.current(), Tracer())
    assert flow.facts[query].pure and not has_unknown_effect(flow, query)
