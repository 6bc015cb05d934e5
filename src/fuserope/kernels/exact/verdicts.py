"""Keeps the outcome of a check on a GPU in torch's cache folder, for the next process."""

from __future__ import annotations

import hashlib
import re
from contextlib import suppress
from typing import Any

import torch

from fuserope.compat.caches import cache_folder, surroundings
from fuserope.kernels.target import interpreting


def _is_kept(device: torch.device) -> bool:
    """On the CPU, bits also depend on the processor and on the number of threads."""
    return device.type == "cuda" and not interpreting()


class Verdict:
    """One file, named after all that it depends on. It repeats its name, so damage shows."""

    def __init__(self, device: torch.device, *subject: Any) -> None:
        folder = cache_folder() if _is_kept(device) else None
        text = (
            re.sub(" at 0x[0-9a-f]+", "", repr((surroundings(device), subject))) if folder else ""
        )
        self.name = hashlib.sha256(text.encode()).hexdigest()
        self.file = folder and folder / self.name

    def stored(self) -> bool | None:
        with suppress(OSError):
            content = self.file.read_bytes() if self.file else b""
            return next((x for x in (True, False) if content == self._content(x)), None)
        return None

    def store(self, passes: bool) -> None:
        if self.file:
            with suppress(OSError):  # a full disk only costs the next process some time
                self.file.parent.mkdir(parents=True, exist_ok=True)
                self.file.write_bytes(self._content(passes))

    def _content(self, passes: bool) -> bytes:
        return f"{self.name} {'passes' if passes else 'fails'}\n".encode()
