"""What no fingerprint can see must not mix old labels with new ones."""

import shutil
from contextlib import closing, nullcontext

import numpy as np
import pytest
import zarr

from assets.planner.run_state import RunState
from benchmarks.canaries import ROUNDINGS, drifts
from ops.llm.labels.canaries import TOLERANCE, Canaries
from pipeline import BadInput, load_experiment
from resources.home.layout import Home
from resources.store import manifest
from tests.helpers import ONE_POLICY, TOY, build, names_in

CACHE = "execution.label_cache_gb=1"
TEMPLATE = """
import os

def prompt(scene, history=()):
    return f"{os.environ['WORDING']} {[(step.scene, step.action, step.reward) for step in history]} {scene}"
"""


def vectors_of(artifact):
    return zarr.open_array(artifact.path / "vectors.zarr")[:]


@pytest.fixture
def worded(tmp_path, monkeypatch):
    """A template that reads its wording from outside its own code."""
    (tmp_path / "outside.py").write_text(TEMPLATE)
    monkeypatch.setenv("WORDING", "Look:")
    return f"labeller.template={tmp_path}/outside.py:prompt"


@pytest.mark.parametrize(
    ("distance", "drift", "agrees"),
    [(0.19, 0.032, True), (0.045, 0.01, True), (0.045, 0.032, False), (0.4, 0.06, False)],
    ids=["an untrained model on a GPU", "a trained one's rounding", "most of the way to another scene", "too far"],
)
def test_bfloat16_may_round_further_only_where_labels_lie_far_apart(distance, drift, agrees):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (3, 4, 4096))
    shared, by_scene, rounding = signs[0, :1], signs[1], signs[2]
    stored = Canaries([], shared + by_scene * distance / 2**0.5)
    assert stored.agrees_with(Canaries([], stored.vectors + drift * rounding), "bfloat16") == agrees
    assert not stored.agrees_with(Canaries([], stored.vectors[::-1]), "bfloat16")
    assert not stored.agrees_with(Canaries([], stored.vectors + drift * rounding), "float32")


def test_a_labeller_whose_helper_is_edited_labels_every_shard_again_past_the_cache(toy_home, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.toys import HashLabeller, Labels\nfrom shifting import SHIFT\n"
        "class Mine(HashLabeller):\n    def label(self, prompts): return Labels(super().label(prompts).vectors + SHIFT)"
    )
    for shift, shards in ((0, 2), (50, 3)):
        (tmp_path / "shifting.py").write_text(f"SHIFT = {shift}")
        settings = (CACHE, f"labeller.backend={tmp_path}/mine.py:Mine", f"dataset.shards={shards}")
        built = build(toy_home, *settings, until="hidden_states")
        assert all((abs(vectors_of(built[f"hidden_states[{n}]"]) - shift) < 9).all() for n in range(shards))


@pytest.mark.slow
@pytest.mark.parametrize("more", ["labeller.history=0", "labeller.history=2", "labeller.inputs=both"])
def test_a_template_that_words_scenes_anew_is_refused_in_evaluation_and_for_a_new_shard(
    toy_home, worded, more, monkeypatch
):
    build(toy_home, worded, more, *ONE_POLICY)
    monkeypatch.setenv("WORDING", "Behold:")
    for growth in ("evaluation.episodes=7", "dataset.shards=3"):
        with pytest.raises(BadInput, match="--rebuild prompts"):
            build(toy_home, worded, more, *ONE_POLICY, growth)
    monkeypatch.setenv("WORDING", "Look:")
    assert "prompts[2]" in build(toy_home, worded, more, *ONE_POLICY, "dataset.shards=3").rebuilt


@pytest.mark.slow
def test_a_drifted_labeller_adds_no_shard_until_all_are_rebuilt(cli, toy_home, monkeypatch):
    before = vectors_of(build(toy_home, CACHE, "labeller.width=5", until="hidden_states")["hidden_states[0]"])
    monkeypatch.setenv("TOY_FAULT", "drift")
    settings = [f"--set={setting}" for setting in (CACHE, "labeller.width=5", "dataset.shards=3")]
    for command in (["run", "--until=hidden_stats"], ["backfill", "--assets=hidden_states", "--partitions=2"]):
        refused = cli(*command, TOY, "--home", toy_home, *settings)
        assert (refused.status, "--rebuild hidden_states" in refused.err) == (1, True)

    run = ("run", TOY, "--home", toy_home, *settings, "--until=hidden_stats", "--rebuild=hidden_states", "--json")
    shards = {f"hidden_states[{shard}]" for shard in range(3)}
    assert names_in(cli(*run, "--dry-run").json, "stale") >= shards
    assert not list(toy_home.glob("set-aside/*/*"))
    assert names_in(cli(*run).json, "built") == shards | {"hidden_stats"}
    after = build(toy_home, "labeller.width=5", until="hidden_states")["hidden_states[0]"]
    np.testing.assert_allclose(vectors_of(after), before + 1, atol=1e-6)
    assert len(list(toy_home.glob("set-aside/hidden_states/*"))) == 2


def test_a_rebuild_goes_past_the_cache_even_after_an_interruption(cli, toy_home, labelled, interrupt):
    settings = (CACHE, "labeller.width=5", "dataset.shards=1", "execution={checkpoint_seconds: 0, label_batch_size: 1}")
    build(toy_home, *settings, until="hidden_states")
    first, labelled[:] = {prompt.key for prompt in labelled}, []
    interrupt("from-", 1)
    options = [f"--set={setting}" for setting in settings]
    assert (
        cli("run", TOY, "--home", toy_home, *options, "--until=hidden_states", "--rebuild=hidden_states").status == 130
    )
    assert 0 < len(labelled) < len(first)
    build(toy_home, *settings, until="hidden_states")
    assert {prompt.key for prompt in labelled} >= first


def test_only_what_the_run_makes_and_nobody_is_using_can_be_rebuilt(cli, toy_home):
    for options in (["--rebuild=hiden_states"], ["--rebuild=report", "--until=returns"]):
        assert cli("run", TOY, "--home", toy_home, *options, "--json").json["error"]["field"] == "rebuild"
    with closing(RunState(load_experiment(TOY), Home(toy_home))):
        assert "a running command is using" in cli("run", TOY, "--home", toy_home, "--rebuild=prompts").err
    assert not (toy_home / "set-aside").exists()


def test_the_cache_does_not_answer_for_a_labeller_that_has_drifted(toy_home, monkeypatch):
    first = build(toy_home, CACHE, "labeller.width=5", until="hidden_states")["hidden_states[0]"]
    before = vectors_of(first)
    shutil.rmtree(first.path.parent)
    monkeypatch.setenv("TOY_FAULT", "drift")
    after = build(toy_home, CACHE, "labeller.width=5", until="hidden_states")["hidden_states[0]"]
    np.testing.assert_allclose(vectors_of(after), before + 1, atol=1e-6)


def test_a_half_finished_shard_starts_again_if_the_labeller_has_drifted(toy_home, tmp_path, interrupt, monkeypatch):
    settings = ("labeller.width=5", "dataset.shards=1", "execution={checkpoint_seconds: 0, label_batch_size: 1}")
    interrupt("from-", 2)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *settings, until="hidden_states")
    monkeypatch.setenv("TOY_FAULT", "drift")
    resumed, whole = (build(home, *settings, until="hidden_states") for home in (toy_home, tmp_path / "other"))
    assert resumed["hidden_states[0]"].manifest.digest == whole["hidden_states[0]"].manifest.digest


def test_a_labeller_that_samples_without_a_seed_can_still_resume_and_add_shards(
    toy_home, interrupt, monkeypatch, labelled
):
    settings = ("labeller.width=5", "execution={checkpoint_seconds: 0, label_batch_size: 1}")
    monkeypatch.setenv("TOY_FAULT", "unseeded")
    interrupt("from-", 2)
    with pytest.raises(KeyboardInterrupt):
        build(toy_home, *settings, until="hidden_states")
    built = build(toy_home, *settings, until="hidden_states")
    assert len(labelled) == sum(built[f"hidden_states[{n}]"].manifest.summary["distinct_labels"] for n in (0, 1))


def test_a_model_that_writes_other_words_adds_no_generations(toy_home, monkeypatch):
    build(toy_home, CACHE, "labeller.generate_tokens=4", until="generations")
    monkeypatch.setenv("TOY_FAULT", "drift")
    with pytest.raises(BadInput, match="--rebuild generations"):
        build(toy_home, CACHE, "labeller.generate_tokens=4", "dataset.shards=3", until="generations")


def test_status_names_the_libraries_that_have_changed(cli, toy_home, monkeypatch):
    assert "library" not in cli("status", TOY, "--home", toy_home).out
    then = manifest.library_versions()["torch"]
    monkeypatch.setitem(manifest.library_versions(), "torch", "99.0")
    assert all(
        row["built_with"] == {"torch": then} for row in cli("status", TOY, "--home", toy_home, "--json").json["assets"]
    )
    [line] = [line for line in cli("status", TOY, "--home", toy_home).out.splitlines() if line.startswith("torch")]
    assert line.split()[:4] == ["torch", then, "99.0", "ppo_policy,"]


@pytest.mark.slow
def test_in_bfloat16_a_real_models_rounding_passes_and_a_wrong_layer_prompt_or_model_does_not(tmp_path):
    found = drifts(tmp_path, layer=12, pooling="last", count=2)
    assert {name for name, drift in found.items() if drift <= TOLERANCE["bfloat16"]} == set(ROUNDINGS)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "is_refused"), [("float32", True), ("bfloat16", False)])
def test_the_rounding_that_is_allowed_follows_the_precision(toy_home, monkeypatch, dtype, is_refused):
    settings = (f"labeller.dtype={dtype}", *ONE_POLICY)
    build(toy_home, *settings)
    monkeypatch.setenv("TOY_FAULT", "rounding")
    with pytest.raises(BadInput, match="canary") if is_refused else nullcontext():
        build(toy_home, *settings, "dataset.shards=3")
