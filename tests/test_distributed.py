"""DDP, FSDP2 and DTensor, on two gloo processes that share one cache folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support.ranks import CHECKS, RANKS


def test_two_ranks(tmp_path):
    paths = [str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "support.ranks"]
    ranks = [
        subprocess.Popen([*command, str(rank), str(tmp_path)], env=os.environ | settings)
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
        assert list(outcomes) == list(CHECKS)
    assert codes == [0] * RANKS
