"""`craftline ui` runs this in three child processes: Dagster's web server, its daemon, and MLflow's web server.

    python -m pipeline.orchestration.ui_servers dagster WORKSPACE_FILE LISTENER_DESCRIPTOR
    python -m pipeline.orchestration.ui_servers mlflow WORKSPACE_FILE LISTENER_DESCRIPTOR
    python -m pipeline.orchestration.ui_servers daemon WORKSPACE_FILE CODE_SERVER_SOCKET

Neither Dagster nor MLflow has a setting for a login, and a proxy would leave their own ports open, so each is served
from here. Each process imports only the library that it needs.
"""

import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.types import ASGIApp

from pipeline.web.guards import SECRET_VARIABLE, SameOriginMiddleware, TokenAuthMiddleware
from pipeline.web.listening import web_server
from resources.home.layout import PAGES_ROUTE, Home
from resources.tracking import mlflow_internals

_REFUSED_ROUTES = ("/notebook", "/dagit/notebook")  # they read any notebook on the machine
_POLL_MILLISECONDS = 2000


def main(name: str, workspace_file: str, address: str) -> None:
    """Run the process of this name until it is stopped. `address` is a listener's descriptor, or a socket's path."""
    if name == "daemon":
        _run_daemon(workspace_file, code_server_socket=Path(address))
        return

    secret = os.environ.pop(SECRET_VARIABLE)  # so that no run inherits it
    if name == "mlflow":
        _serve_behind_login(mlflow_internals.server_app(Home.at()), secret, int(address))
    else:
        with _dagster_app(workspace_file) as app:
            _serve_behind_login(app, secret, int(address))


def _serve_behind_login(app: ASGIApp, secret: str, listener_descriptor: int) -> None:
    guarded = SameOriginMiddleware(TokenAuthMiddleware(app, secret), _REFUSED_ROUTES)
    web_server(guarded).run([socket.socket(fileno=listener_descriptor)])


@contextmanager
def _dagster_app(workspace_file: str) -> Iterator[ASGIApp]:
    """Yield Dagster's UI, with the planner's view of what is unsynced and with Craftline's own pages."""
    from starlette.routing import Mount

    from pipeline.experiments import experiment_in_environment
    from pipeline.orchestration import dagster_internals
    from pipeline.orchestration.dagster_instance import ui_instance
    from pipeline.orchestration.launcher import ForkingRunLauncher
    from pipeline.orchestration.staleness import PlannerStaleness, UnsyncedCache
    from pipeline.web.asset_pages import asset_pages_app

    dagster_internals.require(dagster_internals.USED_BY_THE_WEB_SERVER)
    home = Home.at()
    source, overrides = experiment_in_environment()
    unsynced = UnsyncedCache(source, overrides, home)

    with ui_instance(home, ForkingRunLauncher) as instance:

        def new_staleness() -> PlannerStaleness:
            return PlannerStaleness(unsynced, instance)

        with dagster_internals.web_app(instance, workspace_file, new_staleness, _POLL_MILLISECONDS) as app:
            pages = asset_pages_app(source, overrides, home, int(os.environ["CRAFTLINE_MLFLOW_PORT"]))
            app.routes.insert(0, Mount(PAGES_ROUTE, pages))
            yield app


def _run_daemon(workspace_file: str, code_server_socket: Path) -> None:
    from pipeline.orchestration import dagster_internals
    from pipeline.orchestration.backfill_ticks import SECONDS_BETWEEN_LOOKS, BackfillTicks
    from pipeline.orchestration.dagster_instance import ui_instance
    from pipeline.orchestration.launcher import ForkingRunLauncher, fork_server

    dagster_internals.require(dagster_internals.USED_BY_THE_DAEMON)
    with fork_server(), ui_instance(Home.at(), ForkingRunLauncher) as instance:
        while not code_server_socket.exists():
            time.sleep(0.1)
        dagster_internals.pace_backfills(BackfillTicks(instance).is_due, SECONDS_BETWEEN_LOOKS)
        dagster_internals.run_daemon(instance, workspace_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
