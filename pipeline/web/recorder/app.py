"""The recorder's page and routes. The game lives here, not in the tab, so closing the tab loses nothing."""

import functools
import socket
from collections.abc import Callable
from typing import Any

from ops.display.pages import picture_uri, render_page
from pipeline.web.local_page import serve_page
from pipeline.web.recorder.keys import keys_of
from pipeline.web.recorder.recording import Recording
from resources.errors import BadInput

MAX_NOTE = 2000


def serve_recorder(recording: Recording, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    recording.game.warm_up()
    keys = keys_of(recording.game.settings.name)
    page = render_page("data/recording/page.html.jinja", name=recording.name, keys=keys, longest=MAX_NOTE)
    serve_page(listener, page, functools.partial(_act_on, recording), on_ready)


def _act_on(recording: Recording, request: Any) -> dict[str, Any]:
    names = recording.game.env.spec.action_names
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
    return _state(recording)


def _state(recording: Recording) -> dict[str, Any]:
    game, spec = recording.game, recording.game.env.spec
    return {
        "picture": picture_uri(game.world.pictures([0])[0]),
        "scene": game.env.describe(game.world.observations)[0].brief,
        "steps": len(game.actions),
        "last": spec.action_names[game.actions[-1]] if game.actions else None,
        "earned": sum(game.rewards),
        "achievements": game.world.achievements(0),
        "end": game.end,
        "games": recording.shards,
        "examples": recording.example_count,
    }
