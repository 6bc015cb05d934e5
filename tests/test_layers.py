"""Imports point one way, and torch's private modules are imported in one place."""

import ast
import graphlib
from pathlib import Path

import pytest

import fuserope

ROOT = Path(fuserope.__file__).parent
FILES = sorted(ROOT.rglob("*.py"))
BASE = {"ir", "compat", "conditions"}
READERS = {"regions", "graph", "kernels", *BASE}
BELOW = {
    "deploy": {"passes", "runtime", "report", "autograd", "patterns", "options", *READERS},
    "capture": {"passes", "patterns", "options", *READERS},
    "passes": {"diagnostics", "autograd", "runtime", "patterns", "options", *READERS},
    "runtime": {"report", "graph", "kernels", *BASE},
    "diagnostics": {"patterns", *READERS},
    "autograd": {"runtime", *READERS},
    "patterns": READERS,
    "ops": {"kernels", *BASE},
    "report": {"graph", *BASE},
    "regions": {"graph", *BASE},
    "graph": BASE,
    "kernels": BASE,
    "ir": {"compat"},
    "compat": set(),
}
KERNELS = ["target", "cache", "reference", "schedule", "codegen", "lower", "launch", "exact"]
KERNELS += ["custom_ops"]


def nodes(path):
    return ast.walk(ast.parse(path.read_text(encoding="utf-8")))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def imported_files(path):
    for name in imports(path):
        files = (ROOT.joinpath(*name[1:end]).with_suffix(".py") for end in (None, -1))
        yield from [file for file in files if name[0] == "fuserope" and file in FILES][:1]


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    names = [name for path in (ROOT / layer).rglob("*.py") for name in imports(path)]
    assert names
    assert {name[1] for name in names if name[0] == "fuserope"} <= BELOW[layer] | {layer}


def test_the_parts_of_the_kernels_import_only_earlier_ones():
    for path in set((ROOT / "kernels").rglob("*.py")) - {ROOT / "kernels" / "__init__.py"}:
        own = KERNELS.index(path.relative_to(ROOT).parts[1].removesuffix(".py"))
        used = {name[2] for name in imports(path) if name[:2] == ["fuserope", "kernels"]}
        assert used <= set(KERNELS[: own + 1]), path


def test_no_files_import_each_other_in_a_circle():
    graph = {path: set(imported_files(path)) for path in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_compat_imports_private_parts_of_torch():
    private = {
        path.relative_to(ROOT).parts[0]
        for path in FILES
        for name in imports(path)
        if name[0] == "torch" and any(part.startswith("_") for part in name)
    }
    assert private == {"compat"}
