"""What happens when a kernel that passed its check fails later, as on a full disk."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class Fallback:
    """Runs kernels until one raises, and PyTorch ops from then on."""

    def __init__(self) -> None:
        self.broken = False

    def run(self, kernels: Callable[..., T], reference: Callable[..., T], *args: Any) -> T:
        """Call `kernels` or else `reference`. Kernels that raise must not have written."""
        if self.broken:
            return reference(*args)
        try:
            return kernels(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            results = reference(*args)  # raises if the input is at fault
            self.broken = True
            warn_of_failure(error)
            return results


def warn_of_failure(error: Exception) -> None:
    message = f"fuserope: a kernel failed, so PyTorch ops replace it: {error!r}"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
