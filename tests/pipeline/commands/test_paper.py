"""An experiment's table, figure and methods, for a paper."""

import html
import os
import re
import shlex
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown import markdown
from matplotlib.text import Text

from assets.registry import RECIPE_TYPES
from ops.report.comparison_page import comparison_plots
from ops.report.effective_settings import effective_settings
from ops.settings import Settings
from pipeline import compare, load_experiment
from pipeline.commands.methods import methods
from pipeline.commands.paper import paper_table
from pipeline.commands.plots import plots
from resources.home.layout import Home
from resources.store.artifact import Artifact
from tests.helpers import MODEL, ONE_POLICY, ROOT, TOY, build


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


@pytest.mark.parametrize("command", ["results", "plots", "methods"])
@pytest.mark.parametrize(
    ("name", "words"),
    [("rael=Ours", "Did you mean real?"), ("real", 'has no "="'), ("real= ", "some text"), ("real=zero", "both be")],
)
def test_a_bad_display_name_is_refused(toy_run, cli, command, name, words):
    reply = cli(command, TOY, "--home", toy_run[0], "--name", name)
    assert (reply.status, words in reply.err) == (2, True)


@pytest.mark.parametrize("command", ["results", "plots", "methods"])
def test_an_experiment_that_has_not_run_is_refused(toy_run, cli, command):
    reply = cli(command, TOY, "--home", toy_run[0], "--set=awr.beta=3")
    assert (reply.status, "first." in reply.err) == (2, True)


def listed_in_page(report):
    table = (report / "index.html").read_text().partition('id="settings"')[2].partition("</table>")[0]
    return {key: html.unescape(value) for key, value in re.findall(r"<td>(.*?)</td><td>(.*?)</td>", table, re.DOTALL)}


def test_the_report_and_the_methods_list_the_critic_and_no_model_for_a_users_back_end(toy_run, cli):
    home, result = toy_run
    written = cli("methods", TOY, "--home", home, "--json").json
    in_page = listed_in_page(result.report)
    assert list(in_page) == list(written["settings"])
    assert in_page["awr.critic"] == written["settings"]["awr.critic"] == "monte_carlo"
    assert (in_page["awr.arms"], in_page["dataset.shards"]) == ("[baseline, real, zero, shuffled]", "2")
    ignored = {"awr.expectile", "labeller.model", "labeller.layer", "ppo.bonus_weight", "ppo.reset_ratio"}
    assert ignored & in_page.keys() == set()

    all_evaluations = cli("results", "--home", home, "--format=csv").out
    for text in (written["markdown"], written["latex"], (result.report / "index.html").read_text(), all_evaluations):
        assert "SmolLM2" not in text
    assert "a custom labeller, HashLabeller" in written["markdown"]
    assert re.findall(r"@\w+\{(\w+),", written["bibtex"]) == ["schulman2017proximal", "peng2019advantage", "craftline"]

    manifests = [Artifact.open(state.path).manifest for state in result.assets if state.asset != "report"]
    [(hardware, seconds)] = written["seconds"].items()
    assert seconds == pytest.approx(sum(manifest.timings.seconds for manifest in manifests))
    assert f"{os.cpu_count()} logical cores" in hardware


LEARNER = """
import torch
from ops.algorithms.offline.learner import Learner

class Cloning(Learner):
    def __init__(self, network, settings):
        super().__init__(network, settings)
        self.optimiser = torch.optim.SGD(network.parameters(), settings.target_rate)

    def update(self, batch):
        loss = torch.nn.functional.cross_entropy(self.network.logits(batch.observations, batch.labels), batch.actions)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        return {"loss": loss}
"""


@pytest.mark.slow
def test_the_methods_of_a_users_learner_have_the_keys_that_it_reads_and_their_text_stays_text(toy_home, tmp_path):
    (tmp_path / "cloning.py").write_text(LEARNER)
    template = "\\input{secret} 100% <b>森</b> ```\n{{ scene }}"
    (tmp_path / "mine.jinja").write_text(template)
    overrides = [
        *ONE_POLICY,
        f"awr.learner={tmp_path}/cloning.py:Cloning",
        f"labeller={{template: {tmp_path}/mine.jinja, model: my/model}}",
        "probes.enabled=false",
    ]
    build(toy_home, *overrides, until="evaluation")  # the methods need no report

    written = methods(load_experiment(TOY, overrides), toy_home, appendix=True)
    of_the_update = {"awr.target_rate", "awr.learning_rate", "awr.beta", "awr.critic", "awr.early_stopping"}
    assert of_the_update & written.settings.keys() == {"awr.target_rate"}
    assert "a custom learner, Cloning" in written.markdown
    assert "HashLabeller with my/model" in written.markdown
    assert "there is no verdict" in written.markdown
    assert "peng2019" not in written.bibtex
    assert f"````text\n{template}\n````" in written.markdown
    assert "\\input" not in written.latex
    assert str(tmp_path) not in written.markdown


def test_an_older_recipe_is_listed_with_the_behaviour_that_it_had(tmp_path):
    shutil.unpack_archive(ROOT / "tests/reliability/releases/2047b33/home.zip", tmp_path)
    store = Home.at(tmp_path).store
    manifests = [Artifact.open(folder).manifest for folder in store.folders()]
    listed = effective_settings(manifests, RECIPE_TYPES, store, Settings())
    assert (listed["awr.early_stopping"], listed["awr.critic"], listed["awr.beta"]) == (False, "monte_carlo", 10)


def texts_in(figure):
    return [text for text in figure.findobj(Text) if text.get_visible() and text.get_text()]


@pytest.mark.slow
def test_at_a_columns_width_each_plot_has_its_names_a_legend_and_its_condition(toy_home):
    overrides = ["evaluation={conditions: [zeroed], verdict_under: zeroed}"]
    build(toy_home, *overrides)
    experiment = load_experiment(TOY, overrides)
    names = {"real": "Ours, at $1 or $2", "zeroed": "Blind"}
    drawn = plots(experiment, toy_home, width="241pt", names=names)

    for name, plot in drawn.items():
        figure = plot.figure
        shown = " ".join(text.get_text().replace("\n", " ") for text in texts_in(figure))
        assert figure.get_figwidth() == pytest.approx(241 / 72.27)
        assert figure.get_tightbbox().x0 >= 0, name
        assert figure.get_tightbbox().x1 <= figure.get_figwidth(), name
        assert {text.get_fontsize() for text in texts_in(figure)} == {8}
        assert len(figure.legends) == 1
        assert (names["real"] in shown, "real" in shown) == (name != "ppo", False)
        assert ("Under the condition Blind, with zeroed labels" in shown) == (name in ("returns", "differences"))
    assert "real" in drawn["returns"].numbers["name"]
    assert drawn._repr_html_().count("data:image/png") == len(drawn)  # as a notebook shows them
    assert "Returns are under the condition Blind." in str(paper_table(experiment, toy_home, names=names))
    written = methods(experiment, toy_home, names=names).markdown
    assert "played under Blind (zeroed labels). The returns that we report are under Blind." in written

    compared = comparison_plots(compare(experiment, TOY, home=toy_home))["returns"]
    assert {"toy (1): ppo under zeroed", "toy (2): ppo"} <= set(compared.numbers["name"])


@pytest.mark.parametrize("width", ["241", "wide", "0", "nan", "3ft"])
def test_a_bad_width_is_refused(cli, width):
    reply = cli("plots", TOY, "--width", width)
    assert (reply.status, "as in 3.25in" in reply.err) == (2, True)


@pytest.mark.needs("tex")
def test_the_manuals_table_figure_and_methods_typeset_on_one_page(smoke_run, cli, tmp_path):
    """The `smoke` preset has Craftax, a model from the hub, and all six default arms."""
    section = (ROOT / "docs/how-to/publishing.md").read_text().partition("## One page")[2]
    commands, document = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    for command in commands.splitlines():
        if command.startswith("craftline "):
            assert cli(*shlex.split(command.replace("study.yaml", "smoke"))[1:], "--home", smoke_run[0]).status == 0
    (tmp_path / "paper.tex").write_text(document)

    pdflatex = ["pdflatex", "-halt-on-error", "paper"]
    for command in (pdflatex, ["bibtex", "paper"], pdflatex, pdflatex):
        log = subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, text=True).stdout
    assert "(1 page," in log
    assert "Overfull" not in log
    assert "undefined" not in log

    typeset = "".join(subprocess.check_output(["pdftotext", "-raw", "paper.pdf", "-"], text=True).split())
    revision = Artifact.open(smoke_run[1]["hidden_stats", None]).manifest.settings["labeller"]["revision"]
    in_table = ["Ours−control", "Verdict:"]
    in_figure = ["95%interval", "oneseed"]
    in_methods = [MODEL, revision, "critic=monte_carlo", "Craftax1.6.1", "MichaelMatthews", "XueBinPeng"]
    assert [text for text in (*in_table, *in_figure, *in_methods) if text not in typeset] == []
