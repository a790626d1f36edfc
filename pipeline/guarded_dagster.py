"""Dagster's command line, with a web server that turns other sites away. Dagster has no setting for that."""

import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

from starlette.middleware import Middleware

from pipeline.loopback import OwnPagesOnly

WEB_SERVER = "dagster_webserver"
NOTEBOOK_ROUTES = ("/notebook", "/dagit/notebook")  # they read any notebook on the machine


def run_dagster() -> None:
    from dagster._cli import dev, main

    start = dev.open_ipc_subprocess

    def start_guarded(command: Sequence[str], **options: Any) -> Any:
        is_web_server = command[2] == WEB_SERVER
        return start([*command[:2], "pipeline.guarded_dagster", *command[2:]] if is_web_server else command, **options)

    with mock.patch.object(dev, "open_ipc_subprocess", start_guarded):
        main()


def run_web_server() -> None:
    from dagster_webserver.cli import main
    from dagster_webserver.webserver import DagsterWebserver

    usual = DagsterWebserver.build_middleware
    guard = Middleware(OwnPagesOnly, NOTEBOOK_ROUTES)
    with mock.patch.object(DagsterWebserver, "build_middleware", lambda server: [guard, *usual(server)]):
        main()


if __name__ == "__main__":
    if sys.argv[1] == WEB_SERVER:
        del sys.argv[1]
        run_web_server()
    else:
        run_dagster()
