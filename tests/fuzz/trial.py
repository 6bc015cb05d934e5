"""Tries one program."""

import contextlib
import copy
import logging
import warnings
from typing import NamedTuple

import torch

import fuserope

from fuzz.decode import decode
from fuzz.glue import glue
from fuzz.hoist import hoist
from fuzz.observe import difference, observe
from fuzz.program import Program
from fuzz.rope import rope

KINDS = {"rope": rope, "hoist": hoist, "decode": decode, "glue": glue}
MIX = "rope", "hoist", "glue", "decode", "rope", "glue", "rope", "glue"


class Outcome(NamedTuple):
    tags: list[str]
    fault: str | None = None


def program_of(seed, kind, device):
    kind = MIX[seed % len(MIX)] if kind == "all" else kind
    return Program(seed, KINDS[kind], device)


def trial(program, backend):
    """A difference is a fault only if torch's own backend of that kind does not have one too."""
    wanted, on_cpu = [], copy.copy(program)
    on_cpu.device = "cpu"
    with contextlib.suppress(Exception):
        for call in range(2):
            if program.device != "cpu":  # a bad index there would end the process's use of it
                observe(on_cpu, on_cpu.function(), call)
            wanted.append(observe(program, program.function(), call))
    if not wanted:
        return Outcome(["invalid in eager"])
    with fuserope.record() as report:
        found = _compare(program, backend, wanted)
    has_gradients = isinstance(wanted[0].gradients, list) and wanted[0].gradients
    tags = {"programs": True, "fused": report.fused, "hoisted": report.hoisted}
    tags["glue"] = report.glue
    tags["fused with gradients"] = report.fused and has_gradients
    tags["mismatch"] = any(miss.reason == "mismatch" for miss in report.missed)
    if found and _compare(program, "eager" if "eager" in backend else "inductor", wanted):
        tags["torch differs too"], found = True, None
    crashes = (m for m in report.missed if m.reason in ("internal_error", "kernel_failed"))
    found = found or next((f"{miss.reason}: {miss.detail[:300]}" for miss in crashes), None)
    return Outcome([tag for tag, holds in tags.items() if holds], found)


def quiet_trial(options, seed):
    """For the command's worker processes."""
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    program = program_of(seed, options.kind, options.device)
    if options.show:
        print(program, flush=True)
    return trial(program, options.backend)


def _compare(program, backend, wanted):
    torch.compiler.reset()
    compiled = torch.compile(program.function(), backend=backend, dynamic=program.dynamic)
    for call, want in enumerate(wanted):
        try:
            got = observe(program, compiled, call)
        except Exception as error:
            return f"call {call} raises {type(error).__name__}: {str(error)[:300]}"
        if found := difference(want, got, exact="eager" in backend):
            return f"call {call}, {found}"
    return None
