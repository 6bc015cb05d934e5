"""Explains the sums that look like RoPE and are not one. Other sums get no remark."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torch import Tensor, fx

from fuserope.compat.tracing import FakeTensor
from fuserope.graph.examples import example, tensors_of
from fuserope.graph.flow import storages
from fuserope.graph.node_info import GraphInfo, numel
from fuserope.graph.operands import concrete
from fuserope.graph.rules import RULES, Kind
from fuserope.graph.source_lines import missed, target_name
from fuserope.ir.remarks import Missed, Reason
from fuserope.patterns.rope.pattern import ADVICE
from fuserope.patterns.rope.rotations import LINEAR, MAX_CONE, Rejection
from fuserope.regions.growth import gathers
from fuserope.regions.pattern import advice_on

_SEARCH = 4 * MAX_CONE
_SUMS = ("add", "sub", "iadd", "isub", "add_", "sub_")


def _miss(node: fx.Node, reason: Reason, detail: str, *others: fx.Node) -> Missed:
    return missed(node, reason, detail, advice_on(reason, "rotation", ADVICE), *others)


def explain(info: GraphInfo, rejection: Rejection) -> Missed | None:
    seed, refutation = rejection.seed, rejection.refutation
    trigonometric = _has_cos_and_sin(info, seed) or _has_signed_swap(info, seed)
    moves = [node for node in sorted(rejection.cone) if moves_channels(info, node)]
    if refutation and rejection.source:
        if not (trigonometric or (refutation.crosses_channels and _has_tables(info, seed))):
            return None
        irregular = "strided pieces" in refutation.why
        reason = Reason.UNSUPPORTED_INDEXING if irregular else Reason.NOT_A_ROTATION
        joined = [node for node in moves if not info.is_view(node)]
        return _miss((joined or [seed])[-1], reason, refutation.why, *moves, seed)
    operands = info.sources(seed)[:2]
    if not trigonometric or len(operands) < 2:
        return None
    paths = [main_ancestors(info, operand) for operand in operands]
    if not any(moves_channels(info, node) for path in paths for node in path):
        return None
    common = [node for node in paths[0] if node in paths[1]]
    if not common:
        path = max(
            paths, key=lambda p: sum(moves_channels(info, n) for n in p if n in rejection.cone)
        )
        ends = [next((n for n in p if n not in rejection.cone), p[-1]) for p in paths]
        names = " and ".join(f"`{end.name.removeprefix('l_').strip('_')}`" for end in ends)
        why = f"the two products read different tensors: {names}"
        return _miss(path[0], Reason.NOT_A_ROTATION, why, *ends, seed)
    between = sorted({node for path in paths for node in path if node > max(common)}, reverse=True)
    for node in between:
        if target_name(node) in _SUMS and _has_cos_and_sin(info, node):
            why = "one product reads channels that an earlier sum has already rotated"
            return _miss(seed, Reason.NOT_A_ROTATION, why, node)
        about = info.of(node)
        if about.problem or (about.kind & ~LINEAR and not info.flow.facts[node].writes):
            ruled_out = all(op in RULES and RULES[op].kind & ~LINEAR for op in about.ops)
            why = about.problem if not (about.ops and ruled_out) else ""
            why = why or "only moves, casts and products can be"
            reason = Reason.MUTATION if info.flow.facts[node].writes else Reason.UNSUPPORTED_OP
            why = f"`{target_name(node)}` is inside the rotation, and {why}"
            return _miss(node, reason, why, seed)
    if len(between) >= MAX_CONE:
        why = f"over {MAX_CONE} nodes lie between the tensor and the sum that rotates it"
        return _miss(seed, Reason.TOO_LARGE, why)
    return _miss(seed, Reason.NOT_A_ROTATION, "the result is not of the form a * x[i] + b * x[j]")


def untraceable_sums(info: GraphInfo) -> Iterator[Missed]:
    """Sums of a cos and a sin product that could not even be traced."""
    for node in info.flow.graph.nodes:
        result = example(node)
        if not isinstance(result, Tensor) or target_name(node) not in _SUMS:
            continue
        if (why := info.of(node).problem) and numel(node) and _has_cos_and_sin(info, node):
            why = why if isinstance(result, FakeTensor) else f"it is on a {type(result).__name__}"
            yield _miss(node, Reason.UNSUPPORTED_TENSOR, why)


def ancestors(info: GraphInfo, node: fx.Node, limit: int) -> list[fx.Node]:
    found = [node]
    for ancestor in found:
        found += [p for p in info.sources(ancestor) if p not in found and len(found) < limit]
    return found


def factors_of(info: GraphInfo, node: fx.Node) -> list[fx.Node]:
    """The operands of the product that `node` is, casts and signs aside."""
    for _ in range(4):
        sources = info.sources(node)
        if len(sources) == 2 and target_name(node).strip("i_") == "mul":
            return sources
        if len(sources) != 1:
            break
        node = sources[0]
    return []


def _has_cos_and_sin(info: GraphInfo, seed: fx.Node) -> bool:
    """Whether its factors are named cos and sin. Tables often come in as arguments."""
    found = []
    for operand in info.sources(seed):
        tables = sorted(factors_of(info, operand), key=numel)
        tables = [t for t in tables if concrete(example(t).shape[-1:]) not in ((), (1,))]
        names = " ".join(node.name for table in tables for node in ancestors(info, table, 6))
        found.append(set(re.findall(r"(?<![a-z])(cos|sin)(?:e|ine)?(?![a-z])", names)))
    return len(found) == 2 and all(found) and found[0] | found[1] == {"cos", "sin"}


def _has_signed_swap(info: GraphInfo, seed: fx.Node) -> bool:
    """Whether `cat((-x2, x1))` of two equal parts of one tensor comes shortly before `seed`."""
    level = {seed}
    for _ in range(4):
        level = {x for node in level for x in info.sources(node) if numel(x) == numel(seed)}
        level = {x for x in level if not info.of(x).kind & Kind.COMBINE}
        if any(_is_signed_swap(info, node) for node in level):
            return True
    return False


def _is_signed_swap(info: GraphInfo, node: fx.Node) -> bool:
    parts = info.sources(node)
    if not info.of(node).kind & Kind.JOIN or list(map(target_name, parts)).count("neg") != 1:
        return False
    cuts = [info.sources(part)[0] if target_name(part) == "neg" else part for part in parts]
    widths = {concrete(example(cut).shape[-1:]) for cut in cuts}
    one_tensor = len(set(cuts)) == 2 and storages(cuts[0]) == storages(cuts[-1])
    return one_tensor and len(widths) == 1 and min(widths) > (1,) and example(node).dim() > 2


def _has_tables(info: GraphInfo, seed: fx.Node) -> bool:
    """Whether both products broadcast a factor that varies along tokens and channels."""
    products = [factors_of(info, operand) for operand in info.sources(seed)]
    tables = [min(factors, key=numel) for factors in products if factors]
    varying = [sum(size > 1 for size in concrete(example(table).shape)) for table in tables]
    return len(tables) == 2 and all(numel(t) < numel(seed) for t in tables) and min(varying) >= 2


def main_ancestors(info: GraphInfo, start: fx.Node) -> list[fx.Node]:
    """The ancestors of `start` along its largest operands, nearest first."""
    found = [start]
    for node in found:
        sources = info.producers(node)
        largest = max(map(numel, sources), default=0)
        fresh = [x for x in sources if x not in found and (2 * numel(x) > largest or not numel(x))]
        heavy = info.of(node).ops & {"mm", "addmm", "bmm", "convolution", "cos", "sin"}
        found += fresh if len(found) < _SEARCH and not heavy else ()
    return found


def moves_channels(info: GraphInfo, node: fx.Node) -> bool:
    about, sources = info.of(node), info.sources(node)
    if about.kind & Kind.JOIN or about.ops & {"roll", "flip"} or gathers(about.ops):
        return True
    results = tensors_of(node)
    cuts = about.ops & {"slice", "split", "split_with_sizes", "unbind", "select"}
    return bool(
        cuts
        and results
        and sources
        and concrete(results[0].shape[-1:]) != concrete(example(sources[0]).shape[-1:])
    )
