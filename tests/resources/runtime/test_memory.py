import subprocess
import sys

import pytest

from resources.runtime import memory
from tests.helpers import ROOT, build


def maps_in_a_sweep(home):
    """After each variant: two with no bound, and then one with a bound that has been passed."""
    counts = []
    for width, memory.MOST_MAPS in ((5, sys.maxsize), (6, sys.maxsize), (7, 0)):
        build(home, f"ppo.width={width}", until="ppo_policy")
        counts.append(memory.count_maps())
    return counts


@pytest.mark.slow
def test_a_sweep_lets_go_of_compiled_code_before_it_runs_out_of_memory_maps(tmp_path):
    script = f"import sys; from {__name__} import maps_in_a_sweep; print(*maps_in_a_sweep(sys.argv[1]))"
    first, second, third = map(int, subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT).split())
    assert second > first + 100
    assert third < second
