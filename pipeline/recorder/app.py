"""The recorder's page and routes. The game lives here, not in the tab, so closing the tab loses nothing."""

import hmac
import itertools
import secrets
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from filelock import FileLock, Timeout
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ops.envs.settings import GAMES
from ops.plan.experiment import Experiment
from ops.report.pages import picture_uri, render_page
from pipeline.recorder.keys import keys_of
from pipeline.recorder.recording import Recording
from pipeline.server.serving import listen
from resources.errors import BadInput, CraftlineError
from resources.home import Home
from resources.progress import say

HOST = "127.0.0.1"
MAX_NOTE = 2000


def record(experiment: Experiment, name: str, home: Home, port: int, on_ready: Callable[[str], None]) -> Recording:
    """Runs until interrupted, and then adds the game in play to the dataset."""
    if experiment.env.name not in GAMES:
        raise BadInput("The recorder has keys only for Craftax. Set env.name to one of its games.", field="env.name")
    home.require_writable()
    try:
        lock = FileLock(home.recording(name) / "lock").acquire(blocking=False)
    except Timeout:
        raise BadInput(f"{name} is being recorded already. Use that page, or another --name.", field="name") from None
    with lock, listen(HOST, port, loopback_only=True) as listener:
        say("Compiling the game.")
        recording = Recording(home, name, experiment.env, experiment.execution.device)
        recording.game.warm_up()
        # Any page or user on this machine can reach loopback. Only whoever has the address can play.
        token = secrets.token_urlsafe(12)
        server = uvicorn.Server(
            uvicorn.Config(_app(recording, token), log_level="warning", timeout_graceful_shutdown=1)
        )
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            on_ready(f"http://{HOST}:{listener.getsockname()[1]}/{token}/")
            server.run([listener])
        recording.publish()
    return recording


def _app(recording: Recording, token: str) -> Starlette:
    names, keys = recording.game.env.spec.action_names, keys_of(recording.game.settings.name)

    # The handler never waits while it changes the game, so requests can't interleave.
    async def handle(request: Request) -> Response:
        if not hmac.compare_digest(request.path_params["token"].encode(), token.encode()):
            return Response("Open the address that `craftline record` printed.", 403)
        if request.method == "GET":
            return HTMLResponse(
                render_page("recording/page.html.jinja", name=recording.name, keys=keys, longest=MAX_NOTE)
            )
        try:
            _obey(recording, names, await request.json())
        except ValueError:
            return JSONResponse({"error": "The request is not JSON."}, 400)
        except (CraftlineError, OSError) as error:
            return JSONResponse({"error": str(error)}, 400 if isinstance(error, BadInput) else 500)
        return JSONResponse(_state(recording))

    return Starlette(routes=[Route("/{token}/", handle, methods=["GET", "POST"])])


def _obey(recording: Recording, names: tuple[str, ...], request: Any) -> None:
    match request:
        case {"action": str(name)} if name in names:
            recording.act(names.index(name))
        case {"note": str(note)} if len(note) <= MAX_NOTE:
            recording.mark(note.strip())
        case {"new_game": True}:
            recording.next_game()
        case {"look": True}:
            pass
        case _:
            raise BadInput(f"Send an action's name, a note of at most {MAX_NOTE} characters, new_game or look.")


def _state(recording: Recording) -> dict[str, Any]:
    game, spec = recording.game, recording.game.env.spec
    return {
        "picture": picture_uri(game.world.picture(0)),
        "scene": game.env.describe(game.world.observations)[0].brief,
        "steps": len(game.actions),
        "last": spec.action_names[game.actions[-1]] if game.actions else None,
        "earned": sum(game.rewards),
        "achievements": list(itertools.compress(spec.achievements, game.world.achieved()[0])),
        "end": game.end,
        "games": recording.shards,
        "examples": recording.example_count,
    }
