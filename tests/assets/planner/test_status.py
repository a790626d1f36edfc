import shutil

import pytest

from ops.algorithms.ppo.ppo_policy import PpoTrainer
from pipeline import load_experiment, status
from resources.home.layout import Home
from resources.store.lineage import lineage
from tests.helpers import ONE_POLICY, TOY, build


def not_fresh(home, *overrides):
    states = status(load_experiment(TOY, overrides), home).assets
    return {state.name: (state.state, state.reason) for state in states if state.state != "fresh"}


def test_an_empty_home_has_everything_missing_and_is_not_created(tmp_path):
    assert {state for state, _ in not_fresh(tmp_path / "new").values()} == {"missing"}
    assert not (tmp_path / "new").exists()


def test_a_changed_setting_is_the_reason_all_the_way_down(toy_home):
    assert not_fresh(toy_home) == {}
    states = not_fresh(toy_home, "awr.beta=5")
    assert {name.split("[")[0] for name in states} == {"awr_policy", "evaluation", "report"}
    assert set(states.values()) == {("stale", "awr.beta changed from auto to 5")}


def test_a_new_shard_is_missing_and_what_reads_all_shards_is_stale(toy_home):
    states = not_fresh(toy_home, "dataset.shards=3")
    assert states["trajectories[2]"][0] == "missing"
    assert "trajectories[1]" not in states
    assert states["hidden_stats"] == states["report"] == ("stale", "shard 2 was added")


def test_the_reason_outlives_a_run_that_stops_early(toy_home):
    build(toy_home, "returns.gamma=0.5", until="returns")
    states = not_fresh(toy_home, "returns.gamma=0.5")
    assert "returns[0]" not in states
    assert states["awr_policy[real/0]"] == ("stale", "returns.gamma changed from 0.99 to 0.5")


def test_going_back_and_other_experiments_reuse_what_is_there(toy_home):
    assert "report" in build(toy_home, "awr.beta=5", *ONE_POLICY).rebuilt
    assert build(toy_home).rebuilt == set()
    assert build(toy_home, "name=other").rebuilt == set()


def test_a_model_that_was_never_resolved_has_no_fingerprint_offline(toy_home):
    overrides = ["labeller={backend: transformers, model: never/seen, width: null}"]
    states = {state.name: state for state in status(load_experiment(TOY, overrides), toy_home).assets}
    assert (states["hidden_states[0]"].state, states["hidden_states[0]"].fingerprint) == ("stale", None)
    assert states["evaluation[baseline/0]"].state == "fresh"


def test_an_input_that_comes_back_with_the_same_bytes_disturbs_nothing(toy_home):
    shutil.rmtree(build(toy_home)["trajectories[0]"].path)
    assert list(not_fresh(toy_home)) == ["trajectories[0]"]
    assert build(toy_home).rebuilt == {"trajectories[0]"}


@pytest.mark.slow
def test_what_was_made_from_other_bytes_is_stale_and_then_set_aside(toy_home, monkeypatch):
    store, before = Home.at(toy_home).store, build(toy_home, *ONE_POLICY)
    old_ppo = before["ppo_policy"].manifest.ref
    store.set_aside(before["ppo_policy"].path)
    start = PpoTrainer.__init__  # as if another machine rounded differently
    monkeypatch.setattr(PpoTrainer, "__init__", lambda self, env, settings, *_: start(self, env, settings, 99))
    build(toy_home, until="ppo_policy")

    states = not_fresh(toy_home, *ONE_POLICY)
    assert states["trajectories[0]"] == states["report"] == ("stale", "ppo_policy was rebuilt with other bytes")
    assert {"trajectories[0]", "report"} <= build(toy_home, *ONE_POLICY).rebuilt
    old_report = store.find_build(before["report"].manifest.ref)
    assert "set-aside" in old_report.path.parts
    ancestors = dict(lineage(store, [old_report]))
    assert old_ppo in ancestors
    assert None not in ancestors.values()
