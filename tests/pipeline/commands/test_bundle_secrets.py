import gzip
import io
import shutil
import zipfile

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

from pipeline.commands.bundles import secrets
from resources.errors import BadInput
from tests.helpers import TOY, build

SECRET = 'only-<in>-"my"-shell'
SMALL = ["awr.arms=[real]", "awr.seeds=[0]", "probes.enabled=false", "evaluation.video=none"]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)


@pytest.fixture(scope="module")
def trajectories(tmp_path_factory):
    home = tmp_path_factory.mktemp("trajectories")
    build(home, *SMALL, until="returns")
    return home


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "files", "named"),
    [
        (
            "labeller.template=a.jinja",
            {"a.jinja": "{% include 'b.txt' %}{{ scene }}", "b.txt": SECRET},
            "b.txt, line 1",
        ),
        ("labeller.model=./model", {"model/config.json": "{}", "model/login": SECRET}, "login, line 1"),
        ("labeller.model=./model", {"model/config.json": "{}", f"model/{SECRET}": ""}, "name"),
        (f"labeller.revision=at-{SECRET}", {}, "craftline config"),
        (
            "labeller.template=words:prompt",
            {"words.py": "import os\ndef prompt(scene):\n    return scene + os.environ['HF_TOKEN']"},
            "prompts.parquet",
        ),
    ],
    ids=["included template", "model's folder", "file's name", "setting", "stored prompts"],
)
def test_packing_stops_at_a_secret_and_leaves_nothing(cli, trajectories, tmp_path, setting, files, named):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    build(shutil.copytree(trajectories, tmp_path / ".craftline"), *SMALL, setting)
    (tmp_path / "out").mkdir()
    reply = cli("bundle", TOY, *(f"--set={override}" for override in [*SMALL, setting]), "-o", "out/toy.zip")
    assert reply.status == 2
    assert named in reply.err
    assert "HF_TOKEN" in reply.err
    assert SECRET not in reply.err
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(("value", "named"), [("code_version", "manifest.json"), ("<h2>Lineage", "index.html")])
def test_manifests_and_the_report_are_checked(cli, toy_run, monkeypatch, value, named):
    monkeypatch.setenv("HF_TOKEN", value)  # which only those files hold
    reply = cli("bundle", TOY, "--home", toy_run[0])
    assert (reply.status, named in reply.err) == (2, True), reply.err


def zipped(text):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.pkl", text * 9)
    return data.getvalue()


def as_table(value):
    data = io.BytesIO()
    pl.DataFrame({"step": [0], "text": [value]}).write_parquet(data)
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("windows.jinja", SECRET.encode("utf-16")),
        ("a.json", rb'"only-<in>-\"my\"-shell"'),
        ("a.html", b"only-&lt;in&gt;-&#34;my&#34;-shell"),
        ("link.txt", b"only-%3Cin%3E-%22my%22-shell"),
        ("model.safetensors", safetensors.numpy.save({"a": np.ones(9)}, {"login": "hf_" + "aB3" * 11})),
        ("training_args.bin", zipped(SECRET)),
        ("log.gz", gzip.compress(SECRET.encode() * 9)),
        ("nested.parquet", as_table([{"said": SECRET * 9}])),
        ("large.bin", bytes((1 << 22) - 5) + SECRET.encode()),
        ("config.json", b'{"endpoint": "https://host/v1?api_key=abcdef123456"}'),
        ("player.txt", b"players-own-key"),
        ("proxy.txt", b"proxy-password"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_secret_is_found_however_its_file_spells_it(tmp_path, monkeypatch, name, data):
    monkeypatch.setenv("CRAFTLINE_PLAYER_KEY", "players-own-key\n")
    monkeypatch.setenv("SOME_SERVER", "http://me:proxy-password@127.0.0.1")
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BadInput, match="nothing was packed"):
        secrets.SecretScanner().check_file(tmp_path / name, name)


@pytest.mark.parametrize(
    "data",
    [
        np.random.default_rng(0).bytes(20_000_000),
        b'client = OpenAI(api_key="your-api-key-here")\n-H "Authorization: Bearer YOUR_ACCESS_TOKEN"',
        b'url = f"https://{user}:{password}@host/?token={token}"\nurl = "https://$USER:$PASSWORD@host"',
        b'<img src="data:image/png;base64,aa+AKIAx9Qm2Lw7Zp4Rt8Yv1Bn6Cd3/AIzaB7x9Qm2Lw7Zp4Rt8Yv+">',
    ],
    ids=["weights", "a model's card", "placeholders", "a figure"],
)
def test_what_only_looks_like_a_secret_is_packed(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert secrets.SecretScanner().check_file(tmp_path / "file", "file") is None
