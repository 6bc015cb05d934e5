"""Which versions of torch are tested, and what happens if a private name has changed."""

from __future__ import annotations

import functools
import inspect
import pkgutil
import warnings
from typing import Any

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
            "are still checked against eager. If a patch no longer fits, code may run uncompiled.",
            RuntimeWarning,
            stacklevel=1,
        )


class _Missing(type):
    """Stands for a name that torch lacks. It can be subclassed, and raises when it is used."""

    path = ""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(
            f"fuserope needs `{cls.path}` for this, which torch {torch.__version__} lacks"
        )

    __instancecheck__ = __call__


def private(path: str, fallback: Any = None) -> Any:
    """Imports a private name of torch, such as `torch._ops.OpOverload`.

    If torch lacks it, the result is `fallback`, or else raises an `ImportError` when it is used.
    """
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _Missing("Missing", (), {"path": path}) if fallback is None else fallback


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
