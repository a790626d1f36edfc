"""The recorder's page and routes. The game lives here, not in the tab, so closing the tab loses nothing."""

import functools
from collections.abc import Callable
from typing import Any

from filelock import FileLock, Timeout

from assets.settings import Experiment
from ops.display.pages import picture_uri, render_page
from ops.envs.settings import GAMES
from pipeline.web.listening import listen_locally
from pipeline.web.local_page import serve_page
from pipeline.web.recorder.keys import keys_of
from pipeline.web.recorder.recording import Recording
from resources.errors import BadInput
from resources.home.layout import Home
from resources.runtime.progress import say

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
    with lock, listen_locally(port) as listener:
        say("Compiling the game.")
        recording = Recording(home, name, experiment.env, experiment.execution.device)
        recording.game.warm_up()
        keys = keys_of(recording.game.settings.name)
        page = render_page("data/recording/page.html.jinja", name=name, keys=keys, longest=MAX_NOTE)
        serve_page(listener, page, functools.partial(_obey, recording), on_ready)
        recording.publish()
    return recording


def _obey(recording: Recording, request: Any) -> dict[str, Any]:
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
