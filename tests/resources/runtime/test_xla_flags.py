"""A flag that jaxlib doesn't know is left out, and finding that out costs one trial for each version."""

import os
import subprocess
import sys

import pytest

from resources.runtime import xla_flags
from tests.helpers import ROOT

KNOWN = "--xla_cpu_copy_insertion_use_region_analysis=true"

# Stands for JAX. It records the flags of each trial, and refuses a made-up one in XLA's words.
FAKE_JAX = """
import os, sys
with open(os.environ["TRIALS"], "a") as trials:
    print(os.environ["XLA_FLAGS"], file=trials)
if "made_up" in os.environ["XLA_FLAGS"]:
    sys.exit("Unknown flag in XLA_FLAGS: --xla_made_up=1")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    [("xla_made_up", "1"), ("xla_cpu_experimental_ynn_fusion_type", "-made_up")],
    ids=["an unknown flag", "an unknown value"],
)
def test_the_real_jax_computes_without_a_flag_that_would_end_it(tmp_path, name, value):
    script = f"""
import os, jax
from resources.jax_runtime import prepare_jax
from resources.runtime.xla_flags import CPU_FLAGS
CPU_FLAGS.clear()
CPU_FLAGS.update({{{name!r}: {value!r}, "xla_cpu_copy_insertion_use_region_analysis": "true"}})
prepare_jax()
print(jax.numpy.arange(4).sum(), os.environ["XLA_FLAGS"])
"""
    environment = os.environ | {"XLA_FLAGS": "", "XDG_CACHE_HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True)
    assert printed.split() == ["6", KNOWN]


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Sets the flags as a new process would, and returns them with the number of trials that it took."""
    trials = tmp_path / "trials"
    monkeypatch.setenv("TRIALS", str(trials))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(xla_flags, "_TRIAL_PROGRAM", FAKE_JAX)
    monkeypatch.setattr(xla_flags, "CPU_FLAGS", {"xla_cpu_copy_insertion_use_region_analysis": "true"})

    def start(jaxlib_version="1.0", flags=""):
        trials.write_text("")
        monkeypatch.setenv("XLA_FLAGS", flags)
        xla_flags._accepted_flags.cache_clear()
        xla_flags.add_cpu_flags(jaxlib_version)
        return os.environ["XLA_FLAGS"], len(trials.read_text().splitlines())

    yield start
    xla_flags._accepted_flags.cache_clear()


def test_flags_are_tried_once_for_each_version_and_each_set_of_flags(start):
    assert [start(), start(), start("2.0")] == [(KNOWN, 1), (KNOWN, 0), (KNOWN, 1)]
    xla_flags.CPU_FLAGS["xla_made_up"] = "1"
    assert [start(), start()] == [(KNOWN, 3), (KNOWN, 0)]


def test_a_process_that_inherits_the_flags_tries_nothing(start):
    assert start(flags=KNOWN) == (KNOWN, 0)


def test_a_damaged_answer_is_found_again(start, tmp_path):
    start()
    [answer] = (tmp_path / "cache").rglob("*.json")
    answer.write_text(answer.read_text().replace("true", "false"))
    assert [start(), start()] == [(KNOWN, 1), (KNOWN, 0)]


def test_a_cache_folder_that_cannot_be_written_costs_a_trial_in_each_process(start, tmp_path):
    (tmp_path / "cache").touch()
    assert [start(), start()] == [(KNOWN, 1), (KNOWN, 1)]


def test_a_trial_that_fails_for_another_reason_is_reported_and_not_remembered(start, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(xla_flags, "_TRIAL_PROGRAM", "raise MemoryError")
        assert start() == ("", 0)
    assert "could not be tried" in caplog.text
    assert start() == (KNOWN, 1)


def test_importing_resources_imports_no_jax():
    script = "import sys, resources; assert not {'jax', 'jaxlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
