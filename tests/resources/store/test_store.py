import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from resources.errors import BadInput, Damage
from resources.files import sha256_of_json
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import ArtifactStore, verify
from tests.helpers import flip_a_bit, seal


@pytest.fixture
def store(tmp_path):
    return ArtifactStore(tmp_path)


def publish(store, text, asset="thing", inputs=(), barrier=None):
    with store.staging(asset, "f" * 24) as folder:
        (folder / "data.txt").write_text(text)
        staged = seal(folder, asset, inputs=inputs)
        if barrier:
            barrier.wait()
        return store.publish(staged)


def test_nothing_is_visible_before_publishing_or_after_a_failure(store):
    def fail_midway():
        with store.staging("thing", "f" * 24) as folder:
            seal(folder)
            assert store.find("thing", "f" * 24) is None
            assert store.folders() == []
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert list((store.root / "store" / "thing").iterdir()) == []


def test_of_racing_writers_one_wins_and_all_succeed(store):
    barrier = threading.Barrier(8)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda writer: publish(store, f"writer {writer}", barrier=barrier), range(8)))
    assert len({artifact.read_bytes("data.txt") for artifact in results}) == 1
    assert len(list((store.root / "store" / "thing").iterdir())) == 1


def test_a_dead_writers_staging_is_cleared_and_a_live_ones_is_kept(store):
    abandon = (
        "import os, pathlib, sys; from resources.store.store import ArtifactStore\n"
        "with ArtifactStore(pathlib.Path(sys.argv[1])).staging('thing', 'a'): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", abandon, store.root], check=True)
    [abandoned] = (store.root / "store" / "thing").iterdir()
    with store.staging("thing", "b") as live:
        publish(store, "done")
        assert live.exists()
    assert not abandoned.exists()


def test_a_build_from_old_bytes_is_set_aside_and_lineage_still_finds_it(store):
    old_parent = publish(store, "old", "parent")
    old_child = publish(store, "from old", "child", [old_parent])
    grandchild = publish(store, "leaf", "grandchild", [old_child])
    store.set_aside(old_parent.path)
    new_child = publish(store, "from new", "child", [publish(store, "new", "parent")])

    assert new_child.read_bytes("data.txt") == b"from new"
    texts = [ancestor.artifact.read_bytes("data.txt") for ancestor in lineage(store, [grandchild])]
    assert texts == [b"leaf", b"from old", b"old"]


@pytest.mark.parametrize("file", ["data.txt", "manifest.json"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink(), lambda path: path.write_bytes(b"{")])
def test_damage_is_named_when_read_and_by_verify(store, file, harm):
    path = publish(store, "some data").path / file
    assert verify(store).damaged == []
    harm(path)

    with pytest.raises(Damage) as caught:
        store.find("thing", "f" * 24).read_bytes("data.txt")
    assert caught.value.file == str(path)
    found = verify(store, repair=True)
    assert [damage.file for damage in found.damaged] == [str(path)]
    assert store.folders() == []
    assert found.set_aside[0].is_dir()


def test_a_file_that_changes_after_it_was_verified_is_checked_again(store):
    artifact = publish(store, "some data")
    flip_a_bit(artifact.verified_path("data.txt"))
    with pytest.raises(Damage):
        artifact.verified_path("data.txt")


def test_a_newer_format_is_refused(store):
    path = publish(store, "data").path / "manifest.json"
    content = json.loads(path.read_text()) | {"format": 99}
    del content["checksum"]
    path.write_text(json.dumps(content | {"checksum": sha256_of_json(content)}))
    with pytest.raises(BadInput, match="Upgrade Craftline"):
        Artifact.open(path.parent)
