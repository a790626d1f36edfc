"""The report, `compare`, `results` and the plots' CSV show the same numbers, in homes whose studies share policies."""

import io
import shutil
import tempfile
from pathlib import Path

import polars as pl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline
from ops.report.tidy import in_brief
from pipeline.commands.compare import compare_sources
from pipeline.commands.plots import draw_plots
from resources.home.layout import Home
from tests.helpers import TOY, build

pytestmark = pytest.mark.slow

COMMON = "extends: {toy}\nprobes.enabled: false\nawr.arms: [baseline, real, zero]\nevaluation.conditions: [stale]\n"
STUDY = st.fixed_dictionaries(
    {
        "awr.seeds": st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True),
        "labeller.width": st.sampled_from([6, 4]),
        "awr.critic": st.sampled_from(["monte_carlo", "td_lambda"]),
    }
)


def study(seeds, width=6, critic="monte_carlo"):
    return {"awr.seeds": seeds, "labeller.width": width, "awr.critic": critic}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


def run_all(studies, home):
    """Return each one's file and report. Earlier examples leave their artifacts, and no plans."""
    shutil.rmtree(home / "plans", ignore_errors=True)
    folder, reports = Path(tempfile.mkdtemp(dir=home)), {}
    for number, changes in enumerate(studies):
        lines = [f"{key}: {value}" for key, value in changes.items()]
        file = folder / f"study{number}.yaml"
        file.write_text(COMMON.format(toy=TOY) + "\n".join(lines))
        reports[file] = build(home, source=file)["report"].read_json("summary.json")
    return reports


def numbers(estimate):
    return estimate["mean"], *estimate["interval"]


def csv_of(plot):
    return pl.read_csv(io.BytesIO(plot.files()["csv"]))


@settings(max_examples=3)
@given(st.lists(STUDY, min_size=2, max_size=3))
@example([study([0, 1]), study([0, 1, 2, 3]), study([0, 1], width=4)])
@example([study([1, 3, 2, 0], width=4), study([3, 2, 1], width=4)])  # the order of a sum changes its last bit
def test_every_view_has_the_reports_numbers(home, studies):
    reports = run_all(studies, home)
    files = list(map(str, reports))
    table = pipeline.results(home, over_seeds=True)
    comparison = compare_sources(files, Home.at(home), [], None)
    compared_csv = csv_of(draw_plots(files, Home.at(home), [])["returns"])
    assert table["experiment"].null_count() == 0
    for file, summary in reports.items():
        rows = table.filter(pl.col("experiment").str.split(" ").list.contains(file.stem))
        drawn = csv_of(draw_plots([str(file)], Home.at(home), [])["returns"])
        for player, reported in (summary["arms"] | {"ppo": summary["references"]["ppo"]}).items():
            [compared] = [row for row in comparison["results"] if (row["name"], row["player"]) == (file.stem, player)]
            views = [
                numbers(compared),
                *rows.filter(player=player, condition="unchanged").select("mean", "low", "high").rows(),
                *drawn.filter(name=player).drop("name").rows(),
                *compared_csv.filter(name=f"{file.stem}: {player}").drop("name").rows(),
            ]
            assert views == [numbers(reported)] * 4
            change = rows.filter(player=player, condition="stale").select("change", "change_low", "change_high")
            assert change.rows() == [numbers(summary["conditions"]["stale"][player]["change"])]


def test_a_brief_table_tells_variants_apart_by_label_width_and_by_a_setting_that_one_leaves_out(home):
    reports = run_all([study([0, 1]), study([0, 1], width=4), study([0, 1], critic="td_lambda")], home)
    experiments = map(pipeline.load_experiment, reports)
    brief = in_brief(pipeline.results(home, *experiments, over_seeds=True)).filter(player="zero", condition="stale")
    expected = [(6, "monte_carlo"), (4, "monte_carlo"), (6, "td_lambda")]
    assert brief.select("labeller.width", "awr.critic").rows() == expected


def test_after_a_partial_run_seeds_with_other_settings_are_kept_apart(home):
    [file] = run_all([study([0, 1])], home)
    changed = pipeline.load_experiment(file, ["evaluation.episodes=8"])
    pipeline.materialize(changed, home, assets=["evaluation"], partitions="real/0")
    rows = pipeline.results(home, over_seeds=True).filter(experiment=file.stem, player="real", condition="unchanged")
    assert sorted(rows.select("evaluation.episodes", "seeds").rows()) == [(6, 1), (8, 1)]


def test_a_checkpoint_against_itself_and_a_condition_that_cannot_reach_a_policy_change_exactly_nothing(home):
    [(file, summary)] = run_all([study([0, 1])], home).items()
    assert summary["conditions"]["stale"]["baseline"]["change"]["interval"] == [0, 0]
    checkpoint = str(pipeline.status(pipeline.load_experiment(file), home).path("awr_policy", "real/0"))
    [row] = compare_sources([checkpoint, checkpoint], Home.at(home), ["evaluation.episodes=6"], None)["differences"]
    assert (row["mean"], row["interval"]) == (0, (0, 0))
