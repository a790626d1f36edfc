"""A policy that learned from captions does as it is asked, its controls don't, and the verdict says so."""

import shutil

import numpy as np
import pytest

from benchmarks.steering import false_alarm_rate, simulate_arm
from ops.evaluation.agents import Guidance
from ops.evaluation.comparison import Claims
from ops.report.table import results_table
from pipeline import BadInput, load_policy
from resources.store.tables import read_table
from resources.store.tensors import read_tensors
from tests.helpers import BUTTONS, build_buttons

BEHAVIOURS = (
    BUTTONS.with_name("buttons-behaviours.yaml").read_text().replace("buttons:", f"{BUTTONS.with_suffix('.py')}:")
)
NAMES = ["press_red", "press_green", "press_blue"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    home = tmp_path_factory.mktemp("buttons")
    return home, build_buttons(home)


@pytest.fixture
def home(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "home")


def summary_of(built):
    return built["report"].read_json("summary.json")


def test_real_is_steered_by_unseen_wordings_and_no_control_is(study):
    summary = summary_of(study[1])
    assert [name for name, row in summary["steering"].items() if row["is_steered"]] == NAMES
    steered = {arm: row["steered"] for arm, row in summary["steering_details"]["arms"].items()}
    assert steered == {"real": NAMES, "baseline": [], "shuffled": [], "lexical": []}
    assert summary["verdict"] == "gain"
    assert summary["on_returns"]["verdict"] != "gain"
    assert "press_green  steered" in results_table(summary)


def test_without_hindsight_nothing_is_steered(home, tmp_path):
    blind = tmp_path / "blind.jinja"
    blind.write_text("Press {{ ['red', 'green', 'blue'][(3 * future.draw) | int] }}.")
    summary = summary_of(build_buttons(home, f"labeller.template={blind}", "awr.arms=[baseline, real, lexical]"))
    assert not any(row["is_steered"] for row in summary["steering"].values())
    assert summary["verdict"] != "gain"


def test_the_rows_and_the_matrix_are_plain_counts_of_the_trials(study):
    _, built = study
    trials = [
        row for seed in range(3) for row in read_table(built[f"steering[real/{seed}]"], "trials.parquet").to_dicts()
    ]

    def mean(value_of, asked):
        return np.mean([value_of(trial) for trial in trials if trial["asked"] in asked])

    summary = summary_of(built)
    for name, row in summary["steering"].items():

        def happened(trial, name=name):
            return name in trial["happened"]

        others = [other for other in NAMES if other != name]
        assert row["lift"]["mean"] == pytest.approx(mean(happened, [name]) - mean(happened, others))
        assert row["when_nothing_is_asked"] == pytest.approx(mean(happened, [None]))
        assert [summary["steering_details"]["matrix"][asked][name] for asked in NAMES] == pytest.approx(
            [mean(happened, [asked]) for asked in NAMES]
        )
        change = mean(lambda trial: trial["return"], [name]) - mean(lambda trial: trial["return"], [None])
        assert row["change_in_return"]["mean"] == pytest.approx(change)
    assert summary["steering"]["press_blue"]["change_in_return"]["interval"][1] < 0  # only red pays


def test_guidance_sharpens_every_arm_that_reads_labels_and_retrains_none(home):
    unguided = build_buttons(home, "awr.steps=5")  # so briefly trained that it hardly listens
    built = build_buttons(home, "awr.steps=5", "evaluation.guidance=3")
    rebuilt_arms = {name.partition("[")[2].partition("/")[0] for name in built.rebuilt if name != "report"}
    assert rebuilt_arms == {"real", "shuffled", "lexical"}
    assert not any(name.startswith("awr_policy") for name in built.rebuilt)

    def score(summary):
        return summary["steering_details"]["arms"]["real"]["score"]["mean"]

    assert score(summary_of(built)) > score(summary_of(unguided)) + 0.1


def test_guidance_is_the_stated_mix_of_logits(study):
    checkpoint = study[1]["awr_policy[real/0]"]
    policy = load_policy(checkpoint.path)
    blank = read_tensors(checkpoint, "weights.safetensors")["label_mean"]
    observations, labels = np.full((2, 2), 0.5, np.float32), np.array([[1, 1, 0, 0], [1, 0, 0, 1]])

    logits = policy.logits(observations, labels)
    expected = 2.5 * logits - 1.5 * policy.logits(observations, [blank, blank])
    np.testing.assert_allclose(Guidance(1.5, blank).sharpen(policy, observations, logits), expected, atol=1e-5)


def test_a_behaviour_that_the_data_lacks_is_too_rare_and_names_stay_text(home, tmp_path):
    (tmp_path / "more.yaml").write_text(BEHAVIOURS + "<b>$fly$</b>: {measure: fly, test: [Fly.]}")
    built = build_buttons(home, f"steering.behaviours={tmp_path}/more.yaml", "awr.arms=[real]")
    row = summary_of(built)["steering"]["<b>$fly$</b>"]
    assert (row["answer"], row["is_steered"], row["episodes_in_data"]) == ("too rare", False, 0)
    assert not any(name.startswith(("prompts", "hidden", "awr")) for name in built.rebuilt)
    page = built["report"].read_bytes("index.html").decode()
    assert "<b>$fly" not in page
    assert "For &lt;b&gt;$fly$&lt;/b&gt; they say nothing of other wordings" in page


def test_wordings_that_work_unevenly_do_not_count_as_steered(home, tmp_path):
    (tmp_path / "uneven.yaml").write_text(
        BEHAVIOURS.replace("[olive, lime, jade, moss]", "[olive, lime, jade, dark teal]")
    )
    built = build_buttons(home, f"steering.behaviours={tmp_path}/uneven.yaml", "awr.arms=[real]")
    row = summary_of(built)["steering"]["press_green"]
    assert (row["answer"], row["is_steered"]) == ("by these wordings", False)


@pytest.mark.slow
def test_compare_and_a_pooled_sweep_judge_steering_as_the_report_does(home, cli):
    sweep = ("--set=sweep.seed=[0, 1]", "--home", home, "--json")
    ran = cli("run", BUTTONS, *sweep).json
    compared = cli("compare", BUTTONS, *sweep).json
    own_lead = summary_of(build_buttons(home))["controls"]["lexical"]["mean"]

    assert compared["verdicts"][0]["controls"]["lexical"]["mean"] == pytest.approx(own_lead)
    assert all(verdict["is_about_steering"] for verdict in compared["verdicts"])
    assert compared["pooled"] == ran["pooled"]
    assert compared["pooled"]["buttons"]["controls"]["baseline"]["mean"] > 0.5
    assert (
        cli("run", BUTTONS, "--until-decided", "--home", home, "--json").json["decision"]["stages"][-1]["verdict"]
        == "gain"
    )


@pytest.mark.slow
def test_a_sweep_says_which_value_steers_better(home, cli):
    sweep = ("--set=sweep.awr.steps=[1, 60]", "--set=awr.arms=[real]", "--home", home, "--json")
    cli("run", BUTTONS, *sweep)
    [answer] = cli("compare", BUTTONS, *sweep).json["answers"]
    assert answer["better"] == "60"
    assert "mean lift" in answer["sentence"]


@pytest.mark.slow
def test_a_bundle_carries_the_measures_of_its_behaviours(home, tmp_path, cli):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/mine.py").write_text("def blue(step):\n    return step.action == 'blue'\n")
    listed = "press_red: {test: [ruby]}\nblue: {measure: 'lib/mine.py:blue', test: [teal]}"
    (tmp_path / "mine.yaml").write_text(listed)
    study = (BUTTONS, "--set=steering.behaviours=mine.yaml", "--set=awr.arms=[real]", "--home", home)
    assert cli("run", *study).status == 0
    bundle = cli("bundle", *study, "--output=study.zip", "--json").json["path"]

    shutil.rmtree(tmp_path / "lib")
    experiment = cli("import", bundle, "--home=other", "--json").json["experiment"]
    rows = cli("status", experiment, "--home=other", "--json").json["assets"]
    assert {row["state"] for row in rows if row["asset"] in ("steering", "report")} == {"fresh"}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("press_red:", "pres_red:", "Did you mean press_red?"),
        ("pressed_blue", "no_answer", "gave None. Make it return True or False"),
        ("pressed_blue", "missing", "missing"),
        ("  test: [olive, lime, jade, moss]\n", "", "press_green has no test wordings"),
        ("  test: [olive", "  tests: [olive", "line 7: press_green has tests"),
        (
            "  train: [Press blue., Hit the navy one.]\n  test: [azure",
            "  test: [press BLUE",
            "also in labeller.captions",
        ),
    ],
)
def test_a_faulty_file_of_behaviours_is_refused_before_any_work(tmp_path, cli, old, new, problem):
    (tmp_path / "faulty.yaml").write_text(BEHAVIOURS.replace(old, new))
    refusal = cli("run", BUTTONS, "--set=steering.behaviours=faulty.yaml", "--dry-run", "--json")
    assert refusal.status == 2
    assert problem in refusal.err
    assert refusal.json["error"]["field"] == "steering.behaviours"


@pytest.mark.parametrize(
    ("override", "problem"),
    [("awr.arms=[baseline]", "no arm reads any"), ("online={arms: [real], start: scratch}", "asked nothing")],
)
def test_steering_needs_an_arm_that_could_learn_to_listen(tmp_path, override, problem):
    with pytest.raises(BadInput, match=problem):
        build_buttons(tmp_path, override)


def test_in_simulation_useless_wordings_are_seldom_called_steered_and_useful_ones_are():
    assert false_alarm_rate(studies=40, behaviours=4, seeds=3, worlds=48, wordings=8) <= 0.05
    useful = simulate_arm(np.random.default_rng(0), behaviours=4, seeds=5, worlds=96, wordings=8, true_effect=2.5)
    assert all(useful.lift(behaviour, Claims(4)).sign > 0 for behaviour in range(4))
