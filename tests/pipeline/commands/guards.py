"""Who can reach a running `craftline ui`."""

import stat
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect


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
        for headers in ({}, {"Authorization": "Bearer wrong"}, *(login | foreign for foreign in elsewhere)):
            assert requests.post(url, json=body, headers=headers).status_code == 403
        assert requests.post(url, json=body, headers=login).status_code == 200
    for url in (dagster, f"{dagster}/server_info", f"{dagster}/?token=", mlflow, f"{mlflow}/health"):
        assert requests.get(url, allow_redirects=False).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"{dagster.replace('http', 'ws')}/graphql", subprotocols=["graphql-ws"], proxy=None)
    notebook = folder / "private.ipynb"
    notebook.write_text("{}")
    assert requests.get(f"{dagster}/notebook", {"path": notebook}, headers=login).status_code == 403
    for address, route in ((dagster, "logs"), (mlflow, "static-files")):
        upward = f"{address}/{route}/{'..%2F' * 12}{str(notebook)[1:].replace('/', '%2F')}"
        assert requests.get(upward, headers=login).text != "{}"

    [ui] = [child for child in psutil.Process().children() if f"--port={urlsplit(dagster).port}" in child.cmdline()]
    ports, files = set(), set()
    for process in (ui, *ui.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            assert secret not in " ".join(process.cmdline())
            ports |= {
                tuple(connection.laddr) for connection in process.net_connections() if connection.status == "LISTEN"
            }
            files |= {Path(connection.laddr) for connection in process.net_connections("unix") if connection.laddr}
    assert ports == {("127.0.0.1", urlsplit(address).port) for address in (dagster, mlflow)}
    assert {stat.S_IMODE(file.parent.stat().st_mode) for file in files} == {0o700}
    assert not any(secret in log.read_text() for log in folder.glob("*/logs/*.log"))
