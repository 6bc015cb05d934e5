"""Single regions beside eager, Inductor, hand-written peers and the copy floor."""

from functools import partial

import torch

from benchmarks import peers, timing
from benchmarks.cases import REGIONS, Contender
from benchmarks.timing import WITH_INDUCTOR
from fuserope.check.timing import copy_floor_us, device_us, input_sets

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


def measure(region, names, device="cuda"):
    make = partial(make_inputs, region, device)
    rivals, records = contenders(region, device, names), {}
    want = region.eager(*make(0))
    moved = moved_bytes(region, make(), want)
    for name, (function, adapt) in rivals.items():
        accuracy = timing.accuracy(function(*adapt(*make(0))), want)
        records[name] = {"case": region.name, "contender": name, "mb": moved / 1e6, **accuracy}
    del want
    yield
    if device == "cuda":
        sets, floor = input_sets(make, moved), copy_floor_us(moved)
        for name, (function, adapt) in rivals.items():
            us = device_us(function, [adapt(*args) for args in sets])
            records[name] |= {"us": us, "times_floor": us / floor}
        del sets
    else:
        calls = {name: partial(f, *adapt(*make())) for name, (f, adapt) in rivals.items()}
        repeats = min(max(int(5e7 // moved), 1), 50)
        for name, us in timing.wall_us(calls, repeats, rounds=7 if moved > 1e8 else 101).items():
            records[name]["us"] = us
        del calls
    yield list(records.values())
    for name, (function, adapt) in rivals.items() if device == "cuda" else ():
        records[name]["launches"] = len(timing.launches(partial(function, *adapt(*make()))))


def jobs():
    names = "eager", "inductor", "inductor tuned", "fuserope", WITH_INDUCTOR
    return [partial(measure, region, names) for region in REGIONS]


def cpu_jobs():
    return [partial(measure, region, ("inductor", "fuserope"), "cpu") for region in REGIONS]
