import json
import shutil

import pytest
from huggingface_hub import HfApi

from resources.errors import BadInput
from resources.home.layout import Record
from resources.models.revisions import ModelResolver, hub_options
from tests.helpers import MODEL


@pytest.fixture
def record(tmp_path):
    return Record(tmp_path / "models.json")


def cut_off_the_hub(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(HfApi, "model_info", refuse)


def test_a_name_resolves_to_a_commit_and_the_models_sizes(record):
    model = ModelResolver(record, online=True).resolve(MODEL, None)
    assert (len(model.revision), model.width, model.layers) == (40, 576, 30)


def test_a_moved_branch_is_seen_online_and_not_offline(record):
    record.update({f"{MODEL}@main": {"revision": "0" * 40, "width": 576, "layers": 30}})
    assert ModelResolver(record, online=False).resolve(MODEL, None).revision == "0" * 40
    assert ModelResolver(record, online=True).resolve(MODEL, None).revision != "0" * 40


def test_without_the_hub_a_known_model_works_and_an_unknown_one_is_refused(record, monkeypatch):
    cut_off_the_hub(monkeypatch)
    record.update({"some/model@main": {"revision": "1" * 40, "width": 8, "layers": 2}})
    assert ModelResolver(record, online=True).resolve("some/model", None).revision == "1" * 40
    assert ModelResolver(record, online=False).resolve("other/model", None) is None
    with pytest.raises(BadInput, match="can't get other/model"):
        ModelResolver(record, online=True).resolve("other/model", None)


def test_a_folder_counts_by_its_weights_not_its_path(record, save_tiny_model, tmp_path):
    def revision(folder):
        resolver = ModelResolver(record, online=False)
        resolved = resolver.resolve(str(folder), None)
        record.update(resolver.learned)
        return resolved.revision

    folder = save_tiny_model()
    first = revision(folder)
    assert revision(shutil.copytree(folder, tmp_path / "copy")) == first
    assert revision(save_tiny_model(seed=1)) != first


def test_with_no_network_a_cached_model_is_loaded_without_asking_the_hub_again(record, monkeypatch):
    revision = ModelResolver(record, online=True).resolve(MODEL, None).revision
    assert hub_options.__wrapped__(MODEL, revision) == {"revision": revision}
    cut_off_the_hub(monkeypatch)
    assert hub_options.__wrapped__(MODEL, revision) == {"revision": revision, "local_files_only": True}
    assert hub_options.__wrapped__("never/seen", None) == {"revision": None}


@pytest.mark.parametrize("auto_map", [{}, {"auto_map": {"AutoModel": "modeling_x.X"}}], ids=["unused", "used"])
def test_code_that_a_folders_model_runs_counts(record, tmp_path, auto_map):
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 4, "num_hidden_layers": 1} | auto_map))
    (tmp_path / "model.safetensors").touch()
    revisions = set()
    for code in ("SCALE = 1", "SCALE = 10"):
        (tmp_path / "modeling_x.py").write_text(code)
        revisions.add(ModelResolver(record, online=False).resolve(str(tmp_path), None).revision)
    assert len(revisions) == 1 + bool(auto_map)
