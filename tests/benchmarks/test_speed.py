import json
import subprocess
import sys

import pytest

from benchmarks.speed.race import Measurement, Spread
from benchmarks.speed.suite import BENCHMARKS
from benchmarks.speed.text import describe_by_tile
from ops.envs.craftax.layout import layout_of
from ops.envs.craftax.scenes import describe
from ops.envs.settings import CLASSIC
from tests.helpers import ROOT
from tests.pipeline.commands.old_files import real_play


def bench(*arguments):
    command = [sys.executable, "-m", "benchmarks.speed", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.long
def test_the_quick_form_measures_every_benchmark_and_claims_no_target():
    done = bench("--quick", "--json")
    assert done.returncode == 0, done.stderr
    stages = json.loads(done.stdout)["stages"]
    assert [stage["stage"] for stage in stages] == list(BENCHMARKS)
    for stage in stages:
        assert stage["craftline"]["median"] > 0
        assert stage["met"] is None
        if stage["baseline"]:
            ratio = stage["craftline"]["median"] / stage["baseline"]["median"]
            assert stage["ratio"]["median"] == pytest.approx(1 / ratio if stage["stage"] == "size" else ratio)


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "words"), [(["pop"], "Choose from ppo"), (["--rounds", "0"], "at least 1")])
def test_bad_arguments_are_refused_before_any_work(arguments, words):
    done = bench(*arguments)
    assert (done.returncode, words in done.stderr) == (2, True)


def test_a_ratio_must_reach_its_target_and_a_time_must_stay_under_it():
    low, high = Spread.of([1, 2, 9]), Spread.of([1, 4, 5])
    assert [BENCHMARKS["ppo"].is_met(Measurement(low, low, ratio)) for ratio in (low, high)] == [False, True]
    assert [BENCHMARKS["rerun"].is_met(Measurement(None, seconds, None)) for seconds in (low, high)] == [True, False]


def test_the_loop_over_tiles_writes_the_same_text():
    layout = layout_of(CLASSIC)
    observations = real_play().obs.reshape(-1, layout.size)
    assert [describe_by_tile(row, layout) for row in observations] == [s.text for s in describe(observations, layout)]
