"""The docs can't drift from the code."""

import re
import shlex

import click
import pytest
from markdown import markdown

from ops.studies.skills.library import read_library
from pipeline import load_experiment
from pipeline.cli import craftline
from pipeline.commands.settings_reference import settings_reference
from pipeline.experiments import PRESETS
from tests.helpers import ROOT, build

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_settings_reference_is_current():
    assert (DOCS / "reference/settings.md").read_text() == settings_reference(), "Run `make docs`."
    assert "| None |" not in settings_reference()


def test_every_command_in_the_docs_parses_and_every_command_is_in_the_docs():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    used = set()
    for _, name, *arguments in (shlex.split(line, comments=True) for line in lines if line.startswith("craftline ")):
        context = craftline.commands[name].make_context(name, arguments, parent=click.Context(craftline))
        source = context.params.get("source")
        load_experiment(source if source in PRESETS else "smoke", context.params.get("overrides"))
        used.add(name)
    assert used == set(craftline.commands)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_to_a_page_and_a_heading(name):
    """MkDocs checks those inside it, in `make lint`."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text()):
        assert (page := ROOT / (target or name)).is_file()
        assert not anchor or f'id="{anchor}"' in markdown(page.read_text(), extensions=["toc"]), f"{target}#{anchor}"


def test_the_index_links_every_page():
    linked = {DOCS / target for target in re.findall(r"\]\(([^)#]+\.md)", (DOCS / "index.md").read_text())}
    assert linked == set(DOCS.glob("*/*.md"))


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("how-to/agents.md", "study"),
        ("how-to/playing.md", "study"),
        ("how-to/skills.md", "study"),
        ("start/tutorial.md", "layers"),
        ("how-to/clip.md", "study"),
        ("how-to/preferences.md", "study"),
        ("how-to/experiments.md", "my-study"),
        ("how-to/cluster.md", "night-study"),
        ("how-to/comparing.md", "betas"),
    ],
)
def test_the_example_experiment_loads(tmp_path, page, name):
    (path := tmp_path / "study.yaml").write_text(blocks(DOCS / page, "yaml")[0])
    assert load_experiment(path).name == name


def test_the_examples_of_extending_run_to_a_report(tmp_path):
    page = DOCS / "how-to/extending.md"
    (tmp_path / "mine.py").write_text("\n".join(blocks(page, "python")))
    (tmp_path / "study.yaml").write_text(blocks(page, "yaml")[0])
    assert build(tmp_path / "home", source=tmp_path / "study.yaml")["report"].read_json("summary.json")["arms"]


def test_the_example_skill_builds_on_the_shipped_ones(tmp_path):
    (path := tmp_path / "sword.py").write_text(blocks(DOCS / "how-to/skills.md", "python")[0])
    assert read_library(["classic", str(path)])[-1][1].name == "make_wood_sword"
