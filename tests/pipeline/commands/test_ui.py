import os
import re
import socket
import stat
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from pipeline import load_experiment, materialize
from resources.home.layout import Home
from resources.tracking.dagster_instance import open_instance
from tests.helpers import ROOT, TOY
from tests.pipeline.browser import open_page, running_ui

PATIENCE = 180_000  # milliseconds


def assert_guarded(links, folder):
    secret = links["dagster"].partition("token=")[2]
    dagster, mlflow = (links[name].partition("/?")[0] for name in ("dagster", "mlflow"))
    login = {"Authorization": f"Bearer {secret}"}
    for url, body in (
        (f"{dagster}/graphql", {"query": "{ version }"}),
        (f"{mlflow}/api/2.0/mlflow/experiments/create", {"name": "new"}),
    ):
        elsewhere = (
            {"Origin": "http://example.invalid"},
            {"Host": "example.invalid"},
            {"Origin": "http://127.0.0.1:1"},
        )
        for headers in ({}, {"Authorization": "Bearer wrong"}, *(login | own for own in elsewhere)):
            assert requests.post(url, json=body, headers=headers).status_code == 403
        assert requests.post(url, json=body, headers=login).status_code == 200
    for url in (dagster, f"{dagster}/server_info", f"{dagster}/?token=", mlflow, f"{mlflow}/health"):
        assert requests.get(url, allow_redirects=False).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{dagster.replace('http', 'ws')}/graphql", subprotocols=["graphql-ws"], proxy=None)
    (notebook := folder / "private.ipynb").write_text("{}")
    assert requests.get(f"{dagster}/notebook", {"path": notebook}, headers=login).status_code == 403
    for address, route in ((dagster, "logs"), (mlflow, "static-files")):
        upward = f"{address}/{route}/{'..%2F' * 12}{str(notebook)[1:].replace('/', '%2F')}"
        assert requests.get(upward, headers=login).text != "{}"

    [ui] = [child for child in psutil.Process().children() if f"--port={urlsplit(dagster).port}" in child.cmdline()]
    ports, files = set(), set()
    for process in (ui, *ui.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert secret not in " ".join(process.cmdline())
            ports |= {tuple(own.laddr) for own in process.net_connections() if own.status == "LISTEN"}
            files |= {Path(own.laddr) for own in process.net_connections("unix") if own.laddr}
    assert ports == {("127.0.0.1", urlsplit(address).port) for address in (dagster, mlflow)}
    assert {stat.S_IMODE(file.parent.stat().st_mode) for file in files} == {0o700}
    assert not any(secret in log.read_text() for log in folder.glob("*/logs/*.log"))


@pytest.mark.slow
def test_an_asset_materialised_in_the_browser_succeeds_and_the_command_line_reuses_it(tmp_path):
    home = tmp_path / "my %20home?"
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a script of the user')")
    with running_ui(TOY, home, "--set=seed=3", cwd=tmp_path) as addresses, open_page() as page:
        dagster, mlflow = (addresses[name].partition("/?")[0] for name in ("dagster", "mlflow"))
        assert page.goto(dagster).status == 403
        page.goto(addresses["dagster"])
        assert "token" not in page.url
        page.goto(f"{dagster}/assets/toy/ppo_policy")
        page.get_by_role("button", name=re.compile("Materialize$")).click()
        page.get_by_role("link", name="View", exact=True).click()
        expect(page.get_by_text("Success", exact=True).first).to_be_visible(timeout=PATIENCE)

        page.goto(f"{dagster}/assets/toy/ppo_policy")
        page.get_by_role("row").filter(has_text="curves").get_by_text("[Show Markdown]").click()
        page.wait_for_function("document.querySelector('img[alt=plot]')?.naturalWidth > 0")
        page.goto(page.locator(f"a[href^='{mlflow}']").first.get_attribute("href"))
        expect(page.get_by_text("train/entropy").first).to_be_visible(timeout=PATIENCE)
        assert_guarded(addresses, tmp_path)

    for address in addresses.values():
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", urlsplit(address).port))
    [state] = materialize(load_experiment(TOY, {"seed": 3}), home, until="ppo_policy").assets
    assert state.state == "reused"
    with open_instance(Home.at(home)) as instance:
        assert [run.is_success for run in instance.get_runs()] == [True]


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
