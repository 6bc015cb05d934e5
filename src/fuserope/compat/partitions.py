"""Lets a CUDA graph follow a read-back.

Inductor's code has `u0 = x.item(); buf1 = None`, and passes both to the next partition of the
graph. Recording that partition then fails, because an input is neither a tensor nor an integer.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from fuserope.compat.versions import signature_mismatch

_NEEDED = (
    "torch._inductor.scheduler:Scheduler.get_graph_partition_signature(self, partitions)",
    "torch._inductor.ir:GraphPartitionSignature(symbol_inputs, input_nodes, output_nodes, "
    "input_deallocation)",
    "torch._inductor.ir:NoneLayout",
)


def only_real_inputs() -> AbstractContextManager[Any]:
    """Patch Inductor for the block, so that no partition takes such a `None`."""
    if signature_mismatch(*_NEEDED):
        return nullcontext()
    from torch._inductor.ir import NoneLayout
    from torch._inductor.scheduler import Scheduler

    original = Scheduler.get_graph_partition_signature

    def signatures(*args: Any, **kwargs: Any) -> Any:
        found = original(*args, **kwargs)
        for signature in found:
            for name, node in list(signature.input_nodes.items()):
                if isinstance(getattr(node, "layout", None), NoneLayout):
                    del signature.input_nodes[name], signature.input_deallocation[name]
        return found

    return patch.object(Scheduler, "get_graph_partition_signature", signatures)
