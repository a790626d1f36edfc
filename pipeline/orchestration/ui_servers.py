"""The processes of `craftline ui`: `python -m pipeline.orchestration.ui_servers NAME WORKSPACE SOCKET`.

Neither Dagster nor MLflow has a setting for a login, and a proxy would leave their own ports open, so each is served
from here.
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
from resources.home.layout import PAGES, Home

NOTEBOOK_ROUTES = ("/notebook", "/dagit/notebook")  # they read any notebook on the machine
POLL_MILLISECONDS = 2000
SECONDS_BETWEEN_BACKFILL_TICKS = 0.5


@contextmanager
def dagster_app(workspace: str) -> Iterator[ASGIApp]:
    import dagster as dg

    # Dagster does not export it. Its public way in, `dagster-webserver`, opens a TCP port that no login can guard.
    from dagster._core.workspace.load_target import WorkspaceFileTarget
    from dagster_webserver.app import create_app_from_workspace_process_context
    from starlette.routing import Mount

    from pipeline.experiments import experiment_in_environment
    from pipeline.orchestration.dagster_instance import ui_instance
    from pipeline.orchestration.launcher import ForkingRunLauncher
    from pipeline.orchestration.staleness import Judge, JudgedWorkspace
    from pipeline.web.asset_pages import asset_pages

    home, (source, overrides) = Home.at(), experiment_in_environment()
    judge, target = Judge(source, overrides, home), WorkspaceFileTarget([workspace])
    with (
        ui_instance(home, ForkingRunLauncher) as instance,
        JudgedWorkspace(judge, instance, target, dg.__version__) as context,
    ):
        app = create_app_from_workspace_process_context(context, live_data_poll_rate=POLL_MILLISECONDS)
        pages = asset_pages(source, overrides, home, int(os.environ["CRAFTLINE_MLFLOW_PORT"]))
        app.routes.insert(0, Mount(PAGES, pages))
        yield app


@contextmanager
def mlflow_app(_: str) -> Iterator[ASGIApp]:
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    home = Home.at()
    initialize_backend_stores(home.tracking_uri, home.tracking_uri, home.mlflow_files.as_uri())
    yield app


def run_daemon(workspace: str, code_socket: str) -> None:
    import dagster as dg
    from dagster._daemon import controller

    from pipeline.orchestration.dagster_instance import ui_instance
    from pipeline.orchestration.launcher import ForkingRunLauncher, call_command, launching

    # A backfill would wait half a minute before each of its runs, and Dagster has no setting for that.
    vars(controller).update(DEFAULT_DAEMON_INTERVAL_SECONDS=SECONDS_BETWEEN_BACKFILL_TICKS)
    with launching(), ui_instance(Home.at(), ForkingRunLauncher) as instance:
        while not Path(code_socket).exists():
            time.sleep(0.1)
        reference = dg.serialize_value(instance.get_ref())
        call_command("dagster-daemon", ["run", "--workspace", workspace, "--instance-ref", reference])


def serve(name: str, workspace: str, descriptor: str) -> None:
    secret = os.environ.pop(SECRET_VARIABLE)
    with {"dagster": dagster_app, "mlflow": mlflow_app}[name](workspace) as served:
        guarded = SameOriginMiddleware(TokenAuthMiddleware(served, secret), NOTEBOOK_ROUTES)
        web_server(guarded).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    if sys.argv[1] == "daemon":
        run_daemon(*sys.argv[2:])
    else:
        serve(*sys.argv[1:])
