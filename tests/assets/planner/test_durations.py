import pytest

from assets.planner.needs import Durations
from assets.planner.status import status_of
from pipeline import load_experiment
from pipeline.commands.run import dry_run
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import TOY, build


def test_a_step_takes_as_long_as_those_most_like_it_in_proportion_to_its_work(toy_run):
    home, result = toy_run
    seconds = Artifact.open(result.path("ppo_policy")).manifest.timings.seconds
    _, needs = dry_run(load_experiment(TOY, ["ppo.total_steps=256000", "seed=1"]), home, until="ppo_policy")
    assert (needs.seconds, needs.untimed_steps) == (pytest.approx(1000 * seconds, abs=1), 0)


def test_no_time_is_made_up_for_another_game_or_an_empty_home(cli, toy_run):
    _, needs = dry_run(load_experiment("smoke"), toy_run[0], until="trajectories")
    assert (needs.seconds, needs.untimed_steps) == (0, 3)
    assert "their time is unknown" in cli("run", TOY, "--dry-run").out
    assert "would take about 0:" in cli("run", TOY, "--dry-run", "--home", toy_run[0], "--set=awr.beta=5").out


def test_generating_is_timed_by_the_prompts_of_a_shard(toy_home):
    settings = ["labeller.generate_tokens=2", "dataset.shards=1"]
    done = build(toy_home, *settings, until="generations")["generations[0]"].manifest
    step = status_of(load_experiment(TOY, settings), Home(toy_home)).plan.steps["generations", "0"]
    seconds = Durations(Home(toy_home).store).seconds_for(step, labels=3 * done.summary["generations"])
    assert seconds == pytest.approx(3 * done.timings.seconds)
