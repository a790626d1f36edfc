"""`craftline results` and `craftline plots`."""

from xml.etree import ElementTree

import polars as pl
import pytest

import pipeline
from assets.experiment.sweeps import variants_of
from pipeline import load_experiment, status
from pipeline.commands.methods import methods
from tests.helpers import TOY, build_experiment

pytestmark = pytest.mark.slow

SWEEP = (
    "awr.arms=[baseline, real]",
    "sweep={dataset.steps_per_shard: [60, 1200], seed: [0, 1]}",
    "dataset.shards=1",
    "evaluation={conditions: [zeroed], video: none}",
    "probes.enabled=false",
)
SET = [f"--set={setting}" for setting in SWEEP]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    home = tmp_path_factory.mktemp("sweep")
    experiment = load_experiment(TOY, SWEEP)
    for variant in variants_of(experiment):
        build_experiment(variant, home)
    return home, status(experiment, home)


def test_every_evaluation_is_one_row_with_its_settings_and_fingerprints(sweep):
    home, result = sweep
    table = pipeline.results(home)
    assert sorted(table["fingerprint"]) == sorted(
        s.fingerprint for s in result.assets if s.asset.startswith("evaluation")
    )
    name = "toy--steps_per_shard-1200_seed-1"
    variant = result.variants[name]
    row = table.row(
        by_predicate=pl.col("fingerprint") == variant.path("evaluation_condition", "real/zeroed/1").name, named=True
    )
    assert (
        row
        | {
            "experiment": name,
            "player": "real",
            "condition": "zeroed",
            "training_seed": 1,
            "mean": variant.summary["conditions"]["zeroed"]["real"]["seed_means"][1],
            "checkpoint": variant.path("awr_policy", "real/1").name,
            "dataset.steps_per_shard": 1200,
            "seed": 1,
            "awr.beta": "auto",
        }
        == row
    )
    assert row["change"] == pytest.approx(variant.summary["conditions"]["zeroed"]["real"]["change"]["seed_means"][1])


def test_over_seeds_the_rows_are_those_of_each_report(sweep):
    home, result = sweep
    table = pipeline.results(home, over_seeds=True).filter(player="real", condition="zeroed")
    assert table["experiment"].to_list() == sorted(result.variants)
    for row in table.iter_rows(named=True):
        reported = result.variants[row["experiment"]].summary["conditions"]["zeroed"]["real"]
        assert [row[key] for key in ("seeds", "mean", "low", "high")] == [2, reported["mean"], *reported["interval"]]
        assert [row["change_low"], row["change_high"]] == reported["change"]["interval"]


def test_over_seeds_a_control_has_its_reports_lead_and_real_its_verdict(sweep):
    home, result = sweep
    table = pipeline.results(home, over_seeds=True)
    for name, variant in result.variants.items():
        rows = table.filter(experiment=name, condition="unchanged")
        lead = variant.summary["controls"]["baseline"]
        assert rows.filter(player="baseline").select("lead", "lead_low", "lead_high").rows() == [
            (lead["mean"], *lead["interval"])
        ]
        assert rows.filter(player="real")["verdict"].to_list() == [variant.summary["verdict"]]
    assert table.filter(condition="zeroed")["lead"].is_null().all()
    assert "<th>lead</th>" in table._repr_html_()  # as a notebook shows it


def test_a_sweeps_default_table_has_the_pooled_leads_and_verdicts(sweep, cli):
    home, result = sweep
    tables = cli("results", TOY, *SET, "--home", home).out.split("\n\n")
    for table, (name, pooled) in zip(tables, result.pooled.items(), strict=True):
        title, _, baseline_row, *_ = table.splitlines()
        low, high = pooled["controls"]["baseline"]["interval"]
        assert title == name
        assert baseline_row.endswith(f"({low:.2f} to {high:.2f})")
        assert f"Verdict: {pooled['verdict']}." in table
        assert "2 datasets, 2 training seeds, 6 worlds. Brackets are 95% intervals, and 97.5% for differences." in table


def test_each_format_follows_the_files_name(sweep, cli, tmp_path):
    home, _ = sweep
    for name in ("all.parquet", "all.CSV", "few.md", "few.tex"):
        assert cli("results", TOY, *SET, "--over-seeds", "--home", home, "-o", name).status == 0
    table = pipeline.results(home, load_experiment(TOY, SWEEP), over_seeds=True)
    assert pl.read_parquet(tmp_path / "all.parquet").equals(table)
    assert pl.read_csv(tmp_path / "all.CSV")["mean"].equals(table["mean"])
    assert "| condition | dataset.steps_per_shard | seed | seeds | mean |" in (tmp_path / "few.md").read_text()
    assert (tmp_path / "few.tex").read_text().count(r"\\") == len(table) + 1
    for arguments, words in [
        (["-o", "a.xlsx"], ".csv"),
        (["--columns=maen"], "Did you mean mean"),
        ([TOY], "is missing"),
    ]:
        reply = cli("results", "--home", home, *arguments)
        assert (reply.status, words in reply.err) == (2, True)


def test_a_home_without_evaluations_is_an_empty_table(cli, tmp_path):
    assert pipeline.results(tmp_path).is_empty()
    assert cli("results", "--home", tmp_path).out == "There are no evaluations.\n"


def test_a_stray_comma_among_the_columns_is_refused(cli, tmp_path):
    reply = cli("results", "--home", tmp_path, "--columns", "player,")
    assert (reply.status, "--columns has an empty name" in reply.err) == (2, True)


def test_a_sweep_over_a_number_is_curves_against_it_pooled_over_seed(sweep, cli, tmp_path):
    home, result = sweep
    assert cli("plots", TOY, *SET, "--home", home).status == 0
    for plot, player, of in [("return", "real", "arms"), ("gain", "real - baseline", "differences")]:
        stem = f"{tmp_path}/plots/{plot}-by-dataset.steps_per_shard"
        points = (
            pl.read_csv(f"{stem}.csv").filter(player="real").select("dataset.steps_per_shard", "mean", "low", "high")
        )
        pooled = {size: result.pooled[f"toy--steps_per_shard-{size}"][of][player] for size in (60, 1200)}
        assert points.rows() == [(size, row["mean"], *row["interval"]) for size, row in pooled.items()]
        assert ElementTree.parse(f"{stem}.svg").getroot().tag.endswith("svg")
    pdf = (tmp_path / "plots/return-by-dataset.steps_per_shard.pdf").read_bytes()
    assert b"/Type3" not in pdf
    assert pdf.startswith(b"%PDF")


def test_a_sweeps_methods_say_what_varies_and_how_it_is_pooled(sweep):
    written = methods(load_experiment(TOY, SWEEP), sweep[0])
    assert "They differ in seed (0, 1) and dataset.steps_per_shard (60, 1200)." in written.markdown
    assert "They pool 2 datasets." in written.markdown
    assert "97.5% intervals, to allow for 2 verdicts" in written.markdown
    assert {"seed", "dataset.steps_per_shard", "awr.beta"} & written.settings.keys() == {"awr.beta"}


def test_a_reports_plots_have_its_numbers(sweep, cli, tmp_path):
    variant = next(iter(sweep[1].variants.values()))
    drawn = cli("plots", variant.report, "-o", "figures", "--json").json["plots"]
    assert len(drawn) == (variant.report / "index.html").read_text().count("<picture>")
    rows = pl.read_csv(tmp_path / "figures/differences.csv").rows()
    assert rows == [(name, row["mean"], *row["interval"]) for name, row in variant.summary["differences"].items()]
