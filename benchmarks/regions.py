"""Single regions beside eager, Inductor, hand-written peers and the copy floor."""

from functools import partial

import torch

from benchmarks import peers, timing
from benchmarks.cases import REGIONS, Contender
from benchmarks.timing import WITH_INDUCTOR
from fuserope.check.timing import copy_floor_us, device_us, input_sets
from fuserope.kernels.custom_ops.cpu_loops import HOT_CALLS

TUNED = {"combo_kernels": True, "coordinate_descent_tuning": True}


def _as_real(*args):
    return [torch.view_as_real(x) if x.is_complex() else x for x in args]


def contenders(region, device, names):
    found = {
        "eager": Contender(region.eager),
        "inductor": Contender(timing.compiled(region.eager, "inductor")),
        "inductor tuned": Contender(
            timing.compiled(region.eager, "inductor", options=TUNED), _as_real
        ),
        "fuserope": Contender(timing.compiled(region.eager, "fuserope")),
        WITH_INDUCTOR: Contender(timing.compiled(region.eager, WITH_INDUCTOR)),
    }
    others = region.others.items() if device == "cuda" else ()
    usable = {n: c for n, c in others if n not in peers.PACKAGES or peers.installed(n)}
    return {name: found[name] for name in names} | usable


def make_inputs(region, device, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    with torch.device(device):
        return region.inputs()


def moved_bytes(region, args, results):
    read = [x for position, x in enumerate(args) if position not in region.unread]
    return sum(x.nbytes for x in (*read, *results)) + region.written(*args)


def first_calls(region, rivals, make):
    """A record for each contender with its accuracy, and the bytes that the region must move."""
    want, records = region.eager(*make(0)), {}
    moved = moved_bytes(region, make(), want)
    for name, (function, adapt) in rivals.items():
        accuracy = timing.accuracy(function(*adapt(*make(0))), want)
        records[name] = {"case": region.name, "contender": name, "mb": moved / 1e6, **accuracy}
    return records, moved


def measure(region, names):
    make, rivals = partial(make_inputs, region, "cuda"), contenders(region, "cuda", names)
    records, moved = first_calls(region, rivals, make)
    yield
    sets, floor = input_sets(make, moved), copy_floor_us(moved)
    for name, (function, adapt) in rivals.items():
        us = device_us(function, [adapt(*args) for args in sets])
        records[name] |= {"us": us, "times_floor": us / floor}
    del sets
    yield list(records.values())
    for name, (function, adapt) in rivals.items():
        records[name]["launches"] = len(timing.launches(partial(function, *adapt(*make()))))


def measure_on_cpu(region):
    """Minima, since other work on the machine only ever adds time.

    A small region gets its C++ loops after many calls. Its bits and its time are taken after those.
    """
    make = partial(make_inputs, region, "cpu")
    rivals = contenders(region, "cpu", ("eager", "inductor", "fuserope"))
    args = make()
    small = sum(x.nbytes for x in args) < 1e7
    for _ in range(HOT_CALLS * small):
        rivals["fuserope"].function(*args)
    del args
    records, _ = first_calls(region, rivals, make)
    yield
    calls = {name: partial(rival.function, *make()) for name, rival in rivals.items()}
    for name, us in timing.wall_us(calls, 1, 500 if small else 5, min).items():
        records[name]["us"] = us
    del calls
    yield list(records.values())


def jobs():
    names = "eager", "inductor", "inductor tuned", "fuserope", WITH_INDUCTOR
    return [partial(measure, region, names) for region in REGIONS]


def cpu_jobs():
    return [partial(measure_on_cpu, region) for region in REGIONS]
