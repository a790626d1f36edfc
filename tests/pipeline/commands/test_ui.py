import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.helpers import ROOT
from tests.pipeline.browser import open_page


@pytest.mark.slow
def test_the_report_renders_without_errors_or_requests(toy_run):
    with open_page() as page:
        problems = []
        page.on("pageerror", problems.append)
        page.on("requestfailed", problems.append)
        page.goto((toy_run[1].report / "index.html").as_uri())
        expect(page.locator(".verdict strong")).to_have_text(toy_run[1].summary["verdict"].capitalize())
        expect(page.locator("#returns tr")).to_have_count(1 + 4 + 2)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert problems == []


@pytest.mark.slow
def test_the_workspace_file_loads(tmp_path):
    command = [Path(sys.executable).with_name("dagster"), "definitions", "validate", "-w", ROOT / "workspace.yaml"]
    environment = os.environ | {"CRAFTLINE_HOME": str(tmp_path), "DAGSTER_HOME": str(tmp_path)}
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_busy_port_is_refused(cli):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        reply = cli("ui", "smoke", "--port", ours.getsockname()[1])
    assert reply.status == 2
    assert "Choose another with --port" in reply.err
