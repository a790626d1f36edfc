"""The pages that assets link to, served beside Dagster's own: reports, the episode viewer and the comparison."""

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

# A page holds users' and models' text, so it is kept from the login's cookie and from Dagster's API.
_SANDBOX = {"Content-Security-Policy": "sandbox allow-scripts allow-popups allow-downloads"}


def asset_pages(source: str, overrides: Sequence[str], home: Home, mlflow_port: int) -> Starlette:
    def artifact_in(request: Request) -> Artifact:
        asset, fingerprint = request.path_params["asset"], request.path_params["fingerprint"]
        if asset in GRAPH and re.fullmatch("[0-9a-f]+", fingerprint) and (found := home.store.find(asset, fingerprint)):
            return found
        raise HTTPException(404, "The store no longer has this artifact. Materialise it again.")

    def report(request: Request) -> Response:
        if PAGE not in (artifact := artifact_in(request)):
            raise HTTPException(404, "This artifact has no page.")
        return HTMLResponse(artifact.verified_path(PAGE).read_bytes(), headers=_SANDBOX)

    def viewer(request: Request) -> Response:
        return _page_from(home, "inspect", str(artifact_in(request).path))

    def comparison(_: Request) -> Response:
        return _page_from(home, "compare", source, *(f"--set={override}" for override in overrides))

    def mlflow(request: Request) -> Response:
        page = f"/experiments/{request.path_params['experiment']}/runs/{request.path_params['run']}"
        return RedirectResponse(request.url.replace(port=mlflow_port, path="/", query="", fragment=page))

    routes = [
        Route("/report/{asset}/{fingerprint}", report),
        Route("/viewer/{asset}/{fingerprint}", viewer),
        Route("/comparison", comparison),
        Route("/mlflow/experiments/{experiment}/runs/{run}", mlflow),
    ]
    return Starlette(
        routes=routes, exception_handlers={CraftlineError: lambda _, error: PlainTextResponse(str(error), 409)}
    )


def _page_from(home: Home, *command: str) -> Response:
    """In a process of its own, since replaying a game would leave JAX in the web server."""
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        arguments = [sys.executable, "-P", "-m", "pipeline", *command, f"--home={home.root}", f"--output={page}"]
        done = run_guarded(arguments)
        if done.returncode:
            raise CraftlineError(done.stderr)
        return HTMLResponse(page.read_bytes(), headers=_SANDBOX)
