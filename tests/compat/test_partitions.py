"""The inputs of the partitions that CUDA graphs record, checked without a GPU."""

import torch
from torch._inductor import config, utils
from torch._inductor.scheduler import Scheduler

from support.marks import INDUCTOR
from support.varlen import compile_and_compare, longest, packed, stand_in


def test_the_partition_after_a_read_back_takes_tensors_and_the_integer(monkeypatch):
    def model(x, cu_seqlens):
        return stand_in(x, cu_seqlens, longest(cu_seqlens))

    def as_on_a_gpu(scheduler, node):
        return "a read-back" if node.node and node.node.get_unbacked_symbol_defs() else None

    def watch(partition, metadata):
        def run(args):
            others.extend(x for x in args if not isinstance(x, torch.Tensor))
            return partition(args)

        return run

    others, stock = [], Scheduler.get_graph_partition_signature
    monkeypatch.setattr(Scheduler, "should_partition", as_on_a_gpu)
    monkeypatch.setattr(utils._unstable_customized_partition_wrapper, "wrapper", watch)
    with config.patch(force_disable_caches=True):
        compile_and_compare(model, packed(5, 7), packed(9, 3), options=INDUCTOR)
    assert others == [7, 9]
    assert Scheduler.get_graph_partition_signature is stock
