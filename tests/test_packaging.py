"""An installed copy works from another folder, with no `import fuserope`."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support.marks import every_other

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys, torch
from importlib import metadata

def rope(x, cos, sin):
    return x * cos + x.roll(4, -1) * sin

args = [torch.randn(3, 8) for _ in range(3)]
compiled = torch.compile(rope, backend="fuserope")
assert torch.equal(compiled(*args), rope(*args))
with torch.profiler.profile() as profiler:
    compiled(*args)
assert any(event.name.startswith("fuserope::rope") for event in profiler.events())
assert torch._dynamo.lookup_backend("fuserope_eager") is torch._dynamo.lookup_backend("fuserope")
assert metadata.version("fuserope") == sys.modules["fuserope"].__version__ == "0.2.0"
print(sys.modules["fuserope"].__file__)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("route", every_other(["wheel", "git"]))
def test_an_installed_copy(route, tmp_path):
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    offline = "--no-deps", "--no-build-isolation", "--no-index"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
            run("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", *offline, "--target", site, package)
    assert (site / "fuserope/py.typed").exists()
    settings = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", SCRIPT, cwd=site.parent, env=settings).startswith(str(site))


IN_AN_ARCHIVE = """
import torch, fuserope
from fuserope.compat.caches import source_digest

fuserope.testing.assert_glue(lambda x: x * x + x, torch.randn(4, 8), count=1)
print(fuserope.__file__, source_digest())
"""


@pytest.mark.slow
def test_a_copy_in_an_archive_compiles_and_has_its_own_cache_key(tmp_path):
    """A frozen app ships its packages so, as bytecode."""
    keys = set()
    for version in range(2):
        with zipfile.PyZipFile(archive := tmp_path / "library.zip", "w") as file:
            file.writepy(ROOT / "src/fuserope")
            file.writestr("version", "1" * version)
        settings = os.environ | {"PYTHONPATH": str(archive)}
        path, key = run(sys.executable, "-c", IN_AN_ARCHIVE, cwd=tmp_path, env=settings).split()
        assert path.startswith(str(archive))
        keys.add(key)
    assert len(keys) == 2
