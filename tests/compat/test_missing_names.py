"""A private name that torch lacks costs the feature that needs it, and never the import."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuserope
from fuserope.compat import dispatch
from fuserope.compat.versions import private

FILES = sorted(Path(fuserope.__file__).parent.rglob("*.py"))
OPTIONAL = [
    "torch._C._autograd._profiler_enabled",
    "torch._C._dynamo.guards._empty_strided_cuda",
    "torch._C._tensors_data_ptrs_at_indices_equal",
    "torch._dynamo.aot_compile_types",
    "torch._dynamo.exc.RestartAnalysis",
    "torch._dynamo.precompile_context",
    "torch._dynamo.utils.get_compilation_metrics",
    "torch._guards.CompileContext",
    "torch._inductor.custom_graph_pass",
    "torch._logging",
    "torch.fx._lazy_graph_module",
]
# torch itself needs the names, so they are hidden from fuserope alone.
WITHOUT_NAMES = """
import pkgutil, sys, torch

hidden, stock = [], pkgutil.resolve_name

def resolve_name(path):
    if path.startswith(tuple(sys.argv[1:])):
        hidden.append(path)
        raise AttributeError(path)
    return stock(path)

pkgutil.resolve_name = resolve_name
import fuserope
"""
COMPILE = """
x = torch.randn(4, 8)
with torch.no_grad(), fuserope.record() as report:
    assert torch.equal(torch.compile(lambda x: x * x + x, backend="fuserope")(x), x * x + x)
assert report.glue and not report.missed
try:
    fuserope.InductorPass()
except ImportError as error:
    print(error)
"""


def names_at_import(node):
    """The dotted names that this code touches outside of its functions."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.Attribute):
        yield ast.unparse(node)
    elif not isinstance(node, ast.FunctionDef | ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from names_at_import(child)


def run_without(names, code):
    command = [sys.executable, "-c", WITHOUT_NAMES + code, *names]
    return subprocess.check_output(command, text=True)


def test_the_import_takes_private_names_only_through_the_function_private():
    names = {x for file in FILES for x in names_at_import(ast.parse(file.read_text("utf-8")))}
    assert "torch.fx" in names
    assert not [x for x in names if re.match(r"torch[\w.]*\._[a-zA-Z]", x)]


def test_the_import_needs_no_private_name():
    assert int(run_without(["torch."], "print(len(hidden))")) > 30


@pytest.mark.slow
def test_a_graph_is_fused_without_the_names_of_other_features():
    assert "custom_graph_pass.CustomGraphPass` for this" in run_without(OPTIONAL, COMPILE)


def test_each_use_of_a_missing_name_says_which_it_is():
    missing = private("torch._no_such_module.Name")
    derived = type("Derived", (missing,), {})
    for use in missing, derived, missing.method, lambda: isinstance(1, missing):
        with pytest.raises(ImportError, match=r"`torch._no_such_module.Name`"):
            use()


@pytest.mark.parametrize("same", [dispatch.same_addresses, dispatch._same_addresses])
def test_addresses_are_compared_at_the_given_places(same):
    tensors = [torch.ones(1), torch.ones(1)]
    addresses = [tensors[0].data_ptr(), 0]
    assert same(tensors, addresses, [0]) and not same(tensors, addresses, [0, 1])
