"""An experiment's table, figure and methods, for a paper."""

import re
from xml.etree import ElementTree

import pytest
from markdown import markdown

from pipeline import load_experiment
from pipeline.commands.paper import paper_table
from tests.helpers import TOY


def numbers_in(cell):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", (cell or "").replace("−", "-"))]


def cells_of(table):
    rendered = ElementTree.fromstring(f"<div>{markdown(table, extensions=['tables'])}</div>")
    return [[cell.text for cell in row] for row in rendered.iter("tr")]


def test_the_default_table_has_real_minus_each_control_and_the_verdict(toy_run, cli):
    home, result = toy_run
    summary = result.summary
    table = cli("results", TOY, "--home", home, "--format=markdown").out
    header, *rows = cells_of(table)
    assert header == ["player", "mean return", "real − control"]
    assert [row[0] for row in rows] == ["baseline", "real", "zero", "shuffled", "ppo", "random"]
    for player, mean, lead in rows:
        reported = (summary["arms"] | summary["references"])[player]
        assert numbers_in(mean) == pytest.approx([reported["mean"], *reported["interval"]], abs=0.006)
        control = summary["controls"].get(player)
        assert numbers_in(lead) == pytest.approx([control["mean"], *control["interval"]] if control else [], abs=0.006)
    assert f"Verdict: {summary['verdict']}." in table
    assert paper_table(load_experiment(TOY), home)._repr_markdown_() == table

    assert "training_seed" in cli("results", TOY, "--home", home, "--each-seed").out
    assert len(cli("results", TOY, "--home", home, "--json").json) == 4 * 2 + 2


def test_a_display_name_stays_text(toy_run, cli):
    name = "<b>*Ours*</b> | 100% = $x$"
    header, *rows = cells_of(cli("results", TOY, "--home", toy_run[0], "--format=markdown", f"--name=real={name}").out)
    assert (header[2], rows[1][0]) == (f"{name} − control", name)


@pytest.mark.parametrize("command", ["results"])
@pytest.mark.parametrize(
    ("name", "words"),
    [("rael=Ours", "Did you mean real?"), ("real", 'has no "="'), ("real= ", "some text"), ("real=zero", "both be")],
)
def test_a_bad_display_name_is_refused(toy_run, cli, command, name, words):
    reply = cli(command, TOY, "--home", toy_run[0], "--name", name)
    assert (reply.status, words in reply.err) == (2, True)
