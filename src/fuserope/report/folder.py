"""Writes a report's files, over an earlier report but over nothing else."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fuserope.report.page import HEAD

PAGE, DATA = "index.html", "report.json"
STAMP = "# Written by fuserope's Report.save, which replaces or removes this file next time.\n"
"""How every graph's and every kernel's file begins."""


def graph_file(index: int, stage: str) -> str:
    return f"graph_{index}_{stage}.txt"


def kernel_file(op: str) -> str:
    return f"kernel_{op}.py"


def write(folder: Path, files: Mapping[str, str]) -> Path:
    """Write `files`, or none if a foreign file is in the way. Returns the path of the page."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot save a report in {folder}, which is not a folder")
    earlier = _earlier_report(folder)
    for name in files:
        if (folder / name).exists() and folder / name not in earlier:
            raise FileExistsError(
                f"{folder / name} is not from an earlier report; save to another folder"
            )
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content, encoding="utf-8", errors="replace", newline="\n")
    for path in earlier:
        if path.name not in files:
            path.unlink()
    return folder / PAGE


def _earlier_report(folder: Path) -> list[Path]:
    """The files that its `report.json` lists. A copy under another name belongs to the user."""
    page = [folder / PAGE] if _begins(folder / PAGE, HEAD) else []
    try:
        listed = _listed(json.loads((folder / DATA).read_bytes()))
    except (OSError, ValueError, LookupError, TypeError):
        return page
    stamped = [path for path in folder.iterdir() if path.name in listed and _begins(path, STAMP)]
    return [*page, folder / DATA, *stamped] if page else stamped


def _listed(data: Any) -> set[str]:
    graphs = range(len(data["graphs"]))
    names = {graph_file(index, stage) for index in graphs for stage in ("before", "after")}
    return names | {kernel_file(record["op"]) for record in data["fused"] + data.get("glue", [])}


def _begins(path: Path, start: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) == start.encode()
