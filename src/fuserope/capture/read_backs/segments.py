"""Finds `split`, attention on each piece, `cat` in a trace that was made with stand-in segments.

While Dynamo traces, three of its nodes are pointed at the functions below. A split by lengths then
gives two pieces, which stand for all short and all long segments. These functions only ever run on
fake tensors: the nodes are replaced, or the trace is thrown away.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fuserope.capture.read_backs.items import CaptureDeclined
from fuserope.compat.symbols import unbacked_lengths, unbacked_symbols
from fuserope.graph.examples import call, example
from fuserope.graph.source_lines import target_name
from fuserope.graph.trace import fingerprint, is_unpacking, tensor_arguments

_PERMUTATIONS = ("transpose", "permute", "movedim", "swapaxes")
_LAYOUT_ONLY = ("contiguous", "reshape", "view")
_HARMLESS = (*_PERMUTATIONS, *_LAYOUT_ONLY, "size", "stride", "getitem")
_ONLY_ATTENTION = "each segment must go through unmasked `scaled_dot_product_attention` alone"


def split_stand_in(tensor: Tensor, lengths: Tensor, dim: int) -> tuple[Tensor, ...]:
    sizes: list[Any] = list(tensor.shape)
    pieces = []
    for length in unbacked_lengths(tensor):
        sizes[dim] = length
        pieces.append(tensor.new_empty_strided(sizes, tensor.stride()))
    return tuple(pieces)


def attention_stand_in(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    cast = torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64
    dtype = torch.get_autocast_dtype(q.device.type) if cast else q.dtype
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)


def cat_stand_in(pieces: list[Tensor], dim: int, packed: Tensor, packed_dim: int) -> Tensor:
    sizes = list(pieces[-1].shape)
    sizes[dim] = packed.shape[packed_dim]
    return pieces[-1].new_empty(sizes)


def redirect_split(node: fx.Node) -> None:
    """Point `node`, the first user of the list of lengths, at `split_stand_in`."""
    if target_name(node) not in ("split", "split_with_sizes") or len(node.args) < 2:
        raise CaptureDeclined("the list of lengths goes to something other than `split`", node)
    tensor: Any = node.args[0]
    if example(tensor).requires_grad and torch.is_grad_enabled():
        raise CaptureDeclined("attention over segments has no backward pass", node)
    dim = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
    _redirect(node, split_stand_in, tensor, node.args[1][0], _constant(dim))  # type: ignore[index]


def redirect_use(node: fx.Node, split: fx.Node) -> None:
    """Point a user of the pieces of `split` at its stand-in, or check that it is harmless."""
    if node.target is F.scaled_dot_product_attention:
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
        given = dict(zip(names, node.args)) | node.kwargs
        if given.get("attn_mask") is not None or _constant(given.get("dropout_p", 0)):
            raise CaptureDeclined(_ONLY_ATTENTION, node)
        flags = given.get("is_causal", False), given.get("scale"), given.get("enable_gqa", False)
        _redirect(node, attention_stand_in, *map(given.get, names[:3]), *map(_constant, flags))
    elif node.target in (torch.cat, torch.concat) and "out" not in node.kwargs:
        dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
        _redirect(node, cat_stand_in, node.args[0], _constant(dim), split.args[0], split.args[2])
    elif target_name(node) not in _HARMLESS and tensor_arguments(node):
        raise CaptureDeclined(f"{_ONLY_ATTENTION}, but one goes to `{target_name(node)}`", node)


def _redirect(node: fx.Node, target: Any, *args: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", target, args, {}


def _constant(value: Any) -> Any:
    """Specialise the graph on a symbolic number, as the call being replaced would have."""
    value = example(value) if isinstance(value, fx.Node) else value
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(value)](value) if type(value) in kinds else value


@dataclass(frozen=True)
class SegmentOperand:
    """Q, K or V: `packed.permute(order)`, cut into segments along its last axis but one."""

    packed: fx.Node
    order: tuple[int, ...]
    lengths: fx.Node


@dataclass(frozen=True)
class SegmentAttention:
    operands: tuple[SegmentOperand, ...]
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    order: tuple[int, ...]
    """How each result is permuted before the `cat`."""


def match(cat: fx.Node) -> SegmentAttention:
    """What a `cat_stand_in` node computes. Raises `CaptureDeclined` unless it is attention."""
    pieces, dim = cat.args[:2]
    if not isinstance(pieces, list | tuple) or len(pieces) != 2:
        raise CaptureDeclined("`cat` joins something besides the segments", cat)
    short, long = (_match_piece(piece, index) for index, piece in enumerate(pieces))
    rank = len(long.order)
    # With at most one token, a causal mask hides nothing.
    if vars(short) | {"is_causal": long.is_causal} != vars(long):
        raise CaptureDeclined("segments of different lengths are treated differently", cat)
    if long.order[dim] != rank - 2 or long.order[-1] != rank - 1:  # type: ignore[index]
        raise CaptureDeclined("the segments are not joined along the axis that was split", cat)
    return long


def _match_piece(result: Any, index: int) -> SegmentAttention:
    attention, order = _undo_permutations(result, also=_LAYOUT_ONLY)
    if attention.target is not attention_stand_in:
        raise CaptureDeclined(_ONLY_ATTENTION, attention)
    operands = tuple(_match_operand(node, index) for node in attention.args[:3])
    q, k, v = (example(node) for node in attention.args[:3])  # type: ignore[arg-type]
    batch = slice(-3 if attention.args[5] else -2)
    if len({(x.ndim, fingerprint(x.shape[batch])) for x in (q, k, v)}) > 1:
        raise CaptureDeclined("Q, K and V are broadcast against each other", attention)
    if index and not unbacked_symbols(q.shape[-2]):
        raise CaptureDeclined("the code accepts segments of one length only", attention)
    return SegmentAttention(operands, *attention.args[3:], order)  # type: ignore[arg-type,call-arg]


def _match_operand(node: Any, index: int) -> SegmentOperand:
    piece, order = _undo_permutations(node, also=())
    split: Any = piece.args[0] if is_unpacking(piece) else piece
    if split.target is not split_stand_in or piece.args[1] != index:
        raise CaptureDeclined("Q, K and V must be pieces of the same segment", node)
    packed, lengths, dim = split.args
    if len(order) < 2 or order[-2] != dim % len(order):
        raise CaptureDeclined("attention does not run along the axis that was split", node)
    return SegmentOperand(packed, order, lengths)


def _undo_permutations(node: fx.Node, also: tuple[str, ...]) -> tuple[fx.Node, tuple[int, ...]]:
    """Returns `source` and `order`, such that `node` has the values of `source.permute(order)`."""
    order = tuple(range(example(node).ndim))
    while (name := target_name(node)) in (*_PERMUTATIONS, *also):
        source: Any = node.args[0]
        if name in _PERMUTATIONS:
            # The size of each axis tells where it came from.
            labelled = torch.empty(tuple(range(len(order))), device="meta")
            rest = fx.map_arg(node.args[1:], _constant)
            step = call(node, (labelled, *rest), node.kwargs).shape
            order = tuple(step[axis] for axis in order)
        elif _kind(example(source)) != _kind(example(node)):
            break
        node = source
    return node, order


def _kind(tensor: Tensor) -> Any:
    return fingerprint(tensor.shape), tensor.dtype
