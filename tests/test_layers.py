"""Imports point one way, and torch's private modules are imported in one place."""

import ast
from pathlib import Path

import pytest

import fuserope

ROOT = Path(fuserope.__file__).parent
BELOW = {
    "passes": {"patterns", "kernels", "ir", "compat", "options"},
    "runtime": {"ir", "compat"},
    "report": {"patterns", "ir", "compat"},
    "patterns": {"ir", "compat"},
    "kernels": {"ir", "compat"},
    "ir": {"compat"},
    "compat": set(),
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("layer", BELOW)
def test_a_layer_imports_only_those_below_it(layer):
    names = [name for path in (ROOT / layer).rglob("*.py") for name in imports(path)]
    assert names
    assert {name[1] for name in names if name[0] == "fuserope"} <= BELOW[layer] | {layer}


def test_only_compat_imports_private_parts_of_torch():
    private = {
        path.relative_to(ROOT).parts[0]
        for path in ROOT.rglob("*.py")
        for name in imports(path)
        if name[0] == "torch" and any(part.startswith("_") for part in name)
    }
    assert private == {"compat"}
