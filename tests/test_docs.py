"""The docs can't drift from the code."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import click
import pytest
import yaml
from markdown import markdown

from ops.envs.craftax.wordings import read_wordings
from ops.studies.skills.library import read_library
from pipeline import load_experiment
from pipeline.cli import craftline
from pipeline.commands.settings_reference import settings_reference
from pipeline.experiments import PRESETS
from resources.store.artifact import Artifact
from tests.chat import chat_endpoint
from tests.helpers import ROOT, TOY, build, names_in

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
        load_experiment(source if source in PRESETS else "smoke", context.params["call"].overrides)
        used.add(name)
    assert used == set(craftline.commands)


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_manual_lead_to_a_page_and_a_heading(name):
    """MkDocs checks those inside it, in `make lint`."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / name).read_text()):
        assert (page := ROOT / (target or name)).is_file()
        assert not anchor or f'id="{anchor}"' in markdown(page.read_text(), extensions=["toc"]), f"{target}#{anchor}"


def test_the_changelog_opens_with_this_version_and_each_earlier_one_has_a_stored_home():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    sections = re.findall(r"^## (\d+)\.(\d+)\.(\d+) \((.*)\)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    versions = [tuple(map(int, section[:3])) for section in sections]
    assert versions[0] == tuple(map(int, version.split(".")))
    assert versions == sorted(set(versions), reverse=True)
    homes = (ROOT / "tests/reliability/releases").glob("*/home.zip")
    assert {section[3] for section in sections[1:]} == {f"commit {home.parent.name}" for home in homes}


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
        ("how-to/models.md", "study"),
        ("how-to/games.md", "study"),
        ("how-to/ablations.md", "study"),
        ("how-to/learners.md", "study"),
    ],
)
def test_the_example_experiment_loads(tmp_path, page, name):
    (path := tmp_path / "study.yaml").write_text(blocks(DOCS / page, "yaml")[0])
    assert load_experiment(path).name == name


@pytest.mark.slow
def test_the_examples_of_extending_run_to_a_report(tmp_path):
    page = DOCS / "how-to/extending.md"
    (tmp_path / "mine.py").write_text("\n".join(blocks(page, "python")))
    (tmp_path / "study.yaml").write_text(blocks(page, "yaml")[0])
    assert build(tmp_path / "home", source=tmp_path / "study.yaml")["report"].read_json("summary.json")["arms"]


@pytest.mark.slow
def test_the_examples_of_steering_run_to_their_reports(tmp_path):
    page = DOCS / "how-to/steering.md"
    behaviours, study, written, cornered = blocks(page, "yaml")
    (tmp_path / "behaviours.yaml").write_text(behaviours)
    (tmp_path / "measures.py").write_text(blocks(page, "python")[0])
    (tmp_path / "study.yaml").write_text(study)
    (tmp_path / "cornered.yaml").write_text(cornered.replace("extends: steering", "extends: study.yaml"))
    (tmp_path / "written.yaml").write_text(written)

    smoke = load_experiment("smoke")  # whose sizes the game is already compiled for
    tiny = [
        f"ppo={smoke.ppo.model_dump_json()}",
        f"dataset={smoke.dataset.model_dump_json()}",
        "awr={arms: [baseline, real], seeds: [0, 1], steps: 40}",
        "evaluation={episodes: 4, max_steps: 20, video: none}",
    ]
    built = build(tmp_path / "home", *tiny, "steering.worlds=4", source=tmp_path / "cornered.yaml")
    summary = built["report"].read_json("summary.json")
    assert summary["steering"]["go_left"]["when_asked"] > 0
    assert list(summary["steering"]) == ["collect_wood", "go_left"]
    assert "cornered" in summary["conditions"]

    with chat_endpoint(lambda body: f"Prediction: {body['seed'] % 2}") as endpoint:
        url = f"execution.writer_url={endpoint.url}"
        built = build(tmp_path / "home", url, "evaluation.video=none", source=tmp_path / "written.yaml")
    assert built["writings[0]"].manifest.summary["distinct_texts"] == 2
    assert {"What comes next" in body["messages"][0]["content"] for body in endpoint.asked} == {True, False}


def test_the_example_wordings_are_read(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(blocks(DOCS / "how-to/instructions.md", "yaml")[0])
    assert read_wordings(path)["place_table"]["test"] == ["Next: a table, please."]


def test_the_example_skill_builds_on_the_shipped_ones(tmp_path):
    (path := tmp_path / "sword.py").write_text(blocks(DOCS / "how-to/skills.md", "python")[0])
    assert read_library(["classic", str(path)])[-1][1].name == "make_wood_sword"


@pytest.fixture
def source(tmp_path):
    """A copy of the four packages, to change as a page says."""
    for package in ("pipeline", "assets", "ops", "resources"):
        shutil.copytree(ROOT / package, tmp_path / package)
    return tmp_path


def replace_in(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def run_copy(source, *arguments):
    done = subprocess.run([sys.executable, "-m", "pipeline", *arguments], cwd=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_new_arm_takes_one_file_and_a_new_asset_two(source):
    [arm] = blocks(DOCS / "how-to/add-an-arm.md", "python")
    replace_in(source / "ops/policies/arms.py", "_ARMS = (\n", f"_ARMS = (\n{arm.strip()},")
    section = (DOCS / "how-to/extending.md").read_text().partition("## An asset")[2]
    op, kind = map(textwrap.dedent, re.findall(r"```python\n(.*?) *```", section, re.DOTALL))
    (source / "ops/data/lengths.py").write_text(op)
    replace_in(source / "assets/main/graph.py", "_ASSETS = (\n", f"_ASSETS = (\n{kind.strip()},")
    arms = yaml.safe_load(blocks(DOCS / "how-to/add-an-arm.md", "yaml")[0])["awr"]["arms"]

    run = json.loads(run_copy(source, "run", TOY, f"--set=awr={{arms: {arms}, seeds: [0]}}", "--json"))
    assert list(Artifact.open(run["report"]).read_json("summary.json")["arms"]) == arms
    assert {"lengths[0]", "lengths[1]", "awr_policy[real_bc/0]"} <= names_in(run, "built")


@pytest.mark.slow
def test_a_new_study_takes_its_own_files_and_the_registry(source):
    page = DOCS / "how-to/add-a-study.md"
    (source / "ops/studies/constant").mkdir()
    for block in (*blocks(page, "python"), *blocks(page, "jinja")):
        (source / block.split()[1]).write_text(block)
    replace_in(source / "assets/registry.py", "import clip,", "import clip, constant,")
    replace_in(source / "assets/registry.py", "preferences.STUDY", "preferences.STUDY, constant.STUDY")
    (source / "study.yaml").write_text(blocks(page, "yaml")[0])

    printed = run_copy(source, "run", "study.yaml")
    assert re.search(r"3 built.*action +mean return\n0 +-?\d.*\n2 +-?\d", printed, re.DOTALL)
    assert "Action 2 earns" in Path(printed.partition("Report: ")[2].strip()).read_text()
