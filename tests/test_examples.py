"""Runs every script in examples/, and every Python snippet of the pages in `PAGES`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOPICS = "inspecting", "decode", "deploying"
PAGES = [ROOT / "README.md", *(ROOT / f"docs/{topic}.md" for topic in TOPICS)]
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
NO_HUB = re.compile("couldn't connect|LocalEntryNotFoundError|ConnectError|OfflineModeIsEnabled")

CALL_TESTS = """
for name in [name for name in globals() if name.startswith("test_")]:
    globals()[name]()
"""


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", read(page))


def case(path, code):
    marks = [pytest.mark.download, pytest.mark.slow] if "from_pretrained" in code else []
    return pytest.param(path, id=path.name, marks=marks)


def run(script, folder, *launcher):
    """Returns what the script printed. Whatever it saves lands in `folder`."""
    paths = [str(ROOT / "src"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUTF8": "1"}
    result = subprocess.run(
        [sys.executable, *launcher, script],
        cwd=folder,
        env=environment,
        capture_output=True,
        encoding="utf-8",
    )
    if result.returncode and "from_pretrained" in read(script) and NO_HUB.search(result.stderr):
        pytest.skip("the model hub cannot be reached")
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


# A script for torchrun has a test of its own.
@pytest.mark.parametrize("script", [case(s, read(s)) for s in SCRIPTS if "torchrun" not in read(s)])
def test_example(script, tmp_path):
    assert run(script, tmp_path).strip()


@pytest.mark.slow
def test_the_torchrun_example(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    printed = run(ROOT / "examples/tensor_parallel.py", tmp_path, *launcher, "--nproc-per-node=2")
    assert "1 fused, 0 missed" in printed and "fp32[2, 4, 24, 32]" in printed
    first, last = map(float, re.search(r"from ([\d.]+) to (\d.\d+)", printed).groups())
    assert last < first


@pytest.mark.parametrize("page", [case(p, "".join(blocks(p, "python"))) for p in PAGES])
def test_snippets(page, tmp_path):
    """A page's snippets run as one program, which must print the report headlines on the page."""
    snippets = blocks(page, "python")
    assert snippets
    script = tmp_path / "model.py"
    script.write_text("\n".join([*snippets, CALL_TESTS]), encoding="utf-8")
    printed = run(script, tmp_path)
    for headline in re.findall(r"(?m)^fuserope: \d.*", "".join(blocks(page, "text"))):
        assert headline in printed
