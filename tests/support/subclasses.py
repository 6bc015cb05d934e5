"""A quantised weight as a tensor subclass, and torchao's."""

from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import return_and_correct_aliasing

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Integers, and a scale for each row. A subclass of it may override `product`."""

    def __new__(cls, integers, scale, shift=0):
        layout = dict(strides=integers.stride(), dtype=scale.dtype, device=scale.device)
        return cls._make_wrapper_subclass(cls, integers.shape, **layout)

    def __init__(self, integers, scale, shift=0):
        self.integers, self.scale, self.shift = integers, scale, shift

    @classmethod
    def random(cls, rows=24, columns=32, device="cpu", shift=0):
        integers = torch.randint(-128, 128, (rows, columns), dtype=torch.int8, device=device)
        return cls(integers, torch.rand(rows, 1, device=device).bfloat16() / 64, shift)

    def __repr__(self):
        return type(self).__name__

    def __tensor_flatten__(self):
        return ["integers", "scale"], self.shift

    @classmethod
    def __tensor_unflatten__(cls, inner, shift, size, stride):
        return cls(inner["integers"], inner["scale"], shift)

    def product(self, x):
        return F.linear(x, self.integers.to(x.dtype)) * self.scale.T + self.shift

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                return args[1].product(args[0])
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op not in (aten.detach.default, aten.slice.Tensor, aten.clone.default, aten.mul_.Tensor):
            raise NotImplementedError(op)
        weight, *rest = args
        integers = weight.integers if op is aten.mul_.Tensor else op(weight.integers, *rest)
        result = cls(integers, op(weight.scale, *rest), weight.shift)
        return return_and_correct_aliasing(op, args, kwargs or {}, result)


def quantised(module, kind):
    from torchao import quantization as ao

    settings = dict(set_inductor_config=False)
    rows = ao.PerRow() if next(module.parameters()).is_cuda else ao.PerTensor()
    config = dict(
        int8=lambda: ao.Int8WeightOnlyConfig(**settings),
        int8_dynamic=lambda: ao.Int8DynamicActivationInt8WeightConfig(**settings),
        fp8=lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=rows, **settings),
        fp8_weights=lambda: ao.Float8WeightOnlyConfig(**settings),
    )[kind]()
    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):  # CPUs run fp8 too
        ao.quantize_(module, config)
    return module
