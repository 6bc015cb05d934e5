"""Which versions of torch are tested, and whether a private name is still what a patch expects."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import warnings

import torch
from torch.torch_version import TorchVersion

NEWEST_TESTED = "2.16"
_FIRST_UNTESTED = "2.17.0.dev0"


def warn_if_untested() -> None:
    _warn_once(str(torch.__version__))


@functools.cache
def _warn_once(version: str) -> None:
    if TorchVersion(version) >= _FIRST_UNTESTED:
        warnings.warn(
            f"fuserope is tested up to torch {NEWEST_TESTED}, and this is torch {version}. Results "
            "are still checked against eager, but a patch whose target has changed is left off.",
            RuntimeWarning,
            stacklevel=1,
        )


def signature_mismatch(*targets: str) -> str | None:
    """Why a patch of the `targets` would not fit this torch, or None if it does.

    A target is `module:name`, or for a function `module:name(the parameters that it begins with)`.
    """
    for target in targets:
        path, _, parameters = target.removesuffix(")").partition("(")
        expected = parameters.split(", ") if parameters else []
        try:
            found = pkgutil.resolve_name(path)
            fits = (
                not expected or [*inspect.signature(found).parameters][: len(expected)] == expected
            )
        except (ImportError, AttributeError, TypeError, ValueError):
            fits = False
        if not fits:
            return f"torch {torch.__version__} has no `{target.partition(':')[2]}`"
    return None
