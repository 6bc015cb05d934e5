"""Compares everything that a caller can see after two runs of one call."""

from __future__ import annotations

import functools
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fuserope.compat import subclasses
from fuserope.testing.copies import Call, captured, is_plain_tensor

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
"""Relative to |element| plus the RMS of its row, because a rotation's two terms can cancel."""

Observed = dict[str, Any]
"""Tensors and plain values, by the expression that reaches each, such as `output[0]`."""

_PLAIN = (bool, int, float, complex, str, bytes, type(None))
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def observe(call: Call, result: Any) -> Observed:
    fn = call.fn
    roots = {"args": call.args, "kwargs": call.kwargs, **captured(fn)}
    if isinstance(fn, functools.partial):
        roots["partial"], fn = (fn.args, fn.keywords), fn.func
    roots["self"] = getattr(fn, "__self__", fn)
    inputs = {name: x for label, root in roots.items() for name, x in _leaves(label, root, set())}
    return inputs | dict(_leaves("output", result, set()))


def is_result(name: str) -> bool:
    return name == "output" or name.startswith(("output[", "output."))


def reachable(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object inside `roots` once, by the shortest expression that reaches it."""
    queue, seen = list(roots.items()), set()
    for name, value in queue:
        if id(value) not in seen and not isinstance(value, _PLAIN):
            seen.add(id(value))
            yield name, value
            queue += [(name + suffix, item) for suffix, item in _parts(value)]


def _leaves(name: str, value: Any, entered: set[int]) -> Iterator[tuple[str, Any]]:
    if subclasses.is_local_wrapper(value):  # such as a quantised weight, which has few ops
        yield from ((f"{name}.{path}", x) for path, x in subclasses.parts(value).items())
        return
    if isinstance(value, (Tensor, *_PLAIN)):
        yield name, value
    elif _has_bytes(value):
        yield name, f"bytes with the SHA-1 {hashlib.sha1(value.tobytes()).hexdigest()}"
        return
    if id(value) not in entered and (parts := _parts(value)):
        entered = entered | {id(value)}
        for suffix, item in parts:
            yield from _leaves(name + suffix, item, entered)


def _has_bytes(value: Any) -> bool:
    """NumPy's arrays and PIL's images do. Those of an array of objects are addresses."""
    has_method = callable(getattr(type(value), "tobytes", None))
    return has_method and not getattr(getattr(value, "dtype", None), "hasobject", False)


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, _PLAIN):
        return []
    if isinstance(value, Tensor):
        return [(".grad", value.grad)] if value.is_leaf and value.grad is not None else []
    if isinstance(value, Mapping):
        items = list(value.items())
        named = [(f"[{key!r}]", item) for key, item in items if _is_plain_key(key)]
        # An optimizer's state is keyed by the parameters.
        by_tensor = (item for key, item in items if isinstance(key, Tensor))
        return named + [(f"[<tensor {index}>]", item) for index, item in enumerate(by_tensor)]
    if isinstance(value, (tuple, list, deque)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, nn.Module):
        public = [(n, x) for n, x in vars(value).items() if n[0] != "_" or isinstance(x, Tensor)]
        named = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        return [(f".{name}", x) for name, x in (*named, *public, *value.named_children())]
    if isinstance(value, (type, ModuleType)) or hasattr(value, "__code__"):
        return []
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    stored = {**getattr(value, "__dict__", {}), **slots}  # reading some by name would raise
    return [(f".{name}", item) for name, item in stored.items() if name[:2] != "__"]


def _is_plain_key(key: Any) -> bool:
    return all(map(_is_plain_key, key)) if isinstance(key, tuple) else isinstance(key, _PLAIN)


def bit_difference(got: Observed, want: Observed) -> str | None:
    """Describe the first difference of any kind. None if the two runs agree."""
    return first_difference(got, want, True, 0) or _stride_difference(got, want)


def first_difference(
    got: Observed, want: Observed, bitwise: bool, tolerance: float | None
) -> str | None:
    """Describe the first difference, looking at results first. None if the two runs agree."""
    if tolerance is None:
        tolerance = _tolerance(want)
    if extra := [name for name in got if name not in want and isinstance(got[name], Tensor)]:
        return f"{extra[0]} exists only in the compiled run"
    got_owners, want_owners = _owners(got), _owners(want)
    for name in sorted(want, key=lambda name: not is_result(name)):
        if name not in got:
            return f"{name} is missing from the compiled run"
        actual, expected = got[name], want[name]
        if type(actual) is float and type(expected) is float:
            actual, expected = torch.tensor([actual, expected], dtype=torch.float64)
        traits = _properties(actual) | {"the memory of": got_owners.get(name)}
        for trait, value in (
            _properties(expected) | {"the memory of": want_owners.get(name)}
        ).items():
            if traits[trait] != value:
                return f"{name} has {trait} {traits[trait]}, but in eager {value}"
        if not isinstance(expected, Tensor) or _same_bits(actual, expected):
            continue
        if problem := _compare(_numbers(actual), _numbers(expected), bitwise, tolerance):
            return f"{name} {problem}"
    return None


def _stride_difference(got: Observed, want: Observed) -> str | None:
    """Describe the first difference in strides. Even an axis of size 1 can pick a later kernel."""
    for name, x in want.items():
        has_strides = isinstance(x, Tensor) and x.layout == torch.strided and x.numel()
        if has_strides and got[name].stride() != x.stride():
            return f"{name} has strides {got[name].stride()}, but in eager {x.stride()}"
    return None


def _tolerance(seen: Observed) -> float:
    """The tolerance of the coarsest dtype in the call, whose roundings reach all results."""
    dtypes = {x.dtype.to_real() for x in seen.values() if isinstance(x, Tensor)}
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max((TOLERANCES.get(dtype, torch.finfo(dtype).eps) for dtype in floats), default=0.0)


def _properties(value: Any) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        return {"type": type(value).__name__, "value": repr(value)}
    traits = {
        "type": "Tensor",
        "dtype": value.dtype,
        "shape": tuple(value.shape),
        "device": value.device,
        "requires_grad": value.requires_grad,
        "layout": value.layout,
    }
    if value.layout == torch.strided and value.numel():
        # No element is reached through the stride of an axis of size 1.
        traits["strides"] = tuple(s if n > 1 else None for n, s in zip(value.shape, value.stride()))
    return traits


def _owners(seen: Observed) -> dict[str, str]:
    """The first name for each tensor's memory. Two results may be separate parts of one buffer."""
    inputs: dict[int, str] = {}
    results: dict[int, str] = {}
    owners = {}
    for name, x in seen.items():
        if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.numel():
            storage = x.untyped_storage().data_ptr()
            if storage in inputs or not is_result(name):
                owners[name] = inputs.setdefault(storage, name)
            else:
                owners[name] = results.setdefault(x.data_ptr(), name)
    return owners


def _same_bits(got: Tensor, want: Tensor) -> bool:
    """The quick test, on the device. Most of what is compared are weights that no call writes."""
    if not all(is_plain_tensor(x) and not (x.is_complex() or x.is_neg()) for x in (got, want)):
        return False
    return torch.equal(*(x.detach().view(INTEGERS[x.itemsize]) for x in (got, want)))


def _numbers(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().resolve_conj().cpu()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _compare(got: Tensor, want: Tensor, bitwise: bool, tolerance: float) -> str | None:
    if not want.is_floating_point():
        wrong, standard = got != want, ""
    else:
        info = torch.finfo(want.dtype)
        got, want = got.double(), want.double()
        same = (got == want) | (got.isnan() & want.isnan())
        if bitwise:
            wrong = ~same | ((got.signbit() != want.signbit()) & ~want.isnan())
            standard = " (bit for bit)"
        else:
            size = want.nan_to_num(0, 0, 0).abs()
            row = size.square().mean(-1, keepdim=True).sqrt()
            allowed = tolerance * (size + row) + 2 * info.smallest_normal * info.eps
            wrong = ~same & ~((got - want).abs() <= allowed)
            standard = f" (tolerance {tolerance:g})"
    if not wrong.any():
        return None
    index = tuple(wrong.nonzero()[0].tolist())
    return (
        f"differs from eager{standard} in {int(wrong.sum())} of {wrong.numel()} elements, first at "
        f"{list(index)}: {got[index].item()!r}, but in eager {want[index].item()!r}"
    )
