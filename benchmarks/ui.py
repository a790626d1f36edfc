"""These helpers drive `craftline ui` as its buttons do, through Dagster's GraphQL API. The tests use them too."""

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

_LAUNCH_BACKFILL = """mutation($params: LaunchBackfillParams!) { launchPartitionBackfill(backfillParams: $params) {
    ... on LaunchBackfillSuccess { backfillId } ... on Error { message } } }"""
_READ_BACKFILL = """query($id: String!) { partitionBackfillOrError(backfillId: $id) {
    ... on PartitionBackfill { status runs { id status } } } }"""


def free_ports(count: int) -> list[int]:
    """Return `count` different ports on this machine that were free a moment ago."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


@contextmanager
def running_ui(experiment: object, home: Path, *arguments: str, cwd: Path) -> Iterator[dict[str, str]]:
    """Run `craftline ui` during the block, and yield its links under the keys `dagster` and `mlflow`."""
    port, mlflow_port = free_ports(2)
    command = [CRAFTLINE, "ui", str(experiment), f"--home={home}", f"--port={port}", f"--mlflow-port={mlflow_port}"]
    with subprocess.Popen([*command, "--json", *arguments], cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        try:
            # The JSON has four lines. The command goes on running, so its output can't be read to the end.
            yield json.loads("".join(process.stdout.readline() for _ in range(4)))
        finally:
            process.terminate()


def link_to(link: str, path: str) -> str:
    """Return the link to another page of the same UI, with the link's secret."""
    return link.replace("/?", f"{path}?")


def query_dagster(link: str, query: str, **variables: Any) -> Any:
    """Send Dagster a GraphQL query that has one field, and return that field's value."""
    with requests.Session() as session:
        session.trust_env = False  # so that no proxy is used
        reply = session.post(link_to(link, "/graphql"), json={"query": query, "variables": variables}).json()
    if "errors" in reply:
        raise RuntimeError(reply["errors"])
    [answer] = reply["data"].values()
    return answer


def launch_backfill(link: str, assets: Sequence[str] = (), partitions: Sequence[str] | None = None) -> str:
    """Start a backfill and return its id. It takes all assets and all partitions, unless some are named."""
    keys = [node["assetKey"] for node in query_dagster(link, "{ assetNodes { assetKey { path } } }")]
    if assets:
        keys = [key for key in keys if key["path"][1] in assets]  # a path is the experiment's name and the asset's

    parameters: dict[str, Any] = {"assetSelection": keys}
    if partitions is None:
        parameters["allPartitions"] = True
    else:
        parameters["partitionNames"] = partitions

    launched = query_dagster(link, _LAUNCH_BACKFILL, params=parameters)
    if "backfillId" not in launched:
        raise RuntimeError(launched)
    return launched["backfillId"]


def wait_for_backfill(link: str, backfill_id: str, seconds: float = 3600) -> dict[str, Any]:
    """Wait at most `seconds` for a backfill to end, and return its `status` and its `runs` as GraphQL gives them."""
    deadline = time.monotonic() + seconds
    while True:
        backfill = query_dagster(link, _READ_BACKFILL, id=backfill_id)
        if backfill["status"] != "REQUESTED":
            return backfill
        if time.monotonic() > deadline:
            raise TimeoutError(backfill)
        time.sleep(0.5)
