"""The interface of a pass that runs inside Inductor."""

from torch._inductor.custom_graph_pass import CustomGraphPass

__all__ = ["CustomGraphPass"]
