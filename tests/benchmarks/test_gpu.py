import os
import subprocess
import sys

import pytest

from benchmarks.gpu.studies import STUDIES
from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.long
def test_without_a_gpu_or_a_downloaded_model_every_stage_runs_small_and_says_so(tmp_path):
    alone = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu"], cwd=ROOT, env=alone, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "There is no GPU" in done.stdout
    assert [name for name in STUDIES if name not in done.stdout] == []
    assert "met" not in done.stdout.split()
