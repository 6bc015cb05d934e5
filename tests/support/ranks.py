"""What each of two gloo processes runs for tests/test_distributed.py.

One pair of processes runs many checks, because starting them takes longer than most checks.
"""

import json
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fuserope

from support import spellings
from support.check_programs import profiled
from support.marks import INDUCTOR
from support.training import assert_follows, assert_fused, loss_curve, task

RANKS = 2


def collectives(run):
    with profiled() as profiler:
        result = run()
    return result, sum(event.name.startswith("gloo:") for event in profiler.events())


def ddp(mesh):
    def gradients(prepare):
        model, _, loss = task("qwen3", seed=dist.get_rank())
        # If the wrapper were collected before the backward pass, nothing would be reduced.
        wrapped = prepare(DistributedDataParallel(model, bucket_cap_mb=0.2))
        loss(wrapped).backward()
        return [p.grad for p in model.parameters()]

    # Dynamo cuts the graph at each bucket, and this model is smaller than the usual first one.
    with fuserope.record() as report, mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1000):
        got = gradients(partial(torch.compile, backend="fuserope"))
    assert len(report.graphs) > 1
    assert_fused(report, 2)
    torch.testing.assert_close(got, gradients(lambda model: model), rtol=1e-4, atol=1e-6)


def fsdp(name, mesh):
    def curve(compile):
        model, blocks, loss = task(name, seed=dist.get_rank())
        for block in blocks:
            if compile:
                block.compile(backend="fuserope")
            fully_shard(block, mesh=mesh)
        return loss_curve(fully_shard(model, mesh=mesh), loss)

    with fuserope.record() as report:
        got = curve(compile=True)
    assert report.fused and not report.missed, str(report)
    assert_follows(got, curve(compile=False))


def parallel_plan(mesh):
    """The projections hand out local heads, as in transformers and torchtitan."""

    def step(prepare):
        model, blocks, loss = task("qwen3")
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        for block in blocks:
            parallelize_module(block, mesh, plan | {"self_attn.o_proj": RowwiseParallel()})
        prepared = prepare(model)
        loss(prepared)
        return collectives(lambda: float(loss(prepared).detach()))

    with fuserope.record() as report:
        got = step(partial(torch.compile, backend="fuserope"))
    assert_fused(report, 2)
    assert all(record.norm and "2, 11, 32]" in record.layout for record in report.fused)
    assert got == step(lambda model: model)


def per_head(turn, norm):
    def function(q, k, w, cos, sin):
        q, k = (norm(x.view(*x.shape[:2], x.shape[2] // 16, 16), w) for x in (q, k))
        return turn(q.transpose(1, 2), cos, sin), turn(k.transpose(1, 2), cos, sin)

    return function


def across_heads(q, k, w, cos, sin):
    q, k = (spellings.round_then_weigh(x, w).unflatten(2, (4, 16)) for x in (q, k))
    return tuple(spellings.rotate_half(x.transpose(1, 2), cos, sin) for x in (q, k))


HALVES = per_head(spellings.rotate_half, spellings.round_then_weigh)
PAIRS = per_head(spellings.adjacent, lambda x, w: F.rms_norm(x, w.shape, w))
# The function, and the dimension that is sharded for each of Q and K, the weight, and the tables.
DTENSORS = {
    "heads": (HALVES, 2, None, None),
    "heads, library norm": (PAIRS, 2, None, None),
    "tokens and tables": (HALVES, 1, None, 0),
    "tokens, whole tables": (PAIRS, 1, None, None),
    "a norm across sharded heads": (across_heads, 2, 0, None),
}


def dtensors(name, mesh, dynamic=False, options=None):
    function, heads, weight, tables = DTENSORS[name]
    shapes = (3, 6, 64), (3, 6, 64), (64 if function is across_heads else 16,), (6, 8), (6, 8)
    whole = [torch.randn(shape, requires_grad=True) for shape in shapes]
    placements = [Replicate() if d is None else Shard(d) for d in (heads, heads, weight, tables)]
    args = [
        distribute_tensor(x.detach(), mesh, [placement]).requires_grad_()
        for x, placement in zip(whole, [*placements, placements[-1]])
    ]

    def step(function, args):
        outputs = function(*args)
        return outputs, torch.autograd.grad(outputs, args, [y.detach() for y in outputs])

    compiled = torch.compile(
        function, backend="fuserope", fullgraph=True, dynamic=dynamic, options=options
    )
    with fuserope.record() as report:
        step(compiled, args)
    assert_fused(report, 1)
    assert bool(report.fused[0].norm) == (function is not across_heads), str(report)
    with tempfile.TemporaryDirectory() as folder:
        report.save(Path(folder) / "report")
    (got, gradients), ours = collectives(partial(step, compiled, args))
    (want, _), theirs = collectives(partial(step, function, args))
    assert ours <= theirs and (theirs > 0 or function is not across_heads), (ours, theirs)
    for a, b in zip(got, want, strict=True):
        assert (type(a), a.placements, a.stride()) == (DTensor, b.placements, b.stride())
        assert options == INDUCTOR or torch.equal(a.to_local(), b.to_local())
    found = [x.full_tensor() for x in (*got, *gradients)]
    expected = [x for part in step(function, whole) for x in part]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def uneven_shards(mesh):
    """Ranks with unequal shards might decide differently, so all leave the nodes alone."""
    x = distribute_tensor(torch.randn(3, 5, 16), mesh, [Shard(0)])
    cos, sin = (distribute_tensor(torch.randn(5, 8), mesh, [Replicate()]) for _ in range(2))
    with fuserope.record() as report:
        got = torch.compile(spellings.rotate_half, backend="fuserope")(x, cos, sin)
    assert not report.fused and [miss.reason for miss in report.missed] == ["unsupported_tensor"]
    assert torch.equal(got.to_local(), spellings.rotate_half(x, cos, sin).to_local())


CHECKS = {
    # First, so that both ranks compile it into the empty cache at the same time.
    "dtensor, heads, inductor": partial(dtensors, "heads", options=INDUCTOR),
    **{f"dtensor, {name}": partial(dtensors, name) for name in DTENSORS},
    "dtensor, heads, dynamic": partial(dtensors, "heads", dynamic=True),
    "dtensor, uneven shards": uneven_shards,
    "parallel plan": parallel_plan,
    "ddp": ddp,
    **{f"fsdp, {name}": partial(fsdp, name) for name in ("qwen3", "flux")},
}
QUICK = [
    "dtensor, heads",
    "dtensor, heads, dynamic",
    "dtensor, uneven shards",
    "parallel plan",
    "ddp",
    "fsdp, qwen3",
]
OTHERS = [name for name in CHECKS if name not in QUICK]


def main(rank, folder, names):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh, outcomes = init_device_mesh("cpu", (RANKS,)), {}
    for name in names:
        torch.compiler.reset()
        torch.manual_seed(0)
        try:
            CHECKS[name](mesh)
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
