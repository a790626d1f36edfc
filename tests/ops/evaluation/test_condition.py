"""In Riddle only the prompt says which door pays, so what each condition should do to the return is known."""

import numpy as np
import pytest

from ops.evaluation.results import Results
from pipeline import BadInput, load_experiment, materialize
from resources.home.layout import Home
from resources.tracking.mlflow_tracker import Tracker
from tests.helpers import ONE_POLICY, TOY, TOYS, build

RIDDLE = (
    f"env.name={TOYS}:Riddle",
    f"labeller={{backend: '{TOYS}:WordLabeller', width: 2, every: 1, template: plain}}",
    "dataset={shards: 1, steps_per_shard: 1200}",
    "returns.gamma=0",
    "awr={arms: [baseline, real], steps: 150, learning_rate: 1e-2}",
    "evaluation={episodes: 64, num_envs: 64, actions: greedy, video: none}",
    "probes.enabled=false",
)
CONDITIONS = (
    "evaluation.conditions=[garbage, zeroed, stale]",
    f"evaluation.conditions.lies.labeller.template={TOYS}:opposite",
    f"evaluation.conditions.loud.labeller.template={TOYS}:shout",
    "evaluation.conditions.slow.labeller.every=2",
    "evaluation.conditions.short.env.time_limit=3",
)


@pytest.fixture(scope="module")
def riddle(tmp_path_factory):
    home = tmp_path_factory.mktemp("riddle")
    return home, build(home, *RIDDLE, *CONDITIONS)


@pytest.mark.slow
def test_each_condition_costs_what_it_should_and_only_those_who_read_labels(riddle):
    conditions = riddle[1]["report"].read_json("summary.json")["conditions"]
    real = {name: rows["real"]["mean"] for name, rows in conditions.items()}
    assert (real["unchanged"], real["lies"], real["short"]) == (6, 0, 3)
    # A guess is right half the time. A held label is sure only in the room that it was made in.
    expected = {"garbage": 3, "zeroed": 3, "loud": 3, "stale": 3.5, "slow": 4.5}
    assert {name: real[name] for name in expected} == pytest.approx(expected, abs=0.45)
    for name in expected:
        assert conditions[name]["real"]["change"]["interval"][1] < 0
        assert conditions[name]["baseline"]["change"]["mean"] == conditions[name]["ppo"]["change"]["mean"] == 0


def test_a_condition_is_an_artifact_of_its_checkpoint_and_a_row_paired_with_the_unchanged(riddle):
    _, built = riddle
    assert built["evaluation_condition[real/slow/1]"].manifest.inputs == (built["awr_policy[real/1]"].manifest.ref,)
    before, after = (
        np.array([Results.read(built[name.format(seed)]).returns for seed in (0, 1)])
        for name in ("evaluation[real/{}]", "evaluation_condition[real/slow/{}]")
    )
    change = built["report"].read_json("summary.json")["conditions"]["slow"]["real"]["change"]
    assert change["seed_means"] == (after - before).mean(axis=1).tolist()
    page = built["report"].read_bytes("index.html").decode()
    assert "<td>real</td><td>lies</td><td>6.00</td>" in page
    assert "<code>slow</code> has a label every 2 steps." in page


def test_the_verdict_can_be_about_a_condition_and_that_rebuilds_only_the_report(riddle):
    built = build(riddle[0], *RIDDLE, *CONDITIONS, "evaluation.verdict_under=lies")
    summary = built["report"].read_json("summary.json")
    assert built.rebuilt == {"report"}
    assert (summary["verdict"], summary["arms"]["real"]["mean"]) == ("loss", 0)
    assert "under the condition lies" in summary["scope"]
    assert riddle[1]["report"].read_json("summary.json")["verdict"] != "loss"


def test_evaluate_takes_a_change_that_is_meant_and_still_refuses_one_that_is_not(riddle, cli):
    home, built = riddle
    checkpoint, template = built["awr_policy[real/0]"].path, f"labeller.template={TOYS}:opposite"
    refused = cli("evaluate", checkpoint, "--set", template)
    assert (refused.status, "evaluation.conditions" in refused.err) == (2, True)

    greedy = "--set=evaluation.actions=greedy"
    found = cli(
        "evaluate", checkpoint, "--episodes=8", greedy, f"--set=evaluation.conditions.lies.{template}", "--json"
    ).json
    assert (found["mean"], found["conditions"]["lies"]["change"]["mean"]) == (6, -6)
    client = Tracker(Home.at(home))._client
    [run] = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    assert (run.data.metrics["evaluation/mean"], run.data.metrics["condition/lies/mean"]) == (6, 0)


@pytest.mark.slow
def test_a_sweep_pools_and_compares_under_the_verdicts_condition(cli):
    settings = [*ONE_POLICY, "awr.arms=[baseline, real]", "sweep.seed=[0, 1]", "evaluation.verdict_under=short"]
    settings += ["evaluation.conditions.short.env.time_limit=1", "probes.enabled=false"]
    result = materialize(load_experiment(TOY, settings))
    means = [variant.summary["conditions"]["short"]["real"]["mean"] for variant in result.variants.values()]
    compared = cli("compare", TOY, *(f"--set={setting}" for setting in settings), "--json").json
    assert [row["mean"] for row in compared["results"] if row["player"] == "real"] == means
    assert (
        compared["pooled"]["toy"]["arms"]["real"]["seed_means"]
        == result.pooled["toy"]["arms"]["real"]["seed_means"]
        == means
    )


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("evaluation.conditions=[zero]", "Choose from garbage, zeroed, stale"),
        ("evaluation.conditions.a.labeller.model=other", "a condition can't change labeller.model"),
        ("evaluation.conditions.unchanged.labels=stale", "and not unchanged"),
        ("evaluation.conditions.a={labels: zeroed, labeller.every: 2}", "labeller.every has no effect"),
        ("evaluation.conditions.a.labeller.template=none.jinja", "there is no file"),
        ("evaluation.conditions.a.env.split=test", "is only for Craftax-Classic-Instructions-v1"),
        (f"evaluation.conditions.a.env.name={TOYS}:Riddle", "has 2 values and 2 actions"),
        ("evaluation.verdict_under=a", "among evaluation.conditions"),
    ],
)
def test_a_condition_that_cannot_be_played_is_refused_before_any_work(tmp_path, setting, words):
    with pytest.raises(BadInput, match=words):
        materialize(load_experiment(TOY, [setting]), tmp_path)
    assert not (tmp_path / "store").exists()


@pytest.mark.slow
def test_the_oracle_gains_where_the_teacher_knows_what_the_data_does_not_show(tmp_path):
    built = build(
        tmp_path,
        f"env.name={TOYS}:ManySigns",
        "ppo={total_steps: 16384, num_envs: 32, width: 64, depth: 1, learning_rate: 2e-2, gamma: 0}",
        "dataset={shards: 1, steps_per_shard: 48, labelled: false}",
        "awr={arms: [baseline, oracle], steps: 60, learning_rate: 1e-2, early_stopping: false, seeds: [0, 1, 2]}",
        "evaluation={episodes: 64, num_envs: 64, video: none}",
    )
    summary = built["report"].read_json("summary.json")
    assert summary["differences"]["oracle - baseline"]["interval"][0] > 0
    assert "there was room for a gain" in summary["explanation"]
