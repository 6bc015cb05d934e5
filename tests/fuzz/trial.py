"""Tries one program."""

import copy
import logging
import re
import warnings
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch

from fuserope.autograd import backward
from fuserope.kernels.custom_ops import runner
from fuserope.kernels.schedule import tiles
from fuserope.passes import overwrite, split_convolutions
from fuserope.patterns.glue import costs

from fuzz.decode import decode
from fuzz.glue import glue
from fuzz.hoist import hoist
from fuzz.images import images
from fuzz.observe import difference, observations
from fuzz.program import Program
from fuzz.rope import rope
from fuzz.rows import rows
from support.fallbacks import watching

KINDS = {"rope": rope, "hoist": hoist, "decode": decode, "glue": glue}
KINDS |= {"rows": rows, "images": images}
MIX = "rope", "rows", "images", "glue", "hoist", "rows", "images", "decode", "rope", "glue"
THRESHOLDS = [(costs, "LARGE"), (overwrite, "LARGE")]
THRESHOLDS += [(tiles, "MIN_ELEMENTS"), (split_convolutions, "MIN_ELEMENTS")]


class Outcome(NamedTuple):
    tags: list[str]
    fault: str | None = None


def program_of(seed, kinds, device):
    return Program(seed, KINDS[kinds[seed % len(kinds)]], device)


def trial(program, exact=True):
    """Unless `exact`, Inductor compiles, and what Inductor alone gets wrong too is no fault."""
    if program.device != "cpu" and program.has_indices:
        program = _as_far_as_it_runs_on_the_cpu(program)
    wanted = list(observations(program))
    settings = dict(mode=program.mode) if exact else dict(options={"fuserope.exact": False})
    replay = torch.cuda.CUDAGraph.replay
    with (
        _thresholds_of(program),
        watching() as (report, failures),
        _logged() as log,
        patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as replays,
    ):
        found = _compare(program, wanted, exact, backend="fuserope", **settings)
    valid = [seen for seen in wanted if not isinstance(seen, Exception)]
    after = "".join(graph.after for graph in report.graphs)
    tags = {
        "programs": valid,
        "invalid in eager": not valid,
        "fused": report.fused,
        "hoisted": report.hoisted,
        "glue": report.glue,
        "gradients": any(isinstance(seen.gradients, list) and seen.gradients for seen in valid),
        "split convolutions": re.search(r"\bconvolution[.(]", after),
        "overwritten": re.search(r"aten\.(gelu|silu|relu|sigmoid|tanh|mish)_\b", after),
        "replayed": replays.called,
    }
    if found and any(_first_difference(wanted, observations(program), exact) for _ in range(3)):
        tags["eager does not repeat itself"], found = True, None
    theirs = found and _compare(program, wanted, exact, backend="eager" if exact else "inductor")
    if found and found == theirs and ", meta " in found and ".stride(" in program.source:
        tags["reads a fake stride"], found = True, None  # a limit that docs/tracing.md lists
    elif theirs:
        tags["torch differs too"] = True
        found = f"{found} (so does Dynamo's trace)" if exact else None
    tags["unfused backward"] = unfused = [x for x in log if "a backward pass runs unfused" in x]
    failures += [line for line in unfused if "has strides" not in line]  # fake ones can be wrong
    if len(valid) == len(wanted):
        whys = [*log, *(x.why for x in report.outside), *(x.detail for x in report.missed)]
        failures += [why for why in whys if "PyTorch itself refuses" in why]
    found = found or next((text[:400] for text in failures), None)
    return Outcome([tag for tag, holds in tags.items() if holds], found)


def quiet_trial(options, seed):
    """For the command's worker processes."""
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    program = program_of(seed, options.kind, options.device)
    if options.show:
        print(program, flush=True)
    try:
        return trial(program, not options.inductor)
    except Exception as error:  # as after an assertion on the device
        return Outcome([], f"the trial raises {error!r}"[:400])


@contextmanager
def _logged():
    """Yields a list that gets what fuserope gives up on at run time, where there is no report."""
    lines = []

    def info(text, *args):
        lines.append(text % args)

    with patch.object(backward.log, "info", info), patch.object(runner.log, "info", info):
        yield lines


@contextmanager
def _thresholds_of(program):
    with ExitStack() as stack:
        for module, name in THRESHOLDS if program.low_thresholds else ():
            stack.enter_context(patch.object(module, name, 64))
        yield


def _as_far_as_it_runs_on_the_cpu(program):
    """A bad index would end this process's use of the GPU."""
    on_cpu, shorter = copy.copy(program), copy.copy(program)
    on_cpu.device = "cpu"
    valid = sum(not isinstance(seen, Exception) for seen in observations(on_cpu))
    shorter.calls = program.calls[:valid]
    return shorter


def _compare(program, wanted, exact, **settings):
    def compile_it(function):
        return torch.compile(function, dynamic=program.dynamic, **settings)

    torch.compiler.reset()
    return _first_difference(wanted, observations(program, compile_it), exact)


def _first_difference(wanted, gotten, exact):
    for call, (want, got) in enumerate(zip(wanted, gotten)):
        if found := difference(want, got, exact):
            return f"call {call}, {found}"
    return None
