"""The guard of a deep model notices every change, though it seldom walks the modules."""

import copy
import gc
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn

from fuserope.compat import dict_watcher, module_guards
from fuserope.compat.cpp import compiler

watches = pytest.mark.skipif(
    sys.version_info < (3, 12) or not compiler(), reason="needs Python 3.12 and a C++ compiler"
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.listed = nn.Linear(4, 4), nn.Tanh(), [nn.Softsign()]
        self.shift, self.scale = nn.Buffer(torch.rand(4)), torch.rand(4)

    def forward(self, x):
        return self.listed[0](self.act(self.up(x))) * self.scale + self.shift


def hooked(module):
    module.register_forward_hook(lambda _, args, y: y * 3)
    return module


def retype(tensor):
    tensor.data = tensor.data.double()


def swap_attributes(module, other):
    module.__dict__, other.__dict__ = other.__dict__, module.__dict__
    return other


CHANGES = {
    "__dict__": lambda m: swap_attributes(m.act, hooked(nn.Tanh())),
    "hook": lambda m: hooked(m.act),
    "hook in a list": lambda m: hooked(m.listed[0]),
    "table is updated": lambda m: m.act._forward_hooks.update(hooked(nn.Tanh())._forward_hooks),
    "table is replaced": lambda m: setattr(
        m.act, "_forward_pre_hooks", OrderedDict(a=lambda _, x: -x[0])
    ),
    "module": lambda m: setattr(m, "act", hooked(nn.Tanh())),
    "module in a list": lambda m: m.listed.__setitem__(0, hooked(nn.Softsign())),
    "weight": lambda m: setattr(m.up, "weight", nn.Parameter(torch.rand(4, 4))),
    "swap": lambda m: torch.utils.swap_tensors(m.shift, torch.rand(4).double()),
    "dtype of a buffer": lambda m: retype(m.shift),
    "dtype of an attribute": lambda m: retype(m.scale),
    "new buffer, then its dtype": lambda m: retype(
        m._buffers.update(shift=torch.rand(4)) or m.shift
    ),
}


@pytest.fixture
def walks(monkeypatch):
    """Gets an entry for each whole check."""
    made, init = [], module_guards._Watched.__init__

    def counting(self, *parts):
        init(self, *parts)
        whole = self.whole
        self.whole = lambda *frame: made.append(1) or whole(*frame)

    monkeypatch.setattr(module_guards, "MIN_WATCHED", 1)
    monkeypatch.setattr(module_guards._Watched, "__init__", counting)
    gc.collect()  # the end of an earlier model counts as a change
    with torch.no_grad():
        yield made


def warm(*models):
    run = torch.compile(lambda m, x: m(x), backend="fuserope")
    for model in models * 4:
        run(model, torch.ones(4))
    return run


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_many_calls_is_noticed(change, walks):
    model, x = nn.Sequential(Block(), Block()), torch.rand(4)
    before, run = model(x), warm(model)
    _alive = CHANGES[change](model[1])
    for _ in range(2):
        torch.testing.assert_close(run(model, x), model(x), rtol=0, atol=0)
    assert walks and model(x).tolist() != before.tolist()


@watches
def test_unchanged_models_are_not_walked_and_are_told_apart(walks):
    first, x = nn.Sequential(Block(), Block()), torch.rand(4)
    second, third = copy.deepcopy(first), copy.deepcopy(first)
    hooked(third[0].act)
    run = warm(first, second)
    walks.clear()
    assert torch.equal(run(first, x), run(second, x)) and not walks
    assert torch.equal(run(third, x), third(x)) and walks


@watches
def test_the_guard_keeps_no_weight_alive(walks):
    warm(model := nn.Sequential(Block()))
    old = weakref.ref(model[0].up.weight)
    model[0].up.weight = None
    gc.collect()
    assert old() is None


@watches
def test_nothing_is_borrowed_after_a_change():
    assert dict_watcher.can_watch()
    dict_watcher.watch([holder := {"item": [1]}])
    borrow = dict_watcher.borrowed([holder["item"]], [], dict_watcher.changes.value)
    assert borrow() == ([1],)
    del holder
    assert borrow() == (None,)
