"""A model that one machine has downloaded can be loaded with no network, by Hugging Face's real client."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from resources.errors import BadInput
from resources.home.layout import Record
from resources.models.revisions import ModelResolver, hub_options

MODEL = "lab/model"
FIRST, SECOND = "1" * 40, "2" * 40
FILES = {
    "config.json": b'{"hidden_size": 4, "num_hidden_layers": 1}',
    "model.safetensors": b"weights",
    "1_Pooling/config.json": b"{}",
    "tokenizer_config.json": json.dumps({"chat_template": "{{ messages[0].content }}<think>"}).encode(),
}
UNUSED = {"README.md": b"A model.", "pytorch_model.bin": b"other weights"}


class Hub(BaseHTTPRequestHandler):
    """It serves `server.commits`, whose last is `main`, and notes each download."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        route, _, rest = self.path.partition("?")[0].partition(f"/{MODEL}/")
        _, revision, *parts = rest.split("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        files, name = self.server.commits[commit], "/".join(parts)
        if route == "/api/models":
            siblings = [{"rfilename": file} for file in files]
            content = json.dumps({"id": MODEL, "sha": commit, "siblings": siblings}).encode()
        else:
            content = files.get(name, b"")
            if self.command == "GET":
                self.server.downloads.append(name)

        self.send_response(200 if content else 404)
        self.send_header("X-Error-Code", "" if content else "EntryNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.downloads = {FIRST: FILES | UNUSED}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    hub_options.cache_clear()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # the fixture puts it back


def plan(home):
    """Resolve the model as a run does, and return its commit."""
    record = Record(home / "models.json")
    resolver = ModelResolver(record, online=True)
    commit = resolver.resolve(MODEL, None).revision
    record.update(resolver.learned)
    return commit


def load(revision, names=FILES):
    """Get the model's files as its loaders do, and return their content."""
    options = hub_options.__wrapped__(MODEL, revision)
    return {name: Path(hf_hub_download(MODEL, name, **options)).read_bytes() for name in names}


def test_a_new_home_finds_offline_what_a_run_downloaded(hub, tmp_path):
    hub.commits = {SECOND: FILES} | hub.commits
    load(plan(tmp_path / "home"))
    load(SECOND)  # for an experiment that names that commit
    go_offline()
    assert plan(tmp_path / "new home") == FIRST


def test_a_model_that_was_downloaded_by_its_commit_alone_is_found_unless_there_are_several(hub, tmp_path, caplog):
    hub.commits[SECOND] = FILES
    load(FIRST)
    load(SECOND, ["config.json"])
    go_offline()
    assert plan(tmp_path / "home") == FIRST
    assert FIRST in caplog.text

    constants.HF_HUB_OFFLINE = False
    load(SECOND)
    go_offline()
    with pytest.raises(BadInput, match=f"Set labeller.revision to one that is downloaded: {FIRST}, {SECOND}"):
        plan(tmp_path / "new home")


@pytest.mark.parametrize("downloaded_as", ["main", FIRST])
def test_after_a_commit_upstream_a_node_with_no_network_still_has_the_model(hub, tmp_path, downloaded_as):
    load(downloaded_as)
    hub.commits[SECOND] = FILES | UNUSED | {"README.md": b"A better card."}
    hub.downloads.clear()
    assert plan(tmp_path / "home") == SECOND
    assert hub.downloads == []

    go_offline()
    assert load(SECOND) == FILES
    assert plan(tmp_path / "new home") == SECOND


def test_new_weights_are_downloaded_though_their_files_have_new_names(hub, tmp_path):
    load(plan(tmp_path / "home"))
    new_files = {"model-1-of-1.safetensors": b"new", "model.safetensors.index.json": b"[]", "chat_template.jinja": b"."}
    hub.commits[SECOND] = {"config.json": FILES["config.json"]} | new_files | UNUSED
    assert plan(tmp_path / "home") == SECOND
    go_offline()
    assert load(SECOND, new_files) == new_files
    assert not set(UNUSED) & set(hub.downloads)


def test_a_commit_whose_files_do_not_arrive_is_not_moved_to(hub, tmp_path):
    load(plan(tmp_path / "home"))
    hub.commits[SECOND] = FILES | {"model.safetensors": b""}  # listed, but not served
    assert plan(tmp_path / "home") == FIRST
    go_offline()
    assert plan(tmp_path / "new home") == FIRST


def test_planning_downloads_no_weights_and_remembers_how_the_model_thinks(hub, tmp_path):
    record = Record(tmp_path / "models.json")
    resolver = ModelResolver(record, online=True)
    model = resolver.resolve(MODEL, None)
    assert resolver.thinking(MODEL, model, "player.model") == "opened by the template"
    assert sorted(hub.downloads) == ["config.json", "tokenizer_config.json"]

    record.update(resolver.learned)
    constants.HF_HUB_CACHE = str(tmp_path / "another machine")
    assert ModelResolver(record, online=False).thinking(MODEL, model, "player.model") == "opened by the template"
