"""Writes a report's files, over an earlier report but over nothing else."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from fuserope.report.page import HEAD

PAGE = "index.html"
STAMP = "# Written by fuserope's Report.save, which replaces or removes this file next time.\n"
"""How every graph's and every kernel's file begins."""


def write(folder: Path, files: Mapping[str, str]) -> Path:
    """Returns the path of the page. Nothing is written if anything is in the way."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"cannot save a report in {folder}, which is not a folder")
    listed = (*folder.glob("graph_*.txt"), *folder.glob("kernel_*.py"))
    earlier = [path for path in listed if _begins(path, STAMP)]
    if _begins(folder / PAGE, HEAD):
        earlier += [folder / PAGE, folder / "report.json"]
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


def _begins(path: Path, start: str) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(start)) == start.encode()
