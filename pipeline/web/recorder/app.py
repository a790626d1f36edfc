"""The recorder's page and routes. The game lives here, not in the tab, so closing the tab loses nothing."""

import functools
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ops.data.recording.game import Game, append_line
from ops.data.recording.settings import EXAMPLES, Played
from ops.display.pages import picture_uri, render_page
from ops.envs.settings import CLASSIC, FULL, GAMES, EnvSettings
from pipeline.web.local_page import serve_page
from resources.errors import BadInput
from resources.home.layout import Home

# The keyboard. These are the keys of Craftax's own player.


_SHARED = """
    q:noop w:up a:left s:down d:right Space:do Tab:sleep r:place_stone t:place_table f:place_furnace p:place_plant
"""
_FULL = """
    e:rest ,:ascend .:descend j:place_torch [:make_torch o:make_arrow i:shoot_arrow y:make_iron_armour
    u:make_diamond_armour m:read_book g:cast_fireball h:cast_iceball k:enchant_sword l:enchant_armour ;:enchant_bow
    z:drink_potion_red x:drink_potion_green c:drink_potion_blue v:drink_potion_pink b:drink_potion_cyan
    n:drink_potion_yellow ]:level_up_dexterity -:level_up_strength =:level_up_intelligence
"""
_MATERIALS = {CLASSIC: ("wood", "stone", "iron"), FULL: ("wood", "stone", "iron", "diamond")}


def keys_of(env_name: str) -> dict[str, str]:
    """By action."""
    game = GAMES[env_name].symbolic
    tools = [f"make_{material}_{tool}" for tool in ("pickaxe", "sword") for material in _MATERIALS[game]]
    pairs = [*_SHARED.split(), *(f"{number}:{tool}" for number, tool in enumerate(tools, start=1))]
    return {action: key for key, action in (pair.split(":") for pair in pairs + _FULL.split() * (game == FULL))}


# A recording: the game in play, and the dataset and the examples that its games add to.


class Recording:
    def __init__(
        self, home: Home, name: str, settings: EnvSettings, device: str, shards: int, add_game: Callable[[Played], int]
    ) -> None:
        """Carries on with a game that a killed recorder left. `add_game` returns the dataset's count of shards."""
        self.name, self._settings, self._device = name, settings, device
        self._folder = home.recording(name)
        self.shards, self._add_game = shards, add_game
        self._marked: set[tuple[Path, int, str]] = set()  # each example's game, step and note
        left = max(self._folder.glob("game-*.playing"), default=None)
        self.game = Game(left, device) if left else self._begin()
        if self.game.settings.name != settings.name:
            raise BadInput(
                f"{name} has a game of {self.game.settings.name} in play. Choose another --name.", field="name"
            )
        if self.game.end:
            self.next_game()

    @property
    def examples(self) -> Path:
        return self._folder / EXAMPLES

    @property
    def example_count(self) -> int:
        return len(self.examples.read_bytes().splitlines()) if self.examples.exists() else 0

    def act(self, action: int) -> None:
        if self.game.end:
            raise BadInput("This game is over. Start a new one.")
        self.game.act(action)
        if self.game.end:
            self.publish()

    def mark(self, note: str) -> None:
        if not self.game.actions:
            raise BadInput("Take a step first. An example is the last step, with your note on it.")
        step = (self.game.journal, len(self.game.actions))
        if (*step, note) not in self._marked:
            append_line(self.examples, self.game.example(note))
            self._marked |= {(*step, note), (*step, "")}  # a double click's second half may find the note cleared

    def next_game(self) -> None:
        self.publish()
        self.game = self._begin()

    def publish(self) -> None:
        """Add the game to the dataset. If it is not over, it counts as `cut`."""
        journal = self.game.journal
        if not self.game.actions:
            journal.unlink(missing_ok=True)
        elif journal.exists():
            self.shards = self._add_game(self.game.played())
            journal.rename(journal.with_suffix(".done"))

    def _begin(self) -> Game:
        numbers = (path.stem.removeprefix("game-") for path in self._folder.glob("game-*"))
        number = max((int(number) for number in numbers if number.isdecimal()), default=-1) + 1
        return Game.begin(self._folder / f"game-{number}.playing", self._settings, self._device)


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
