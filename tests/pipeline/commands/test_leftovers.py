"""What Macs, Windows, editors and NFS leave in folders changes nothing."""

import json
import shutil
import zipfile

import pytest

from pipeline.web.label_server.addresses import using_server
from resources.errors import BadInput
from resources.home.inbox import Inbox
from resources.home.layout import Home
from resources.models.chat_model import ReplyStore
from resources.models.revisions import ModelResolver
from resources.store.manifest import list_files
from tests.helpers import TOY

APPLE_DOUBLE = b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \x00\x02"


def litter(root):
    for path in list(root.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(APPLE_DOUBLE)
    for folder in [root, *filter(lambda path: path.is_dir(), root.rglob("*"))]:
        for name in (".DS_Store", "Thumbs.db", "desktop.ini", ".nfs00000000012a", ".notes.swp", "notes~", "#notes#"):
            (folder / name).write_bytes(APPLE_DOUBLE)
        for name in ("@eaDir", "__MACOSX", ".ipynb_checkpoints"):
            (folder / name).mkdir()
            (folder / name / "toy-checkpoint.json").write_bytes(APPLE_DOUBLE)


def test_a_littered_home_answers_as_a_clean_one(cli, toy_home, caplog):
    for folder in ("set-aside/report", "checkpoints/report", "imports"):
        (toy_home / folder).mkdir(parents=True, exist_ok=True)
    commands = [["gc"], ["verify"], ["status", TOY], ["results"], ["gc", "--delete"]]
    clean = [cli(*command, "--home", toy_home, "--json") for command in commands]
    litter(toy_home)
    littered = [cli(*command, "--home", toy_home, "--json") for command in commands]
    assert [(reply.status, reply.out) for reply in littered] == [(0, reply.out) for reply in clean]
    assert caplog.messages == []


def test_no_leftover_is_taken_for_a_record(tmp_path):
    home = Home(tmp_path)
    for folder in ("imports", "servers", "replies", "waiting/asker", "checkpoints/report", "store/report"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "._study.json").write_bytes(APPLE_DOUBLE)
    litter(tmp_path)
    assert home.imports() == []
    assert home.store.steps_under_way("report") == []
    assert home.store.fingerprints("report") == set()
    assert Inbox(tmp_path).waiting() == {}
    assert ReplyStore(tmp_path / "replies").is_empty
    with pytest.raises(BadInput, match="Start it with"), using_server(home, "study"):
        pass


def test_leftovers_change_neither_a_models_revision_nor_an_artifacts_files(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"hidden_size": 4, "num_hidden_layers": 1}))
    (folder / "model.safetensors").touch()
    (folder / ".gitattributes").touch()

    def revision():
        return ModelResolver(Home(tmp_path).models, online=False).resolve(str(folder), None).revision

    clean = revision()
    litter(folder)
    assert revision() == clean
    assert list(list_files(folder)) == [".gitattributes", "config.json", "model.safetensors"]


def test_a_bundle_that_a_mac_unzipped_and_zipped_again_is_imported(cli, toy_run, tmp_path):
    assert cli("bundle", TOY, "--home", toy_run[0]).status == 0
    with zipfile.ZipFile("toy.zip") as archive:
        archive.extractall("unzipped")
    litter(tmp_path / "unzipped")
    reply = cli("import", shutil.make_archive("again", "zip", "unzipped"))
    assert reply.status == 0, reply.err
    assert not list((tmp_path / ".craftline").rglob(".DS_Store"))
