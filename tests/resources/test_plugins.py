import sys

import pytest

from resources import plugins
from resources.errors import BadInput
from resources.files import sha256_of_files


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def load(reference):
        anchored = plugins.anchor(reference, tmp_path)
        pinned = plugins.pin(anchored, "field")
        return plugins.load(pinned, {pinned: anchored}, "field")

    return load


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_package_is_loaded_afresh_when_any_of_its_files_changes(load, tmp_path, is_installed):
    name = f"kit_{is_installed}"
    (package := tmp_path / ("site" if is_installed else "") / name).mkdir(parents=True)
    sys.path.append(str(tmp_path / "site"))
    (package / "__init__.py").write_text("from .inner import answer")
    for answer in ("old", "newer"):
        (package / "inner.py").write_text(f"answer = {answer!r}")
        assert load(f"{name}:answer") == load(f"{name}.inner:answer") == answer


def test_a_file_edited_after_planning_is_refused(tmp_path):
    (path := tmp_path / "mine.py").write_text("answer = 1")
    pinned = plugins.pin(f"{path}:answer", "field")
    path.write_text("answer = 2")
    with pytest.raises(BadInput, match="has been edited"):
        plugins.load(pinned, {pinned: f"{path}:answer"}, "field")


def test_an_error_in_a_module_is_reported_as_bad_input(load, tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")
    with pytest.raises(BadInput, match="ZeroDivisionError"):
        load("broken:anything")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("main", "helper", "others"),
    [
        ("from wording import WORD\ndef say(): return WORD", "wording.py", {}),
        ("def say():\n    import wording\n    return wording.WORD", "wording.py", {}),
        ("from between import WORD\ndef say(): return WORD", "wording.py", {"between.py": "from wording import *"}),
        ("from loose.deep import wording\ndef say(): return wording.WORD", "loose/deep/wording.py", {}),
        ("import lab\ndef say(): return lab.WORD", "lab/inner.py", {"lab/__init__.py": "from .inner import WORD"}),
    ],
    ids=["direct", "in a function", "through another", "in a folder that is no package", "relative"],
)
def test_a_module_counts_with_those_of_the_users_that_it_imports(load, tmp_path, main, helper, others):
    write(tmp_path, {"mine.py": main, **others})
    pins = []
    for word in ("old", "new"):  # of one length and within a second, which Python's own cache can't tell apart
        write(tmp_path, {helper: f"WORD = {word!r}"})
        assert load("mine:say")() == word
        pins.append(plugins.pin(f"{tmp_path}/mine.py:say", "field"))
    write(tmp_path, {"unrelated.py": "x = 1"})
    assert pins[0] != pins[1] == plugins.pin(f"{tmp_path}/mine.py:say", "field")


def test_libraries_and_craftline_itself_do_not_count(tmp_path):
    write(tmp_path, {"mine.py": "import json, yaml, numpy.linalg, absent\nfrom ops.envs import environment"})
    assert (
        plugins.pin(f"{tmp_path}/mine.py:x", "") == f"mine:x@{sha256_of_files(tmp_path, [tmp_path / 'mine.py'])[:16]}"
    )


def test_two_experiments_each_get_their_own_helper_of_one_name(load, tmp_path):
    for name in "ab":
        main = "import wording\ndef say():\n    from wording import WORD\n    return wording.WORD + WORD"
        write(tmp_path / name, {"mine.py": main, "wording.py": f"WORD = {name!r}"})
    assert [load(f"{name}/mine.py:say")() for name in "aba"] == ["aa", "bb", "aa"]


@pytest.mark.parametrize("place", ["prompts/lib", ".", "common"])
def test_a_helper_in_a_nearby_folder_that_a_script_adds_to_the_path_counts(load, tmp_path, place):
    main = f"import sys\nsys.path.insert(0, {str(tmp_path / place)!r})\nfrom far_wording import WORD"
    write(tmp_path, {"prompts/mine.py": main})
    for word in ("old", "new"):
        write(tmp_path, {f"{place}/far_wording.py": f"WORD = {word!r}"})
        pinned = plugins.pin(reference := f"{tmp_path}/prompts/mine.py:WORD", "")
        assert [plugins.load(pinned, {pinned: reference}, "") for _ in range(2)] == [word, word]


def test_a_file_keeps_its_whole_name(tmp_path):
    write(tmp_path, {"prompt_v1.2.py": "x = 1"})
    assert plugins.pin(f"{tmp_path}/prompt_v1.2.py:x", "").startswith("prompt_v1.2:x@")
