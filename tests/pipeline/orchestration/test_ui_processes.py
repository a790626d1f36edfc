import psutil
import pytest

from benchmarks.ui import launch_backfill, running_ui, wait_for_backfill
from resources.runtime.processes import has_died, this_process
from tests.helpers import TOY, eventually
from tests.proxy import behind_a_proxy


@pytest.mark.slow
def test_the_ui_builds_with_a_long_tmpdir_and_a_proxy_and_leaves_no_process_when_killed(tmp_path, monkeypatch):
    folder = tmp_path / ("long" * 23)
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    variables = ("http_proxy", "https_proxy", "all_proxy")
    with behind_a_proxy(monkeypatch, variables) as proxy, running_ui(TOY, tmp_path / "home", cwd=tmp_path) as links:
        backfill = launch_backfill(links["dagster"], ["ppo_policy"])
        assert wait_for_backfill(links["dagster"], backfill, seconds=240)["status"] == "COMPLETED_SUCCESS"
        [ui] = [child for child in psutil.Process().children() if f"--home={tmp_path / 'home'}" in child.cmdline()]
        started = ui.children(recursive=True)
        ui.kill()
        host = this_process().partition("@")[2]
        try:
            eventually(lambda: all(has_died(f"{process.pid}@{host}") for process in started), 40)
        finally:
            for process in filter(psutil.Process.is_running, started):
                process.kill()
    assert proxy.seen == []
