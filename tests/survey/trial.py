"""Tries one family."""

import logging
import sys
import time
import warnings
from contextlib import suppress
from functools import cache

import torch

from fuserope.testing import assert_exact

from support.check_models import RotationSpy
from support.fallbacks import watching
from survey import diffusers_families, other_families, transformers_families
from survey.building import Unbuildable, build, start_training

LIBRARIES = {
    "transformers": transformers_families.families,
    "diffusers": diffusers_families.families,
    "timm": other_families.timm,
    "litgpt": other_families.litgpt,
    "rotary-embedding-torch": other_families.rotary,
}
STEPS = "inference", "training"
WRONG, EXACT, NOT_TRIED = VERDICTS = "wrong", "exact", "not tried"
"""From the worst. A family gets the worst verdict of the models that were tried."""
MAX_MODELS = 3


@cache
def families(library):
    return dict(LIBRARIES[library]())


def quiet_trial(device, job):
    """For the command's worker processes."""
    # Where these are installed, transformers calls them in eager instead of its own PyTorch code.
    sys.modules.update(fla=None, causal_conv1d=None)
    warnings.simplefilter("ignore")
    for name in ("torch", "transformers", "diffusers"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    torch.use_deterministic_algorithms(device != "cpu", warn_only=True)
    return try_family(device, job)


def try_family(device, job):
    """The verdict of each model of the family, for one step."""
    library, name, step = job
    start, results, called = time.process_time(), {}, set()
    try:
        models = families(library)[name]()
    except ImportError as error:
        models, results = [], {name: dict(verdict=NOT_TRIED, detail=repr(error))}
    for model_name, recipes in models:
        tried = sum(result["verdict"] != NOT_TRIED for result in results.values())
        if model_name in called or tried == MAX_MODELS:
            continue
        try:
            model, inputs = build(recipes, library, device)
            rotates, parts = _look_inside(model, inputs)
        except Unbuildable as error:
            results[model_name] = dict(verdict=NOT_TRIED, detail=str(error))
            continue
        if not parts <= called:
            called |= parts
            results[model_name] = judge(model, inputs, step) | dict(rotates=rotates)
    return dict(models=results, seconds=round(time.process_time() - start, 1))


def _look_inside(model, inputs):
    """Whether rotary code runs, and the names of the modules' classes that are called."""
    parts = {type(model).__name__}
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, _: parts.add(type(module).__name__)
    )
    with hook, RotationSpy() as spy, suppress(NotImplementedError):  # as for `flex_attention`
        model(**inputs)
    return bool(spy.multiplies), parts


def judge(model, inputs, step):
    """Checkpointing breaks some uncompiled models, and oneDNN gives some random gradients."""
    training = step == "training"
    result = _compare(model, inputs, training)
    if training and result["verdict"] == NOT_TRIED:
        with torch.backends.mkldnn.flags(enabled=False):
            return _compare(model, inputs, training, checkpoints=False) | dict(simplified=True)
    return result


def _compare(model, inputs, training, checkpoints=True):
    result = _assert_exact(model, inputs, training, checkpoints)
    if result["verdict"] == WRONG:
        with torch.compiler.set_stance("force_eager"):
            again = _assert_exact(model, inputs, training, checkpoints)
        if again["verdict"] == WRONG:
            return dict(verdict=NOT_TRIED, detail=f"eager varies: {again['detail']}")
    return result


def _assert_exact(model, inputs, training, checkpoints):
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.set_grad_enabled(training), watching() as (_, failures):
        try:
            if training:
                start_training(model, checkpoints)
            report = assert_exact(model, kwargs=inputs, backward=training)
        except AssertionError as error:
            return dict(verdict=WRONG, detail=str(error).partition("\n\n")[0][:600])
        except Exception as error:
            return dict(verdict=NOT_TRIED, detail=f"eager raises {error!r}"[:600])
    counts = dict(graphs=len(report.graphs), fused=len(report.fused), glue=len(report.glue))
    if failures:
        return dict(verdict=WRONG, detail=failures[0][:600], **counts)
    return dict(verdict=EXACT, **counts)


def verdict(result):
    found = [model["verdict"] for model in result["models"].values()]
    return min(found, key=VERDICTS.index, default=NOT_TRIED)
