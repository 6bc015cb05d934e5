"""Forward plus backward of a region, beside Inductor and Liger, and its gradients' bits."""

from functools import partial

import torch

from benchmarks import timing
from benchmarks.cases import REGIONS
from benchmarks.regions import contenders, make_inputs, moved_bytes
from fuserope.check.timing import copy_floor_us, device_us, input_sets


def _step(function, gradients, *args):
    with torch.enable_grad():
        outputs = function(*args)
    return torch.autograd.grad(outputs, [x for x in args if x.requires_grad], gradients)


def measure(region):
    # The default from torch 2.14 on. Without it, Inductor alone would copy the incoming gradients.
    torch._functorch.config.guess_tangent_strides_as_outputs = True

    def make(seed=None):
        args = list(make_inputs(region, timing.DEVICE, seed))
        gradients = [torch.randn_like(y) for y in region.eager(*args)]
        for position in region.trained:
            args[position] = args[position].detach().requires_grad_()
        return gradients, args

    def ready(name, gradients, args):
        function, adapt = rivals[name]
        return partial(_step, function, gradients, *adapt(*args))

    rivals = contenders(region, timing.DEVICE, ("eager", "inductor", "fuserope"))
    want = ready("eager", *make(0))()
    records = {name: {"case": f"{region.name}, training", "contender": name} for name in rivals}
    for name, record in records.items():
        record |= timing.accuracy(ready(name, *make(0))(), want)
    gradients, args = make()
    # The backward reads the inputs again, and the gradients; it writes as much as the forward.
    moved = 2 * moved_bytes(region, args, gradients) + sum(x.nbytes for x in gradients)
    del want, gradients, args
    yield
    sets, floor = input_sets(make, moved), copy_floor_us(moved)
    for name, record in records.items():
        steps = [(ready(name, *inputs),) for inputs in sets]
        record["us"] = device_us(lambda step: step(), steps)
        record |= {"times_floor": record["us"] / floor, "peak_mb": timing.peak_mb(steps[0][0])}
    del sets, steps
    yield list(records.values())
    for name, record in records.items():
        record["launches"] = len(timing.launches(ready(name, *make())))


def jobs():
    return [partial(measure, region) for region in REGIONS if region.trained]
