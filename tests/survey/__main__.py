"""Compares every family with its uncompiled self. Results are kept, so a run can be resumed."""

import argparse
import json
import os
import re
import sys
import textwrap
from collections import Counter, defaultdict
from functools import partial
from importlib import metadata
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configs name a pretrained backbone

from support.workers import TIMED_OUT, run_all
from survey.trial import EXACT, LIBRARIES, NOT_TRIED, STEPS, WRONG, families, quiet_trial, verdict

ROOT = Path(__file__).parents[2]
PAGE, MARK = ROOT / "docs/coverage.md", "## Results"
NOT_RUN = "not run"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m survey", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build/survey", help="the folder of the results")
    add("--device", default="cpu")
    add("--jobs", type=int, default=os.cpu_count())
    add("--only", default="", help="a regular expression for 'library family step'")
    add("--again", nargs="+", default=[], choices=[WRONG, EXACT, NOT_TRIED], help="these verdicts")
    add("--family-seconds", type=float, default=120, help="processor time for one step of a family")
    add("--seconds", type=float, default=float("inf"), help="time for the whole run")
    add("--page", action="store_true", help="rewrite the results in docs/coverage.md")
    return parser.parse_args()


def load(path):
    """A later line replaces an earlier one. The last may have been cut off."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(row["job"]): row for row in (json.loads(x) for x in lines if x.endswith("]}"))}


def describe(job, result):
    wrong = [f"{name}: {x['detail']}" for name, x in result["models"].items() if "detail" in x]
    return " ".join([*job, verdict(result), *wrong[:3] * (verdict(result) != EXACT)])


def page(jobs, results, device):
    names = defaultdict(list)
    for library, name, step in sorted({*jobs, *results}):
        result = results.get((library, name, step))
        names[library, step, verdict(result) if result else NOT_RUN].append(name)
    columns = [EXACT, WRONG, NOT_TRIED] + [NOT_RUN] * bool(jobs - results.keys())
    lines = [MARK, "", f"With torch {metadata.version('torch')}, on `{device}`.", ""]
    lines += [f"| Library | Step | {' | '.join(map(str.capitalize, columns))} |"]
    lines += ["|---" * (2 + len(columns)) + "|"]
    libraries = [library for library in LIBRARIES if any(key[0] == library for key in results)]
    for library in libraries:
        for step in STEPS:
            counts = " | ".join(str(len(names[library, step, v])) for v in columns)
            lines.append(f"| {library} {metadata.version(library)} | {step} | {counts} |")
    rotary = {
        job[:2]: all(model.get("fused") for model in models)
        for job, result in sorted(results.items())
        if job[2] == STEPS[0] and verdict(result) == EXACT
        if (models := [model for model in result["models"].values() if model.get("rotates")])
    }
    fused = "Each exact family in which rotary code ran has a fused rotation or decode step"
    lines += ["", fused + ("." if all(rotary.values()) else ", unless it is listed below.")]
    for library in libraries:
        tried = {name for step in STEPS for v in (EXACT, WRONG) for name in names[library, step, v]}
        untried = sorted({n for step in STEPS for n in names[library, step, NOT_TRIED]} - tried)
        lists = {f"Wrong in {step}": names[library, step, WRONG] for step in STEPS}
        lists["Rotary, but not fused"] = [
            n for (of, n), ok in rotary.items() if of == library and not ok
        ]
        lists["Not tried"] = untried
        lists["Not tried in training"] = sorted({*names[library, STEPS[1], NOT_TRIED]} - {*untried})
        paragraphs = [f"**{title}:** {', '.join(some)}." for title, some in lists.items() if some]
        lines += ["", f"### {library}"] * bool(paragraphs)
        lines += ["\n" + textwrap.fill(text, 100) for text in paragraphs]
    return "\n".join(lines) + "\n"


def main():
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    results = load(path := options.out / f"{options.device}.jsonl")
    installed = [library for library in LIBRARIES if any(metadata.distributions(name=library))]
    every = [(lib, name, step) for lib in installed for name in families(lib) for step in STEPS]
    jobs = [job for job in every if re.search(options.only, " ".join(job))]
    left = [job for job in jobs if job not in results or verdict(results[job]) in options.again]
    trial = partial(quiet_trial, options.device)
    for job, result, death in run_all(
        trial, left, options.jobs, options.family_seconds, options.seconds
    ):
        if death:
            how = dict(verdict=NOT_TRIED if death == TIMED_OUT else WRONG, detail=death)
            result = dict(models={job[1]: how})
        results[job] = result
        with path.open("a") as file:
            print("\n" + json.dumps(result | dict(job=job)), end="", file=file)
        print(describe(job, result), flush=True)
    tally = Counter(verdict(results[job]) if job in results else NOT_RUN for job in jobs)
    print(dict(tally))
    if options.page:
        text = page(set(every), results, options.device)
        PAGE.write_text(PAGE.read_text().partition(MARK)[0] + text)
    sys.exit(bool(tally[WRONG]))


if __name__ == "__main__":
    main()
