"""Driving `craftline ui` as its buttons do, through Dagster's GraphQL API. The tests do it this way too."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import requests

from benchmarks.measuring import CRAFTLINE

_LAUNCH = """mutation($params: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $params) {
    ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
_BACKFILL = """query($id: String!) { partitionBackfillOrError(backfillId: $id) {
    ... on PartitionBackfill { status runs { id status } } } }"""


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running_ui(experiment: object, home: Path, *arguments: str, cwd: Path) -> Iterator[dict[str, str]]:
    """Yields each UI's link."""
    port, mlflow_port = free_ports(2)
    command = [CRAFTLINE, "ui", str(experiment), f"--home={home}", f"--port={port}", f"--mlflow-port={mlflow_port}"]
    with subprocess.Popen([*command, "--json", *arguments], cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            yield json.loads("".join(process.stdout.readline() for _ in range(4)))
        finally:
            process.terminate()


def at(link: str, path: str) -> str:
    """Another page of the UI, with the link's secret."""
    return link.replace("/?", f"{path}?")


def ask(link: str, query: str, **variables: Any) -> Any:
    """The query's one field."""
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(at(link, "/graphql"), json={"query": query, "variables": variables}).json()
    if "errors" in reply:
        raise RuntimeError(reply["errors"])
    [answer] = reply["data"].values()
    return answer


def launch_backfill(link: str, assets: Sequence[str] = (), partitions: Sequence[str] | None = None) -> str:
    """Of all assets and all partitions, unless some are named. Returns its id."""
    keys = [node["assetKey"] for node in ask(link, "{ assetNodes { assetKey { path } } }")]
    chosen = {"allPartitions": True} if partitions is None else {"partitionNames": partitions}
    keys = [key for key in keys if key["path"][1] in assets or not assets]
    launched = ask(link, _LAUNCH, params={"assetSelection": keys, **chosen})
    if "backfillId" not in launched:
        raise RuntimeError(launched)
    return launched["backfillId"]


def finished_backfill(link: str, backfill: str, seconds: float = 3600) -> dict[str, Any]:
    """Its status and its runs."""
    deadline = time.monotonic() + seconds
    while (found := ask(link, _BACKFILL, id=backfill))["status"] == "REQUESTED":
        if time.monotonic() > deadline:
            raise TimeoutError(found)
        time.sleep(0.5)
    return found
