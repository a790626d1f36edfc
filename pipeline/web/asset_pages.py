"""The pages that Dagster's UI links to are served here: reports, the episode viewer, the comparison and MLflow.

An *artifact* is a built partition of an asset, and its *fingerprint* is the hash that names its folder. The *home* is
the folder that holds the store of them. The *comparison* puts the variants of a sweep side by side.
"""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from assets.registry import GRAPH
from ops.report.settings import PAGE
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.runtime.guardian import run_guarded
from resources.store.artifact import Artifact
from resources.tracking.mlflow_internals import MODEL_TRAINING_VIEW

# A page holds users' and models' text, so it is kept from the login's cookie and from Dagster's API.
_SANDBOX_HEADERS = {"Content-Security-Policy": "sandbox allow-scripts allow-popups allow-downloads"}


def asset_pages_app(source: str, overrides: Sequence[str], home: Home, mlflow_port: int) -> Starlette:
    """Return the app with those pages, to be mounted beside Dagster's own. `source` is the experiment's file."""

    def report(request: Request) -> Response:
        artifact = _requested_artifact(request, home)
        if PAGE not in artifact:
            raise HTTPException(404, "This artifact has no page.")
        return HTMLResponse(artifact.verified_path(PAGE).read_bytes(), headers=_SANDBOX_HEADERS)

    def viewer(request: Request) -> Response:
        artifact = _requested_artifact(request, home)
        return _page_from_command(home, "inspect", str(artifact.path))

    def comparison(_: Request) -> Response:
        return _page_from_command(home, "compare", source, *(f"--set={override}" for override in overrides))

    def mlflow(request: Request) -> Response:
        run_page = f"/experiments/{request.path_params['experiment']}/runs/{request.path_params['run']}"
        fragment = f"{run_page}?{MODEL_TRAINING_VIEW}"
        return RedirectResponse(request.url.replace(port=mlflow_port, path="/", query="", fragment=fragment))

    routes = [
        Route("/report/{asset}/{fingerprint}", report),
        Route("/viewer/{asset}/{fingerprint}", viewer),
        Route("/comparison", comparison),
        Route("/mlflow/experiments/{experiment}/runs/{run}", mlflow),
    ]
    return Starlette(routes=routes, exception_handlers={CraftlineError: _error_as_text})


def _requested_artifact(request: Request, home: Home) -> Artifact:
    """Return the artifact that the URL names. Its parts are checked first, since they become a path in the store."""
    asset = request.path_params["asset"]
    fingerprint = request.path_params["fingerprint"]
    if asset in GRAPH and re.fullmatch("[0-9a-f]+", fingerprint):
        artifact = home.store.find(asset, fingerprint)
        if artifact:
            return artifact
    raise HTTPException(404, "The store no longer has this artifact. Materialise it again.")


def _page_from_command(home: Home, *command: str) -> Response:
    """Have a `craftline` command write the page, in its own process: replaying a game would leave JAX in this one."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        arguments = [sys.executable, "-P", "-m", "pipeline", *command, f"--home={home.root}", f"--output={page}"]
        process = run_guarded(arguments)
        if process.returncode:
            raise CraftlineError(process.stderr)
        return HTMLResponse(page.read_bytes(), headers=_SANDBOX_HEADERS)


def _error_as_text(_: Request, error: Exception) -> Response:
    return PlainTextResponse(str(error), 409)
