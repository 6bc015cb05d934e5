"""Runs the survey, and rewrites the results in docs/survey.md."""

import argparse
import multiprocessing
import os
import textwrap
from collections import defaultdict
from functools import partial
from importlib import metadata
from pathlib import Path

from survey.trial import FUSED, LEFT, LIBRARIES, NOT_TRIED, VERDICTS, WRONG, try_family, verdict

ROOT = Path(__file__).parents[2]
PAGE, MARK = ROOT / "docs/survey.md", "## Results"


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
    with multiprocessing.get_context("spawn").Pool() as pool:
        left = [job for job in jobs if not job[2].exists()]
        pool.map(partial(try_family, options.device), left, chunksize=1)
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + results(jobs, options.device))


if __name__ == "__main__":
    main()
