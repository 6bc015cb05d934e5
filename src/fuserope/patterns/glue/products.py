"""Which matrix products join the glue, and which work shares their launch."""

from __future__ import annotations

from collections.abc import Container, Sequence

from torch import fx

from fuserope.compat.symbols import marked_dynamic
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import Storage, storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete, free_symbols
from fuserope.graph.rules import Kind, op_name
from fuserope.graph.walk import reached
from fuserope.kernels.target import runs_kernels
from fuserope.regions.growth import gathers

MIN_WEIGHTS = 2**17
MAX_WEIGHTS = 2**26
"""With more, cuBLAS runs at the speed of the memory, and a launch no longer counts."""
MAX_EXPERT_WEIGHTS = 2**30
"""Of all experts of a product. Its check draws as many random numbers."""
MANY_ROWS = 256
MAX_PROLOGUE = 2**13
"""The elements of a left factor that each program may compute again."""
_ON_WEIGHTS = Kind.VIEW | Kind.COPY | Kind.CAST | Kind.SCALE | Kind.COMBINE


def is_bound_by_weights(info: GraphInfo) -> bool:
    """Whether reading weights for few rows is the graph's work. Otherwise no build would pay."""
    shapes = {node: shape for node in info.flow.graph.nodes if (shape := _shape(info, node))}
    large = any(inner * columns >= MIN_WEIGHTS for _, inner, columns in shapes.values())
    few = all(rows < MANY_ROWS for rows, _, _ in shapes.values())
    return large and few and not any(map(_has_dynamic_length, shapes))


def _has_dynamic_length(node: fx.Node) -> bool:
    """As a prompt has. A guard on its rows would compile the graph again for a longer one."""
    return any(free_symbols(*x.shape[1:-1]) for x in tensors_of(node))


def _shape(info: GraphInfo, node: fx.Node) -> tuple[int, int, int] | None:
    """The rows, the inner size and the columns of the product that `node` makes."""
    trace = info.flow.facts[node].trace
    for step in (x for x in (trace.steps if trace else ()) if op_name(x.op) in ("mm", "addmm")):
        weight, result = (trace.tensors[x.index] for x in (step.arguments["mat2"], *step.results))  # type: ignore[union-attr]
        return concrete((result.shape[0], *weight.shape))  # type: ignore[no-any-return]
    if "bmm" in info.flow.facts[node].ops and info.of(node).kind & Kind.PRODUCT:
        left, result = (example(x) for x in (info.sources(node)[0], node))
        rows = concrete(result.numel() // (columns := result.shape[-2] * result.shape[-1]))
        return rows, *concrete((left.shape[-1], columns))
    return None


def weight_steps(info: GraphInfo, node: fx.Node, apart: Container[fx.Node]) -> list[fx.Node]:
    """The nodes that make the weight of a product, and that its kernel can do as it loads that.

    They dequantise it, or pick an expert's. Nothing else reads their results.
    """
    flow, shape, steps = info.flow, _shape(info, node), list[fx.Node]()
    size = shape and shape[1] * shape[2] * (shape[0] if "bmm" in info.of(node).ops else 1)

    def is_step(step: fx.Node, user: fx.Node, storage: Storage) -> bool:
        about, sources = info.of(step), info.sources(step)
        picks = gathers(about.ops) and numel(sources[0]) <= MAX_EXPERT_WEIGHTS
        fits = "bmm" in info.of(node).ops if picks else not gathers(about.ops)
        return (
            fits
            and not (about.problem or about.kind & ~_ON_WEIGHTS or step in apart)
            and set(info.accessors(storage)) == {user}
            and flow.same_grad_mode(step, node)
            and not (flow.is_tracked(step) or any(map(flow.is_written, (step, *sources))))
            and (picks or sum(numel(x) >= numel(step) for x in sources) == 1)
        )

    user = node
    while large := [x for x in info.sources(user) if numel(x) == size]:
        (storage,) = storages(large[-1])
        if not is_step(step := flow.creators[storage], user, storage):
            break
        steps.append(user := step)
        if gathers(info.of(step).ops):
            break
    return steps


def why_by_library(info: GraphInfo, node: fx.Node) -> str:
    """Why a product of few rows stays with the library. Empty if a kernel may try it."""
    result, shape = example(node), _shape(info, node)
    if not (shape and runs_kernels(result.device)) or info.flow.is_tracked(node):
        return "it is a matrix product"
    if shape[1] * shape[2] > MAX_WEIGHTS and not weight_steps(info, node, ()):
        return "cuBLAS is faster for so large a weight"
    symbols = free_symbols(*result.shape)
    if symbols and not symbols.isdisjoint(marked_dynamic(node.graph)):
        return "its number of rows has no bound"
    return ""


def fits_prologue(sources: Sequence[fx.Node]) -> bool:
    return all(numel(x) <= MAX_PROLOGUE for x in sources)


def fits_epilogue(info: GraphInfo, node: fx.Node, results: Sequence[fx.Node]) -> bool:
    """Whether a program can do `node` for its own columns of the products' `results`."""
    if info.of(node).kind & (Kind.REDUCE | Kind.PRODUCT | Kind.JOIN) or info.scatters(node):
        return False
    if any(numel(node) > numel(x) for x in results):
        return False
    widens = (
        info.of(node).kind == Kind.CAST and example(node).itemsize > example(results[0]).itemsize
    )
    return not (widens and _feeds_a_statistic(info, node))


def _feeds_a_statistic(info: GraphInfo, cast: fx.Node) -> bool:
    """As the first step of a norm does. It belongs to the norm, which then reads fewer bytes."""
    stops = Kind.REDUCE | Kind.PRODUCT | Kind.CAST

    def onward(node: fx.Node) -> Sequence[fx.Node]:
        ends = node is not cast and (info.of(node).problem or info.of(node).kind & stops)
        return () if ends else list(node.users)

    return any(info.of(node).kind & Kind.REDUCE for node in reached([cast], onward))
