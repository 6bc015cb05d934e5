"""Tries one family."""

import json
import logging
import warnings

import torch

import fuserope
from survey import diffusers_families, other_families, transformers_families

from support.check_models import RotationSpy, Run

LIBRARIES = {
    "transformers": transformers_families.families,
    "diffusers": diffusers_families.families,
    "timm": other_families.timm,
    "litgpt": other_families.litgpt,
    "rotary-embedding-torch": other_families.rotary,
}
WRONG, LEFT, FUSED, NOT_TRIED = VERDICTS = "wrong", "left", "fused", "not tried"
"""From the worst. A family gets the worst verdict of the models that were tried."""


def first_that_rotates(cases, device):
    for case in cases:
        try:
            for place in dict.fromkeys(["cpu", device]):  # a bad index would end the use of a GPU
                model, inputs = case.build(torch.bfloat16, place)
                with RotationSpy() as spy:
                    model(**inputs)
        except Exception:
            continue
        return (model, inputs, spy.multiplies) if spy.multiplies else None
    return None


def judge(model, inputs, rotation):
    eager = Run(model, inputs)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="fuserope_eager")
    try:
        with torch.no_grad(), fuserope.record() as report:
            compiled(**inputs)
    except Exception as error:
        torch.compiler.reset()
        try:
            Run(torch.compile(model, backend="eager"), inputs)
        except Exception:
            return NOT_TRIED, "Dynamo fails on it"
        return WRONG, repr(error)
    fused = Run(compiled, inputs)
    if not fused.equals(eager):
        return WRONG, str(report)
    return LEFT if rotation - (eager.multiplies - fused.multiplies) else FUSED, str(report)


def try_family(device, job):
    library, name, path = job
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    models = dict(LIBRARIES[library]())[name]
    try:
        runs = [(model, first_that_rotates(cases, device)) for model, cases in models()]
    except ImportError:
        runs = []
    results = {model: judge(*run) for model, run in runs if run}
    path.write_text(json.dumps(results, indent=1))
    print(library, name, verdict(path), flush=True)


def verdict(path):
    found = [result for result, _ in json.loads(path.read_text()).values()]
    return min(found, key=VERDICTS.index, default=NOT_TRIED)
