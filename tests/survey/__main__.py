"""Runs the survey, and rewrites the results in docs/survey.md."""

import argparse
import json
import logging
import multiprocessing
import os
import textwrap
import warnings
from collections import defaultdict
from functools import partial
from importlib import metadata
from pathlib import Path

import torch

import fuserope
from survey import diffusers_families, other_families, transformers_families

from support.check_models import RotationSpy, Run

ROOT = Path(__file__).parents[2]
PAGE, MARK = ROOT / "docs/survey.md", "## Results"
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


def results(jobs, device):
    names = defaultdict(lambda: defaultdict(list))
    for library, name, path in jobs:
        names[library][verdict(path)].append(name)
    lines = [MARK, "", f"With torch {metadata.version('torch')}, on `{device}`.", ""]
    lines += ["| Library | Fused | Left | Wrong | Not tried |", "|---|---|---|---|---|"]
    for library, found in names.items():
        counts = " | ".join(str(len(found[kind])) for kind in (FUSED, LEFT, WRONG, NOT_TRIED))
        lines.append(f"| {library} {metadata.version(library)} | {counts} |")
    for library, found in names.items():
        lines += ["", f"### {library}"]
        for kind in filter(found.get, VERDICTS):
            lines += ["", textwrap.fill(f"**{kind.capitalize()}:** {', '.join(found[kind])}.", 100)]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser("python -m survey", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/survey", help="kept for resuming")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    (folder := options.out / options.device).mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    jobs = [
        (library, name, folder / f"{library} {name}.json")
        for library, families in LIBRARIES.items()
        if any(metadata.distributions(name=library))
        for name, _ in families()
    ]
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=20) as pool:
        left = [job for job in jobs if not job[2].exists()]
        pool.map(partial(try_family, options.device), left, chunksize=1)
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + results(jobs, options.device))


if __name__ == "__main__":
    main()
