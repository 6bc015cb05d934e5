"""Runs a plan as PyTorch ops: the CPU path, the fallback, and what Inductor compiles on CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuserope.compat.dispatch import autocast_off
from fuserope.ir import formulas
from fuserope.ir.plan import Layout, Plan
from fuserope.ir.sizes import Hints
from fuserope.ir.values import Value, viewed


def run(plan: Plan, args: Sequence[Any], *, traced: bool = False) -> list[Tensor]:
    """With `traced`, autograd or a compiler is watching, and eager's bits are not promised."""
    if traced:
        plan = plan.rewritten(lambda _, v: formulas.expand(v) if v.op == "complex_mul" else v)
    with autocast_off():
        machine = _Machine(plan, args, traced)
        for value in plan.values:
            machine.compute(value)
        outputs = machine.outputs()
        machine.write()
    return outputs


class _Machine:
    def __init__(self, plan: Plan, args: Sequence[Any], traced: bool) -> None:
        self.plan, self.args, self.traced = plan, args, traced
        self.sizes = Hints(args[len(plan.inputs) + plan.numbers :])
        self.device = args[0].device
        self.tensors: dict[Value, Any] = {}
        self.targets = {write.target for write in plan.writes}

    def compute(self, value: Value) -> None:
        args = [self.tensors[arg] for arg in value.args]
        if value in self.targets and value.op == "take":
            return
        if value.op in _POINTWISE:
            result = _POINTWISE[value.op](*args)
        elif value.op in _LIBRARY:
            for i, strides in enumerate(() if self.traced else value.attrs):
                args[i] = _laid_out(args[i], self.sizes.of_all(strides))
            result = _LIBRARY[value.op](value.dtype, *args)
        else:
            result = getattr(self, f"_{value.op}")(value, *args)
        self.tensors[value] = result

    def outputs(self) -> list[Tensor]:
        results, taken = [], set()
        for output in self.plan.outputs:
            owner, tensor = viewed(output.value), self.tensors[output.value]
            shape, strides = map(self.sizes.of_all, (output.layout.shape, output.layout.strides))
            reusable = owner.op != "input" and owner not in taken and not self.traced
            if reusable and tensor.stride() == strides and tensor.storage_offset() == 0:
                taken.add(owner)
            else:
                tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
            tensor = torch.view_as_complex(tensor) if output.layout.complex else tensor
            results.append(tensor if self.traced else tensor.detach())
        return results

    def write(self) -> None:
        sources = [self.tensors[write.value] for write in self.plan.writes]
        aliased = [viewed(write.value).op == "input" for write in self.plan.writes]
        sources = [x.clone() if alias else x for x, alias in zip(sources, aliased)]
        for write, source in zip(self.plan.writes, sources):
            if write.target.op == "take":
                view = self._view(write.target.args[0])
                index = self._positions(write.target, view, self.tensors[write.target.args[1]])
                view.scatter_(write.target.attrs[0], index, source)
            else:
                self._view(write.target).copy_(source)

    def _view(self, value: Value) -> Tensor:
        """Unlike `compute`, never a copy."""
        if value.op == "input":
            return self._input(value)
        parent = self._view(value.args[0])
        if value.op == "reshape":
            return parent.view(self._shape(value))
        return getattr(self, f"_{value.op}")(value, parent)

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self.sizes.of_all(value.shape)

    def _window(self, attrs: tuple[Any, ...], length: int) -> tuple[slice, ...]:
        dim, start, step = attrs[0], self.sizes.of(attrs[1]), attrs[2]
        return *[slice(None)] * dim, slice(start, start + (length - 1) * step + 1, step)

    def _positions(self, value: Value, x: Tensor, index: Tensor) -> Tensor:
        dim, wraps = value.attrs
        return torch.where(index < 0, index + x.shape[dim], index).long() if wraps else index.long()

    def _input(self, value: Value) -> Tensor:
        tensor = self.args[value.attrs[0]]
        return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor

    def _argument(self, value: Value) -> Any:
        return self.args[len(self.plan.inputs) + value.attrs[0]]

    def _number(self, value: Value) -> Any:
        return value.attrs[0]

    def _table(self, value: Value) -> Tensor:
        return torch.tensor(value.attrs, device=self.device)

    def _full(self, value: Value) -> Tensor:
        return torch.full(self._shape(value), value.attrs[0], dtype=value.dtype, device=self.device)

    def _nothing(self, value: Value) -> Tensor:
        return torch.zeros(self._shape(value), dtype=value.dtype, device=self.device)

    def _permute(self, value: Value, x: Tensor) -> Tensor:
        return x.permute(value.attrs)

    def _slice(self, value: Value, x: Tensor) -> Tensor:
        return x[self._window(value.attrs, self._shape(value)[value.attrs[0]])]

    def _reshape(self, value: Value, x: Tensor) -> Tensor:
        return x.reshape(self._shape(value))

    def _expand(self, value: Value, x: Tensor) -> Tensor:
        return x.expand(self._shape(value))

    def _flip(self, value: Value, x: Tensor) -> Tensor:
        return x.flip(value.attrs)

    def _take(self, value: Value, x: Tensor, index: Tensor) -> Tensor:
        return x.gather(value.attrs[0], self._positions(value, x, index))

    def _cat(self, value: Value, *parts: Tensor) -> Tensor:
        return torch.cat(parts, value.attrs[0])

    def _put(self, value: Value, base: Tensor, part: Tensor) -> Tensor:
        result = base.clone()
        result[self._window(value.attrs, part.shape[value.attrs[0]])] = part
        return result

    def _choose(self, value: Value, mask: Tensor, chosen: Tensor, otherwise: Tensor) -> Tensor:
        return torch.where(mask != 0, chosen, otherwise)

    def _cast(self, value: Value, x: Tensor) -> Tensor:
        return x.to(value.dtype)

    def _reduce(self, value: Value, x: Tensor) -> Tensor:
        return x.sum(-1, keepdim=True)

    def _total(self, value: Value, x: Tensor) -> Tensor:
        return x.sum(value.attrs, keepdim=True)


def as_returned(layout: Layout, sizes: Hints) -> tuple[Any, Any, torch.dtype]:
    """The shape, strides and dtype of the tensor that the op takes or returns for `layout`."""
    shape, strides = sizes.of_all(layout.shape), sizes.of_all(layout.strides)
    if not layout.complex:
        return shape, strides, layout.dtype
    return shape[:-1], tuple(stride // 2 for stride in strides[:-1]), layout.dtype.to_complex()


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x` with the strides that eager's operand had."""
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides)):
        return x
    distinct = x[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(x.shape)


def _complex_mul(_: torch.dtype, *pairs: Tensor) -> Tensor:
    a, b = (torch.view_as_complex(x.clone() if x.storage_offset() % 2 else x) for x in pairs)
    return torch.view_as_real(a * b)


def _optional(x: Any) -> Tensor | None:
    return x if isinstance(x, Tensor) else None


_POINTWISE: dict[str, Callable[..., Tensor]] = {
    "neg": torch.neg,
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": torch.div,
    "fma": lambda a, b, c: a * b + c,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "cosine": torch.cos,
    "sine": torch.sin,
    "clamp_min": torch.clamp_min,
    "keep_if_at_least": lambda x, value, bound: torch.where(value >= bound, x, 0),
}

_LIBRARY: dict[str, Callable[..., Tensor]] = {
    "complex_mul": _complex_mul,
    "addcmul": lambda _, a, b, c, scale: torch.addcmul(a, b, c, value=scale),
    "add_scaled": lambda _, a, b, alpha: torch.add(a, b, alpha=alpha),
    "div_by_number": lambda _, x, divisor: x / divisor,
    "matmul_by_two": lambda _, a, b: torch.bmm(a, b),
    "cpu_sqrt": lambda _, x: x.sqrt(),
    "narrow_rsqrt": lambda _, x: x.rsqrt(),
    "narrow_root": lambda _, x, power: x.pow(power),
    "cos": lambda _, x: x.cos(),
    "sin": lambda _, x: x.sin(),
    "var": lambda _, x, correction: x.var(-1, keepdim=True, correction=correction),
    "sum": lambda dtype, x: x.sum(-1, keepdim=True, dtype=dtype),
    "mean": lambda dtype, x: x.mean(-1, keepdim=True, dtype=dtype),
    "norm2": lambda dtype, x: torch.linalg.vector_norm(x, 2, -1, keepdim=True, dtype=dtype),
    "rms_norm": lambda _, x, weight, eps: F.rms_norm(x, x.shape[-1:], _optional(weight), eps),
    "layer_norm": lambda _, x, weight, bias, eps: F.layer_norm(
        x, x.shape[-1:], _optional(weight), _optional(bias), eps
    ),
}
