"""Numbers and places, as the report spells them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from fuserope.ir.remarks import Location


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def first_three(items: Sequence[str]) -> str:
    return ", ".join(items[:3]) + (f" and {len(items) - 3} more" if len(items) > 3 else "")


def size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} µs"


def place(location: Location) -> str:
    """`file:line`, from the package's name or the working directory where that is shorter."""
    file = re.split(r"[/\\](?:site|dist)-packages[/\\]", location.file)[-1]
    if Path(file).is_relative_to(os.getcwd()):
        file = os.path.relpath(file)
    return f"{file}:{location.line}"


def file_and_line(location: Location) -> str:
    return f"{Path(location.file).name}:{location.line}"
