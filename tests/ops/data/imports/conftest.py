import pytest


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The folder that Minari keeps its datasets in."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"
