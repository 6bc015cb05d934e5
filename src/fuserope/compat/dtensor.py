"""DTensors and their local shards. Importing DTensor is slow, so that is left to the user."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

Dims = tuple[int | None, ...]
"""For each dimension of the mesh, the tensor dimension that it shards. None means replicated."""
_CONVERSIONS = ("from_local", "to_local", "redistribute", "full_tensor")


def _library() -> Any:
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor(value: Any) -> bool:
    return type(value) is getattr(_library(), "DTensor", None)


def shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor. Any other tensor is its own shard."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def with_shard(like: Any, local: Tensor) -> Tensor:
    return type(like)(local, like._spec, requires_grad=False) if is_dtensor(like) else local


def distribution(tensor: Any) -> Any:
    """A hashable description of how `tensor` is spread, or None for a plain tensor."""
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def even_dims(tensor: Any) -> Dims | None:
    """The `Dims` of a DTensor with equal shards on all ranks and no pending sum. Otherwise None."""
    if not is_dtensor(tensor):
        return None
    kinds = _library().Shard, _library().Replicate
    if any(type(placement) not in kinds for placement in tensor.placements):
        return None
    dims = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
    sizes = [size if isinstance(size, int) else size.node.hint for size in tensor.shape]
    for dim, ranks in zip(dims, tensor.device_mesh.shape):
        if dim is not None:
            if not sizes[dim] or sizes[dim] % ranks:
                return None
            sizes[dim] //= ranks
    return dims


def is_conversion(node: fx.Node) -> bool:
    """Whether `node` only wraps, unwraps or redistributes a DTensor."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    values = (n.meta.get("example_value") for n in (node, *node.all_input_nodes))
    return str(name).endswith(_CONVERSIONS) and any(map(is_dtensor, values))


def to_local(tensor: Any, users: Dims) -> Tensor:
    """This rank's shard. Its gradient is partial where `tensor` is replicated and `users` not."""
    gradient = [
        _library().Partial() if placement.is_replicate() and dim is not None else placement
        for placement, dim in zip(tensor.placements, users)
    ]
    return tensor.to_local(grad_placements=gradient)


def from_local(
    local: Tensor, peer: Any, dims: Dims, shape: Sequence[int], stride: Sequence[int]
) -> Tensor:
    """A DTensor on the mesh of `peer`."""
    library = _library()
    placements = [library.Replicate() if dim is None else library.Shard(dim) for dim in dims]
    return library.DTensor.from_local(
        local, peer.device_mesh, placements, shape=tuple(shape), stride=tuple(stride)
    )
