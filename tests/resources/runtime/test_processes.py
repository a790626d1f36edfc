import gc

import pytest

from resources.runtime.processes import freeze_imports


@pytest.mark.parametrize(("threshold", "freezes"), [(10_000, 1), (700, 0)], ids=["Craftline's", "a user's"])
def test_imports_are_frozen_once_and_only_in_craftlines_own_process(monkeypatch, threshold, freezes):
    calls = []
    monkeypatch.setattr(gc, "get_threshold", lambda: (threshold, 10, 10))
    monkeypatch.setattr(gc, "freeze", lambda: calls.append("freeze"))
    freeze_imports.cache_clear()
    freeze_imports()
    freeze_imports()
    assert len(calls) == freezes
