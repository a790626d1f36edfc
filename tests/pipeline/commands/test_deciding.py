"""`craftline run --until-decided`."""

import pytest

import pipeline
from pipeline.commands.deciding import at_stage, first_stage_of, overrides_of
from resources.home.layout import Home
from tests.helpers import TOY, TOYS, names_in

# Nothing here can help, and the first stage is too small to show that.
NO_GAIN = ("awr.arms=[baseline, real, zero, lexical]", "evaluation={margin: 0.12, num_envs: 16}")
RUN = ("run", TOY, "--until-decided", *(f"--set={setting}" for setting in NO_GAIN))


@pytest.mark.slow
def test_it_resumes_after_a_budget_or_a_stop_and_ends_in_a_no_without_the_controls(cli, toy_home, interrupt):
    run = (*RUN, "--home", toy_home, "--json")
    short = cli(*run, "--budget=0.001s").json
    assert (short["decision"]["is_definite"], len(short["decision"]["stages"])) == (False, 1)
    assert "Raise --budget" in short["decision"]["ending"]
    assert names_in(cli(*run, "--budget=0.001s").json, "built") == set()

    interrupt("training", 2)
    assert cli(*run, "--set=execution.checkpoint_seconds=0").status == 130
    decided = cli(*run, "--budget=1h30m").json
    stages = decided["decision"]["stages"]
    assert (decided["decision"]["is_definite"], stages[-1]["verdict"]) == (True, "no useful gain")
    assert len(stages) > 1
    assert not list(toy_home.glob("store/lexical_states/*"))

    stored = Home.at(toy_home).store.folders()
    again = cli(*run).json
    assert (names_in(again, "built"), again["decision"]) == (set(), decided["decision"])
    assert Home.at(toy_home).store.folders() == stored

    last_stage = pipeline.load_experiment(TOY, [*NO_GAIN, *decided["decision"]["overrides"]])
    summary = pipeline.status(last_stage, toy_home).summary
    assert (summary["verdict"], summary["largest_gain"]) == ("no useful gain", stages[-1]["largest_gain"])
    assert summary["confidence"] >= 0.98
    assert "looking at each stage" in summary["scope"]


@pytest.mark.slow
def test_the_controls_are_built_once_real_has_beaten_the_baseline(tmp_path):
    settings = [
        f"env.name={TOYS}:Recall",
        "labeller.every=5",
        "dataset.steps_per_shard=1000",
        "awr={arms: [baseline, real, lexical], steps: 200, batch_size: 256, learning_rate: 1e-2}",
        "evaluation={episodes: 64, num_envs: 64, actions: greedy, margin: 0.4}",
    ]
    result = pipeline.run_until_decided(pipeline.load_experiment(TOY, settings), tmp_path)
    first, *_, last = result.decision.stages
    assert (first.arms, first.verdict) == (["real", "baseline"], "inconclusive")
    assert (last.arms, last.verdict) == (["real", "baseline", "lexical"], "no useful gain")
    assert "over lexical" in result.summary["explanation"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--budget=2"], "such as 2h"),
        (["--budget=2h, please"], "such as 2h"),
        (["--budget=0h"], "such as 2h"),
        (["--until=probes"], "Leave out --until"),
        (["--set=awr.arms=[baseline, real]"], "lexical or untrained in awr.arms"),
        (["--set=sweep.seed=[0, 1]"], "this sweeps seed"),
        (["--set=evaluation.stage=2"], "sets evaluation.stage itself"),
        (["--set=evaluation.margin=0"], "evaluation.margin"),
    ],
)
def test_what_could_not_be_decided_is_refused_before_any_work(cli, arguments, words):
    reply = cli(*RUN, *arguments)
    assert (reply.status, words in reply.err) == (2, True), reply.err
    assert Home.at(None).store.folders() == []


@pytest.mark.parametrize(
    "settings",
    [
        ["evaluation.video=lexical/0"],
        ["online.arms=[baseline, real, lexical]", "awr.arms=[lexical]", "evaluation.video=online_lexical/0"],
    ],
)
def test_a_stage_without_the_controls_is_a_valid_experiment(settings):
    experiment = pipeline.load_experiment(TOY, [*NO_GAIN, *settings])
    staged = at_stage(experiment, first_stage_of(experiment))
    assert pipeline.load_experiment(TOY, [*NO_GAIN, *settings, *overrides_of(staged, experiment)]) == staged


def test_a_dry_run_shows_the_first_stage(cli):
    policies = {name for name in names_in(cli(*RUN, "--dry-run", "--json").json, "missing") if "awr_policy" in name}
    assert policies == {f"awr_policy[{arm}/{seed}]" for arm in ("baseline", "real") for seed in range(3)}
