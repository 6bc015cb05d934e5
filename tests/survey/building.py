"""Finds sizes and inputs with which a library's model runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from support import zoo

MAX_PARAMETERS = 32_000_000
DROPOUT = 0.1


class Recipe(NamedTuple):
    """One way to build a model, and the inputs to try on it."""

    model: Callable[[], nn.Module]
    inputs: Sequence[Callable[[zoo._Draw], dict]]


class Unbuildable(Exception):
    pass


def build(recipes, library, device):
    """The first model that runs to finite results, in bfloat16 if it can, and its inputs."""
    errors = []
    for recipe in recipes:
        try:
            return _build(recipe, library, device)
        except Exception as error:
            errors.append(f"{type(error).__name__}: {str(error)[:120]}")
    raise Unbuildable("; ".join(list(dict.fromkeys(errors))[:4]) or "its inputs are unknown")


def _build(recipe, library, device):
    with torch.device("meta"):
        if (size := sum(p.numel() for p in recipe.model().parameters())) > MAX_PARAMETERS:
            raise Unbuildable(f"{size:,} parameters")
    torch.manual_seed(0)
    model = recipe.model().eval()
    zoo._randomise(model)
    # On the CPU first, because a bad index would end this process's use of a GPU.
    inputs = _first_that_runs(model, recipe.inputs, torch.float32)
    for dtype in (torch.bfloat16, torch.float32):
        zoo._cast(model, dtype, library)
        try:
            _first_that_runs(model, [inputs], dtype)
        except Exception:
            continue
        return model.to(device), _draw(inputs, dtype, device)
    raise Unbuildable("it does not run twice")


def _first_that_runs(model, candidates, dtype):
    errors = []
    for inputs in candidates:
        try:
            with torch.no_grad():
                results = zoo.flatten(model(**_draw(inputs, dtype, "cpu")))
            if not any(x.numel() and x.isfinite().all() for x in results):
                raise Unbuildable("no result is finite")
        except Exception as error:
            errors.append(error)
        else:
            return inputs
    raise errors[0]


def _draw(inputs, dtype, device):
    torch.manual_seed(1)
    return inputs(zoo._Draw(dtype, torch.device(device)))


def start_training(model, checkpoints):
    """Turns on dropout, and sets gradient checkpointing where the model has it."""
    model.train()
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = DROPOUT
    switch = "enable" if checkpoints else "disable"
    if getattr(model, "supports_gradient_checkpointing", False):
        getattr(model, f"gradient_checkpointing_{switch}")()
    elif getattr(model, "_supports_gradient_checkpointing", False):
        getattr(model, f"{switch}_gradient_checkpointing")()
    elif hasattr(model, "set_grad_checkpointing"):
        model.set_grad_checkpointing(checkpoints)
