"""`craftline record` lets a person play Craftax in a web page, and adds the games to a dataset.

The dataset is an *import*: episodes that are kept under a name in the *home*, Craftline's data folder. Each game
becomes one piece of it, or *shard*, and its *catalogue* lists those. A `Recording` runs the game behind the page.
"""

import functools
from collections.abc import Callable

from filelock import FileLock, Timeout

from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from ops.envs.settings import CRAFTAX_GAMES
from pipeline.commands.importing import import_game, require_same_game
from pipeline.web.listening import listen_locally
from pipeline.web.recorder.app import Recording, serve_recorder
from resources.errors import BadInput
from resources.home.layout import Home
from resources.runtime.progress import say


def record_games(
    experiment: Experiment, name: str, home: Home, port: int, on_ready: Callable[[str], None]
) -> Recording:
    """Serve the recorder until interrupted, and then add the game in play to the import `name` as well."""
    if experiment.env.name not in CRAFTAX_GAMES:
        raise BadInput("The recorder has keys only for Craftax. Set env.name to one of its games.", field="env.name")
    home.require_writable()
    try:
        lock = FileLock(home.recording(name) / "lock").acquire(blocking=False)
    except Timeout:
        raise BadInput(f"{name} is being recorded already. Use that page, or another --name.", field="name") from None

    with lock, listen_locally(port) as listener:
        say("Compiling the game.")
        catalogue = Catalogue.read(home, name)
        require_same_game(catalogue, name, experiment.env.name)

        recording = Recording(
            home,
            name,
            experiment.env,
            experiment.execution.device,
            shard_count=len(catalogue.shards),
            add_game=functools.partial(import_game, name=name, home=home),
        )
        serve_recorder(recording, listener, on_ready)
        recording.save_game()
    return recording
