import json
import shutil
import socket
import zipfile
from pathlib import Path

import pytest
import yaml

from pipeline import load_experiment, load_labeller, materialize
from pipeline.cli import main
from resources.files import sha256_of_json
from resources.store.bundle_file import BundleIndex, pack
from tests.helpers import MODEL, ONE_POLICY, TOY, TOYS, build, names_in
from tests.pipeline.commands.old_files import real_play, save

# Importing it leaves a mark, in a test that asks for one.
GAME = """
import os
from pathlib import Path
from lab.toys import HashLabeller, Signs

if mark := os.environ.get("MARK"):
    Path(mark).touch()
"""
STUDY = f"""
extends: {TOY}
env: {{name: "game:Signs"}}
labeller: {{backend: "game:HashLabeller", template: words/prompt.jinja}}
awr: {{arms: [baseline, real], seeds: [0]}}
evaluation: {{conditions: [zeroed], video: none}}
execution: {{server_url: "http://private.invalid"}}
"""


def write_lab(folder):
    files = {
        "game.py": GAME,
        "study.yaml": STUDY,
        "lab/__init__.py": "",
        "lab/toys.py": TOYS.read_text(),
        ".env": "A=b",
    }
    files |= {"words/prompt.jinja": "{% include 'rules.jinja' %} {{ scene }}", "words/rules.jinja": "Read the sign."}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "study.yaml"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Its author's files and home are gone."""
    lab, path = tmp_path_factory.mktemp("author"), tmp_path_factory.mktemp("sent") / "study.zip"
    build(lab / "home", source=write_lab(lab / "before a move"))
    (lab / "manifest.json").write_text("Of something else.")
    study = write_lab(lab)
    assert main(["bundle", str(study), "--home", str(lab / "home"), "-o", str(path)]) == 0
    shutil.rmtree(lab)
    return path


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def forged(path, files):
    """With an index that agrees."""
    index, sources = BundleIndex(**json.loads(files.pop("bundle.json"))), {}
    for number, (name, data) in enumerate(files.items()):
        (sources.setdefault(name, path.with_name(f"{number}.part"))).write_bytes(data)
    pack(index, sources, path)
    return zipped(path, {"bundle.json": members(path)["bundle.json"]} | files)


@pytest.mark.slow
def test_in_an_empty_home_it_verifies_is_fresh_and_is_kept_and_none_of_its_code_has_run(
    bundle, cli, tmp_path, monkeypatch
):
    mark = tmp_path / "it ran"
    monkeypatch.setenv("MARK", str(mark))
    found = cli("import", bundle, "--json").json
    status = cli("status", found["experiment"], "--json").json
    assert len(names_in(status, "fresh")) == len(status["assets"]) == found["added"]
    assert cli("verify", "--json").json == {"checked": found["added"], "damaged": [], "set_aside": []}
    assert cli("gc", "--json").json["garbage"] == []
    assert {row["experiment"] for row in cli("results", "--json").json} == {"study"}
    assert cli("import", bundle, "--json").json == found | {"added": 0}
    assert not mark.exists()

    result = materialize(load_experiment(found["experiment"], {"awr.seeds": [0, 1]}))
    assert {state.asset for state in result.assets if state.state == "built"} == {
        *("awr_policy", "evaluation", "evaluation_condition", "report")
    }
    assert load_labeller(result.path("awr_policy", "real/0")).prompt([0, 1, 0, 0]) == "Read the sign. Sign 1 at step 0."
    assert mark.exists()


def test_it_holds_the_users_modules_and_nothing_of_their_machine(bundle):
    files = members(bundle)
    assert {name for name in files if not name.startswith("store/")} == {
        *("bundle.json", "experiment.yaml", "files/game.py", "files/lab/__init__.py", "files/lab/toys.py"),
        *("files/prompt.jinja", "files/rules.jinja"),
    }
    assert len(files["experiment.yaml"].splitlines()) < 25
    for private in (str(bundle.parents[1]), "private.invalid", f'"{socket.gethostname()}"'):
        assert [name for name, data in files.items() if private.encode() in data] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ['API_KEY = "correct-horse-battery"', "# hf_" + "aB3" * 11, 'URL = "redis://:pw@db"', "# in-my-shell"]
)
def test_a_module_with_a_secret_is_not_packed(cli, toy_run, tmp_path, monkeypatch, line):
    monkeypatch.setenv("CRAFTLINE_TOKEN", "in-my-shell")
    (tmp_path / "words.py").write_text(f"def prompt(scene):\n    return scene\n{line}\n")
    settings = [*ONE_POLICY, "labeller.template=words:prompt"]
    home = shutil.copytree(toy_run[0], tmp_path / ".craftline")  # which has PPO and the dataset already
    build(home, *settings)
    reply = cli("bundle", TOY, *(f"--set={override}" for override in settings))
    assert (reply.status, "words.py, line 3, seems to hold a key" in reply.err, line in reply.err) == (2, True, False)
    assert {path.name for path in tmp_path.iterdir()} <= {".craftline", "words.py", "__pycache__"}


def with_manifest(files, /, **changes):
    name = next(name for name in files if name.startswith("store/ppo_policy") and name.endswith("manifest.json"))
    content = {key: value for key, value in json.loads(files[name]).items() if key != "checksum"} | changes
    return files | {name: json.dumps(content | {"checksum": sha256_of_json(content)}).encode()}


def with_line(files, line):
    return files | {"experiment.yaml": files["experiment.yaml"] + f"{line}\n".encode()}


@pytest.mark.parametrize(
    ("write", "spoil", "words"),
    [
        (
            zipped,
            lambda files: files | {"files/game.py": files["files/game.py"].swapcase()},
            "does not match its checksum",
        ),
        (zipped, lambda files: dict(list(files.items())[:-1]), "not those that it lists"),
        (zipped, lambda files: files | {"files/more.py": b""}, "not those that it lists"),
        (zipped, lambda files: files | {"bundle.json": b"[]"}, "bundle.json can't be read"),
        (zipped, lambda files: {"data.npz": b""}, "unzip it"),
        (zipped, lambda files: files | {"files/../../../out.txt": b""}, "leaves it"),
        (zipped, lambda files: files | {"/out.txt": b""}, "leaves it"),
        (forged, lambda files: with_manifest(files, files={"../../x": {"size": 0, "sha256": ""}}), "leaves it"),
        (forged, lambda files: with_manifest(files, locations={"game": "/elsewhere/game.py:Signs"}), "leaves it"),
        (forged, lambda files: files | {"files/rules.jinja": f"{{% include '{TOY}' %}}".encode()}, "leaves it"),
        (forged, lambda files: with_line(files, "sweep: {awr.learner: ['../absent.py:A']}"), "leaves it"),
        (forged, lambda files: with_manifest(files, digest="0"), "is not what its manifest says"),
        (forged, lambda files: with_line(files, "execution: {trust_remote_code: true}"), "which no bundle does"),
        (
            forged,
            lambda files: with_line(files, "sweep: {variants: {a: {execution.workers: 2}}}"),
            "which no bundle does",
        ),
        (forged, lambda files: with_line(files, f"sweep: {{awr.learner: ['{TOYS}:Signs']}}"), "leaves it"),
    ],
)
def test_a_damaged_or_escaping_bundle_is_refused_whole(bundle, cli, tmp_path, write, spoil, words):
    reply = cli("import", write(tmp_path / "bad.zip", spoil(members(bundle))))
    assert (reply.status, words in reply.err) == (2, True), reply.err
    assert list((tmp_path / ".craftline").iterdir()) == []


@pytest.mark.parametrize("share", [0, 0.3, 0.999])
def test_so_is_one_that_was_cut_short(bundle, cli, tmp_path, share):
    data = bundle.read_bytes()
    (tmp_path / "cut.zip").write_bytes(data[: int(share * len(data))])
    assert "is damaged" in cli("import", "cut.zip").err


def test_it_displaces_nothing_that_the_home_has(bundle, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "drift")
    built = build(tmp_path / ".craftline", source=write_lab(tmp_path / "lab"), until="hidden_states")
    assert "its own build of hidden_states" in cli("import", bundle).err
    assert sorted((tmp_path / ".craftline/store").glob("*/*")) == sorted(artifact.path for artifact in built.values())


@pytest.mark.slow
def test_an_unfinished_result_is_refused_and_no_file_is_overwritten(toy_home, cli):
    assert "Run `craftline run" in cli("bundle", TOY, "--home", toy_home, "--set=awr.steps=11").err
    assert cli("bundle", TOY, "--home", toy_home).status == 0
    assert "is there already" in cli("bundle", TOY, "--home", toy_home).err


@pytest.mark.slow
def test_a_checkpoint_that_training_started_from_travels_too(cli, toy_run, tmp_path):
    online = "online={arms: [real], total_steps: 16, num_envs: 2, rollout_steps: 8}"
    settings = [*ONE_POLICY, online, f"online.start={toy_run[1].path('awr_policy', 'real/0')}"]
    build(tmp_path / ".craftline", *settings)
    assert cli("bundle", TOY, *(f"--set={override}" for override in settings)).status == 0
    assert not any(str(toy_run[0]).encode() in data for data in members("toy.zip").values())
    found = cli("import", "toy.zip", "--home=other", "--json").json
    assert {row["state"] for row in cli("status", found["experiment"], "--home=other", "--json").json["assets"]} == {
        "fresh"
    }
    assert all(row["path"] for row in cli("lineage", *found["reports"], "--json").json["artifacts"])


@pytest.mark.slow
def test_a_sweep_travels_whole(cli):
    sweep = "sweep={seed: [0, 1], variants: {usual: {}, quick: {labeller.every: 2, awr.steps: 5}}}"
    settings = [TOY, *(f"--set={override}" for override in (*ONE_POLICY, "probes.enabled=false", sweep))]
    assert cli("run", *settings).status == cli("bundle", *settings).status == 0
    found = cli("import", "toy.zip", "--home=other", "--json").json
    theirs, ours = (
        cli("status", *arguments, "--json").json for arguments in ([found["experiment"], "--home=other"], settings)
    )
    assert {row["state"] for row in theirs["assets"]} == {"fresh"}
    assert (theirs["pooled"], list(theirs["variants"])) == (ours["pooled"], list(ours["variants"]))


@pytest.mark.slow
def test_a_models_revision_is_pinned_and_the_other_home_needs_no_hub(smoke_run, cli, tmp_path, monkeypatch):
    assert cli("bundle", "smoke", "--home", smoke_run[0]).status == 0
    monkeypatch.setattr("resources.models.revisions.snapshots_for", lambda *_: [])  # nothing is downloaded
    monkeypatch.setattr("resources.models.revisions.downloaded_file", lambda *_: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    experiment = cli("import", "smoke.zip", "--json").json["experiment"]
    labeller = json.loads(Path(smoke_run[1]["hidden_stats", None], "manifest.json").read_text())["settings"]["labeller"]
    assert yaml.safe_load(Path(experiment).read_text())["labeller"]["revision"] == labeller["revision"]
    assert labeller["model"] == MODEL
    assert {row["state"] for row in cli("status", experiment, "--json").json["assets"]} == {"fresh"}


@pytest.mark.slow
def test_imported_data_travels_without_its_paths(cli, tmp_path):
    cli("import", save(tmp_path / "old", real_play(), [0, 1]), "--name=old")
    settings = ["dataset={imported: old, labelled: false}", "awr={arms: [bc], seeds: [0]}", "evaluation.video=none"]
    build(tmp_path / ".craftline", *settings, source="smoke")
    assert cli("bundle", "smoke", *(f"--set={override}" for override in settings)).status == 0
    assert not any(str(tmp_path).encode() in data for data in members("smoke.zip").values())
    experiment = cli("import", "smoke.zip", "--home=other", "--json").json["experiment"]
    assert {row["state"] for row in cli("status", experiment, "--home=other", "--json").json["assets"]} == {"fresh"}
