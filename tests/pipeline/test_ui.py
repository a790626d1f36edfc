import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from playwright.sync_api import expect

from pipeline import load_experiment, materialize
from resources.dagster_instance import open_instance
from resources.home import Home
from tests.helpers import ROOT, TOY
from tests.pipeline.browser import open_page, running_ui

PATIENCE = 180_000  # milliseconds


def assert_guarded(addresses, folder):
    graphql, create = f"{addresses['dagster']}/graphql", f"{addresses['mlflow']}/api/2.0/mlflow/experiments/create"
    for url, body in ((graphql, {"query": "mutation { reloadWorkspace { __typename } }"}), (create, {"name": "new"})):
        for headers in ({"Origin": "http://example.invalid"}, {"Host": "example.invalid"}):
            assert requests.post(url, json=body, headers=headers).status_code == 403
    (notebook := folder / "private.ipynb").write_text("{}")
    assert requests.get(f"{addresses['dagster']}/notebook", {"path": notebook}).status_code == 403
    for address, route in ((addresses["dagster"], "logs"), (addresses["mlflow"], "static-files")):
        assert requests.get(f"{address}/{route}/{'..%2F' * 12}{str(notebook)[1:].replace('/', '%2F')}").text != "{}"
    ports = {urlsplit(address).port for address in addresses.values()}
    listening = [own.laddr for own in psutil.net_connections() if own.status == "LISTEN" and own.laddr.port in ports]
    assert {address.ip for address in listening} == {"127.0.0.1"}


@pytest.mark.slow
def test_an_asset_materialised_in_the_browser_succeeds_and_the_command_line_reuses_it(tmp_path):
    home = tmp_path / "my home"
    (tmp_path / "pipeline.py").write_text("raise SystemExit('a script of the user')")
    with running_ui(TOY, home, "--set=seed=3", cwd=tmp_path) as addresses, open_page() as page:
        page.goto(f"{addresses['dagster']}/assets/toy/ppo_policy")
        page.get_by_role("button", name=re.compile("Materialize$")).click()
        page.get_by_role("link", name="View", exact=True).click()
        expect(page.get_by_text("Success", exact=True).first).to_be_visible(timeout=PATIENCE)

        page.goto(f"{addresses['dagster']}/assets/toy/ppo_policy")
        page.get_by_role("row").filter(has_text="curves").get_by_text("[Show Markdown]").click()
        page.wait_for_function("document.querySelector('img[alt=plot]')?.naturalWidth > 0")
        page.goto(page.locator(f"a[href^='{addresses['mlflow']}']").first.get_attribute("href"))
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
