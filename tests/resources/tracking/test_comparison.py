"""What MLflow shows of an experiment is that experiment's own result, whatever else has happened in the home."""

import pytest

from assets.tracked_comparison import player_metrics, report_description, report_metrics
from assets.tracking import track_evaluation
from pipeline import load_experiment, materialize
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.tracking.mlflow_tracker import Tracker
from tests.helpers import TOY
from tests.resources.tracking.test_mlflow_tracker import client_of, run_named, runs_of

SMALLER = ["awr.arms=[baseline, real]", "evaluation.episodes=3", "probes.enabled=false"]


def search(home, experiment, query):
    client = client_of(home)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id], query)


def players_in(home, experiment):
    runs = search(home, experiment, "tags.craftline.player != ''")
    by_player = {run.data.tags["craftline.player"]: run for run in runs}
    assert len(by_player) == len(runs)
    return by_player


def estimate_in(run, name):
    return [run.data.metrics[f"{name}/{part}"] for part in ("mean", "low", "high")]


def assert_shows(home, experiment, summary):
    players = players_in(home, experiment)
    results = summary["arms"] | summary["references"]
    assert list(players) == list(results)
    for player, result in results.items():
        assert estimate_in(players[player], "comparison") == [result["mean"], *result["interval"]]

    [report] = search(home, experiment, "tags.craftline.is_current = 'true'")
    lead = summary["differences"]["real - baseline"]
    assert estimate_in(report, "report/differences/real - baseline") == [lead["mean"], *lead["interval"]]
    assert estimate_in(players["real"], "comparison/minus_baseline") == [lead["mean"], *lead["interval"]]
    assert report.data.tags["craftline.verdict"] == summary["verdict"]


def assert_ranks_as(home, summary):
    for arm, result in summary["arms"].items():
        runs = [run_named(home, f"awr_policy[{arm}/{seed}]") for seed in result["seeds"]]
        assert [run.data.metrics["evaluation/mean"] for run in runs] == result["seed_means"]


def test_an_experiment_has_a_run_for_each_player_with_the_reports_numbers(toy_run):
    home, result = toy_run
    assert_shows(home, "toy", result.summary)
    real = players_in(home, "toy")["real"].data
    assert {"labeller.every": "3", "evaluation.episodes": "6", "dataset.shards": "2"}.items() <= real.params.items()


@pytest.mark.slow
def test_an_experiment_that_reuses_checkpoints_has_its_own_comparison_and_leaves_the_first_alone(toy_run, toy_home):
    other = materialize(load_experiment(TOY, ["name=other", *SMALLER]), toy_home)
    assert len(runs_of(toy_home)) == 9
    assert_shows(toy_home, "other", other.summary)
    description = players_in(toy_home, "other")["baseline"].data.tags["mlflow.note.content"]
    assert run_named(toy_home, "awr_policy[baseline/1]").info.run_id in description
    assert "models:/toy.baseline/2" in description

    assert other.summary["arms"]["real"]["seed_means"] != toy_run[1].summary["arms"]["real"]["seed_means"]
    assert_shows(toy_home, "toy", toy_run[1].summary)
    assert_ranks_as(toy_home, toy_run[1].summary)


@pytest.mark.slow
def test_an_experiment_shows_its_latest_settings_even_when_it_returns_to_earlier_ones(toy_run, toy_home):
    for overrides in (SMALLER, []):
        summary = materialize(load_experiment(TOY, overrides), toy_home).summary
        assert_shows(toy_home, "toy", summary)
        assert_ranks_as(toy_home, summary)
    assert len(search(toy_home, "toy", "tags.craftline.is_current = 'false'")) == 1


@pytest.mark.slow
def test_a_later_evaluate_has_metrics_of_its_own_also_after_a_fresh_reindex(cli, toy_run, toy_home):
    means = {}
    for partition in ("real/0", "baseline/0"):
        checkpoint = toy_home / toy_run[1].path("awr_policy", partition).relative_to(toy_run[0])
        means[partition] = cli("evaluate", checkpoint, "--episodes=1", "--home", toy_home, "--json").json["mean"]

    def assert_apart():
        assert_ranks_as(toy_home, toy_run[1].summary)
        metrics = {partition: run_named(toy_home, f"awr_policy[{partition}]").data.metrics for partition in means}
        [name] = [name for name in metrics["real/0"] if name.startswith("evaluation-") and name.endswith("/mean")]
        assert {partition: found[name] for partition, found in metrics.items()} == means

    assert_apart()
    assert cli("reindex", "--fresh", "--home", toy_home).status == 0
    assert_apart()
    assert_shows(toy_home, "toy", toy_run[1].summary)


@pytest.mark.slow
def test_a_mean_that_an_earlier_release_replaced_is_put_back(toy_run, toy_home):
    home = Home(toy_home)
    tracker, run_id = Tracker(home), run_named(toy_home, "awr_policy[real/0]").info.run_id
    description = '{"step": 1, "episodes": 1}'
    client_of(toy_home).log_metric(run_id, "evaluation/mean", 99, step=1)
    client_of(toy_home).set_tag(run_id, f"evaluation.{'a' * 24}-{'b' * 16}", description)

    evaluation = Artifact.open(toy_run[1].path("evaluation", "real/0"))
    for _ in range(2):
        track_evaluation(tracker, run_id, evaluation, planned_by="toy")
    assert_ranks_as(toy_home, toy_run[1].summary)
    assert len(client_of(toy_home).get_metric_history(run_id, "evaluation/mean")) == 3


def test_lifts_and_returns_never_share_a_name():
    def estimate(mean):
        return {"mean": mean, "interval": [mean - 1, mean + 1], "seed_means": [mean]}

    summary = {
        "arms": {"real": estimate(10), "baseline": estimate(7)},
        "differences": {"real - baseline": estimate(0.5)},
        "on_returns": {"differences": {"real - baseline": estimate(3)}},
        "steering": {"go left": {"is_steered": True, "answer": "steered", "lift": estimate(0.25)}},
        "steering_details": {"arms": {"real": {"score": estimate(0.75), "steered": ["go left"]}}},
        "conditions": {"dark": {"real": {**estimate(4), "change": estimate(-6)}}},
    }
    assert {name: value for name, value in player_metrics(summary)["real"].items() if name.endswith("mean")} == {
        "comparison/mean": 10,
        "comparison/minus_baseline/mean": 3,
        "comparison/condition/dark/mean": 4,
        "comparison/condition/dark/change/mean": -6,
        "comparison/steering/score/mean": 0.75,
    }
    assert {name: value for name, value in report_metrics(summary).items() if name.endswith("mean")} == {
        "report/differences/real - baseline/mean": 3,
        "report/steering/differences/real - baseline/mean": 0.5,
        "report/behaviours/go left/lift/mean": 0.25,
    }


def test_a_users_text_in_a_description_stays_code():
    description = report_description({"arms": {"```\n<b>[x](y)": {"mean": 1, "interval": None}}})
    assert "<b>" in description
    assert all(line.startswith("    ") for line in description.splitlines())
