import sys

import pytest

from resources import plugins
from resources.errors import BadInput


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
