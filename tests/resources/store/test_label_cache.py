import hashlib
import shutil
import subprocess
import sys

import pytest

from resources.store.label_cache import FOLDERS, MOST_FILES, LabelCache
from tests.helpers import flip_a_bit


def key(number, folder=""):
    return folder + hashlib.sha256(str(number).encode()).hexdigest()[len(folder) :]


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.write_bytes(b"")])
def test_a_damaged_entry_is_a_miss(tmp_path, harm):
    cache = LabelCache(tmp_path, 10**9)
    cache.put(key(1), b"a label" * 9)
    assert (cache.get(key(1)), cache.get(key(2))) == (b"a label" * 9, None)
    harm(next(tmp_path.glob("*/*.values")))
    assert cache.get(key(1)) is None
    cache.put(key(1), b"again")
    assert cache.get(key(1)) == b"again"


def test_the_cache_keeps_near_its_limit_and_keeps_what_is_used(tmp_path):
    cache, largest = LabelCache(tmp_path, FOLDERS * 100 * 4096), 0  # 100 entries in each folder
    for number in range(1000):
        cache.put(key(number, "ab"), bytes(4000))
        assert cache.get(key(0, "ab")) is not None
        largest = max(largest, sum(path.stat().st_size for path in tmp_path.glob("*/*")))
    assert 87 <= largest / 4096 <= 100
    assert cache.get(key(999, "ab")) is not None
    assert cache.get(key(1, "ab")) is None


def test_workers_that_write_read_and_sweep_at_once_never_get_a_wrong_entry(tmp_path):
    work = """
import hashlib, pathlib, random, sys
from resources.store.label_cache import LabelCache
cache, hits = LabelCache(pathlib.Path(sys.argv[1]), 64 * 20 * 4096), 0
for number in random.Random(sys.argv[2]).choices(range(40), k=1500):
    key = "ab" + hashlib.sha256(bytes([number])).hexdigest()[2:]
    if (value := cache.get(key)) is None:
        cache.put(key, bytes([number]) * 3000)
    else:
        assert value == bytes([number]) * 3000
        hits += 1
assert hits > 100
"""
    workers = [
        subprocess.Popen([sys.executable, "-c", work, tmp_path, str(n)], stderr=subprocess.PIPE) for n in range(4)
    ]
    assert [(worker.communicate()[1], worker.returncode) for worker in workers] == [(b"", 0)] * 4


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = LabelCache(tmp_path / "file", 10**9)
    for number in range(3):
        cache.put(key(number), b"label")
    assert caplog.text.count("can't be written") == 1


def test_many_labels_take_few_files_and_the_cache_can_be_deleted_while_in_use(tmp_path):
    root = tmp_path / "cache"
    cache = LabelCache(root, 10**9)
    for numbers in (range(3000), range(3000, 7000)):
        for number in numbers:
            cache.put(key(number), b"%d" % number)
        assert [cache.get(key(number)) for number in numbers] == [b"%d" % number for number in numbers]
        assert len(list(root.rglob("*"))) <= MOST_FILES
        shutil.rmtree(root)


def test_the_releases_file_for_each_label_is_packed(tmp_path):
    (tmp_path / "ab").mkdir()
    for old_key in (key(1, "ab"), key(2, "ab")):
        (tmp_path / "ab" / old_key[2:]).write_bytes(hashlib.sha256(f"{old_key}old".encode()).digest()[:16] + b"old")
    assert [LabelCache(tmp_path, 10**9).get(key(number, "ab")) for number in (1, 2, 3)] == [b"old", b"old", None]
    assert not (tmp_path / "ab").exists()
