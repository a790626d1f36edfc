"""Sharing one device, and saying which it was."""

from contextlib import closing

import pytest

from assets.planner.run_state import RunState
from assets.preflight import Preflight
from ops.llm import loading
from pipeline import load_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.runtime.devices import torch_device
from resources.store.artifact import Artifact
from tests.helpers import TOY


def test_a_manifest_names_its_devices(toy_run):
    assert Artifact.open(toy_run[1].path("awr_policy", "real/0")).manifest.provenance.devices["torch"] == "cpu"
    assert Artifact.open(toy_run[1].path("ppo_policy")).manifest.provenance.devices["jax"] == "cpu"


@pytest.mark.parametrize(("change", "is_kept"), [("seed=9", False), ("labeller.width=5", True)])
def test_the_preflights_model_is_not_kept_through_ppo(toy_home, change, is_kept):
    with closing(RunState(load_experiment(TOY, [change]), Home(toy_home))) as run:
        Preflight.of(run.plan, run.to_build, run.home.store)()
    assert bool(loading._loaded) == is_kept


def test_torch_says_why_it_has_no_gpu(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.init", too_old)
    with pytest.raises(BadInput, match=r"too old.*cuda12"):
        torch_device("cuda")
