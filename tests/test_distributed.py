"""DDP, FSDP2 and DTensor, on two gloo processes that share one cache folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.marks import every_other
from support.ranks import OTHERS, QUICK, RANKS


@pytest.mark.parametrize("names", every_other([QUICK, OTHERS]))
def test_two_ranks(names, tmp_path):
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "support.ranks"]
    ranks = [
        subprocess.Popen([*command, str(rank), str(tmp_path), *names], env=os.environ | settings)
        for rank in range(RANKS)
    ]
    try:
        codes = [process.wait(timeout=900) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for rank in range(RANKS):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        problems = [f"{name}: {text}" for name, text in outcomes.items() if text != "passed"]
        assert not problems, "\n".join(problems)
        assert list(outcomes) == names
    assert codes == [0] * RANKS
