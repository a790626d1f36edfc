"""Dagster's or MLflow's web application, behind the login: `python -m pipeline.web.ui_servers NAME SOCKET WORKSPACE`.

Neither has a setting for a login, and a proxy would leave their own ports open, so each is served from here.
"""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import ASGIApp

from pipeline.web.guards import SECRET_VARIABLE, SameOriginMiddleware, TokenAuthMiddleware
from pipeline.web.listening import web_server
from resources.home.layout import Home

NOTEBOOK_ROUTES = ("/notebook", "/dagit/notebook")  # they read any notebook on the machine
POLL_MILLISECONDS = 2000


@contextmanager
def dagster_app(workspace: str) -> Iterator[ASGIApp]:
    import dagster as dg

    # Dagster exports neither. Its public way in, `dagster-webserver`, opens a TCP port that no login can guard.
    from dagster._core.workspace.context import WorkspaceProcessContext
    from dagster._core.workspace.load_target import WorkspaceFileTarget
    from dagster_webserver.app import create_app_from_workspace_process_context

    with (
        dg.DagsterInstance.get() as instance,
        WorkspaceProcessContext(instance, WorkspaceFileTarget([workspace]), version=dg.__version__) as context,
    ):
        yield create_app_from_workspace_process_context(context, live_data_poll_rate=POLL_MILLISECONDS)


@contextmanager
def mlflow_app(_: str) -> Iterator[ASGIApp]:
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    home = Home.at()
    initialize_backend_stores(home.tracking_uri, home.tracking_uri, home.mlflow_files.as_uri())
    yield app


if __name__ == "__main__":
    name, descriptor, workspace = sys.argv[1:]
    secret = os.environ.pop(SECRET_VARIABLE)
    with {"dagster": dagster_app, "mlflow": mlflow_app}[name](workspace) as served:
        guarded = SameOriginMiddleware(TokenAuthMiddleware(served, secret), NOTEBOOK_ROUTES)
        web_server(guarded).run([socket.socket(fileno=int(descriptor))])
