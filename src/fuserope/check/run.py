"""Compiles each sample, compares its bits with eager's, and times it against a copy."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fuserope.check.regions import SAMPLES, Sample
from fuserope.check.timing import copy_floor_us, device_us, input_sets
from fuserope.explain import record
from fuserope.kernels.exact.verify import difference
from fuserope.kernels.target import runs_kernels

NO_GPU = "no GPU with Triton, so the plans ran as PyTorch ops: no kernel was tried or timed"


def chosen_device() -> torch.device:
    gpu = torch.device("cuda")
    return gpu if torch.cuda.is_available() and runs_kernels(gpu) else torch.device("cpu")


def machine(device: torch.device) -> dict[str, str]:
    installed = {package.name: package.version for package in metadata.distributions()}
    versions = {
        name: installed.get(name, "not installed") for name in ("fuserope", "torch", "triton")
    }
    return versions | {"device": torch.cuda.get_device_name() if device.type == "cuda" else "CPU"}


def outcomes(device: torch.device) -> Iterator[dict[str, Any]]:
    with torch.no_grad():
        for name, sample in SAMPLES.items():
            yield {"region": name, **_check_sample(sample, device)}


def _check_sample(sample: Sample, device: torch.device) -> dict[str, Any]:
    shapes = sample.shapes(4096 if device.type == "cuda" else 128)
    first_written = len(shapes) - sample.written
    written = slice(first_written, len(shapes))

    def make() -> list[Tensor]:
        floats = [
            torch.randn(shape, device=device).to(
                torch.bfloat16 if n < first_written else torch.float32
            )
            for n, shape in enumerate(shapes)
        ]
        *rows, width = shapes[0]
        return [*floats, torch.randint(width, rows, device=device)] if sample.classes else floats

    ours, compiled = make(), torch.compile(sample.function, backend="fuserope", dynamic=False)
    theirs = [x.clone() for x in ours]
    with record() as report:
        got = [*compiled(*ours), *ours[written]]
    problem = difference(got, [*sample.function(*theirs), *theirs[written]])
    times_copy = None
    if device.type == "cuda" and sample.timed:
        moved = sum(x.nbytes for x in (*ours, *got))
        floor = copy_floor_us(moved)
        times_copy = device_us(compiled, input_sets(make, moved)) / floor
    fused = bool(report.fused or report.glue)
    return {"fused": fused, "exact": not problem, "problem": problem, "times_copy": times_copy}
