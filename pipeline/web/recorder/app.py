"""The recorder's page sends key presses to a `Recording`, which plays them and saves the games and the examples.

The game lives here, not in the tab, so closing the tab loses nothing.

`craftline record` serves it. Each game becomes one piece of a dataset, or *shard*. An *example* is a step that the
person marked, with a note, to show to a language model that plays. A game's *journal* is the file to which its actions
are added as they are taken. The *home* is Craftline's data folder.
"""

import functools
import socket
from collections.abc import Callable
from typing import Any

from ops.data.recording.examples import ExamplesFile
from ops.data.recording.game import LiveGame
from ops.data.recording.settings import EXAMPLES, RecordedGame
from ops.display.pages import picture_uri, render_page
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, FULL, EnvSettings
from pipeline.web.local_page import serve_page
from resources.errors import BadInput
from resources.home.layout import Home

_MAX_NOTE_LENGTH = 2000

# These are the keys of Craftax's own player, by action. The digits from 1 make tools.
_SHARED_KEYS = {
    "noop": "q",
    "up": "w",
    "left": "a",
    "down": "s",
    "right": "d",
    "do": "Space",
    "sleep": "0",  # Craftax has Tab, which in a page moves the focus
    "place_stone": "r",
    "place_table": "t",
    "place_furnace": "f",
    "place_plant": "p",
}
_FULL_GAME_KEYS = {
    "rest": "e",
    "ascend": ",",
    "descend": ".",
    "place_torch": "j",
    "make_torch": "[",
    "make_arrow": "o",
    "shoot_arrow": "i",
    "make_iron_armour": "y",
    "make_diamond_armour": "u",
    "read_book": "m",
    "cast_fireball": "g",
    "cast_iceball": "h",
    "enchant_sword": "k",
    "enchant_armour": "l",
    "enchant_bow": ";",
    "drink_potion_red": "z",
    "drink_potion_green": "x",
    "drink_potion_blue": "c",
    "drink_potion_pink": "v",
    "drink_potion_cyan": "b",
    "drink_potion_yellow": "n",
    "level_up_dexterity": "]",
    "level_up_strength": "-",
    "level_up_intelligence": "=",
}
_TOOL_MATERIALS = {CLASSIC: ("wood", "stone", "iron"), FULL: ("wood", "stone", "iron", "diamond")}


def keys_by_action(env_name: str) -> dict[str, str]:
    """Return the key for each action of a Craftax game, in the order in which the page shows them."""
    game = CRAFTAX_GAMES[env_name].symbolic
    tool_actions = [f"make_{material}_{tool}" for tool in ("pickaxe", "sword") for material in _TOOL_MATERIALS[game]]

    keys = dict(_SHARED_KEYS)
    for digit, action in enumerate(tool_actions, start=1):
        keys[action] = str(digit)
    if game == FULL:
        keys |= _FULL_GAME_KEYS
    return keys


class Recording:
    """A recording has one game in play, and adds its games to a dataset and its marked steps to a file of examples.

    A game's journal is `game-N.playing` until the game is in the dataset, and then `game-N.done`.
    """

    def __init__(
        self,
        home: Home,
        name: str,
        settings: EnvSettings,
        device: str,
        shard_count: int,
        add_game: Callable[[RecordedGame], int],
    ) -> None:
        """Start a game, or carry on with one that a killed recorder left.

        `add_game` adds a game to the dataset, and returns the dataset's new `shard_count`.
        """
        self.name = name
        self.shard_count = shard_count
        self._settings = settings
        self._device = device
        self._add_game = add_game
        self._folder = home.recording(name)
        self.examples = ExamplesFile(self._folder / EXAMPLES)

        unfinished_journal = max(self._folder.glob("game-*.playing"), default=None)
        self.game = LiveGame(unfinished_journal, device) if unfinished_journal else self._begin_game()
        if self.game.settings.name != settings.name:
            raise BadInput(
                f"{name} has a game of {self.game.settings.name} in play. Choose another --name.", field="name"
            )
        if self.game.end:
            self.next_game()

    def act(self, action: int) -> None:
        """Take a step, and add the game to the dataset if that ends it."""
        if self.game.end:
            raise BadInput("This game is over. Start a new one.")
        self.game.act(action)
        if self.game.end:
            self.save_game()

    def mark_example(self, note: str) -> None:
        """Save the last step as an example with this note. A step that is marked again stays one example."""
        if not self.game.actions:
            raise BadInput("Take a step first. An example is the last step, with your note on it.")
        self.examples.mark(self.game.last_step_as_example(note))

    def next_game(self) -> None:
        """Save the game in play, and start another."""
        self.save_game()
        self.game = self._begin_game()

    def save_game(self) -> None:
        """Add the game to the dataset, unless it has no steps or is there already. If it is not over, it is `cut`."""
        journal = self.game.journal
        if not self.game.actions:
            journal.unlink(missing_ok=True)
        elif journal.exists():
            self.shard_count = self._add_game(self.game.as_recorded())
            journal.rename(journal.with_suffix(".done"))

    def _begin_game(self) -> LiveGame:
        suffixes = [path.stem.removeprefix("game-") for path in self._folder.glob("game-*")]
        last_number = max((int(suffix) for suffix in suffixes if suffix.isdecimal()), default=-1)
        return LiveGame.begin(self._folder / f"game-{last_number + 1}.playing", self._settings, self._device)


def serve_recorder(recording: Recording, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serve the recorder's page until interrupted, after giving its address to `on_ready`."""
    recording.game.warm_up()
    keys = keys_by_action(recording.game.settings.name)
    html = render_page(
        "data/recording/page.html.jinja", name=recording.name, keys=keys, max_note_length=_MAX_NOTE_LENGTH
    )
    serve_page(listener, html, functools.partial(_handle_request, recording), on_ready)


def _handle_request(recording: Recording, request: Any) -> dict[str, Any]:
    """Do what the page asks for, and return what it is to show next."""
    action_names = recording.game.env.spec.action_names
    match request:
        case {"action": str(name)} if name in action_names:
            recording.act(action_names.index(name))
        case {"edit": str(example_id), "to": str(note)} if len(note) <= _MAX_NOTE_LENGTH:
            recording.examples.set_note(example_id, note.strip())
        case {"remove": str(example_id)}:
            recording.examples.remove(example_id)
        case {"note": str(note)} if len(note) <= _MAX_NOTE_LENGTH:
            recording.mark_example(note.strip())
        case {"new_game": True}:
            recording.next_game()
        case {"look": True}:
            pass
        case _:
            raise BadInput(
                f"Send action, note, edit, remove, new_game or look. A note has at most {_MAX_NOTE_LENGTH} characters."
            )
    return _page_state(recording)


def _page_state(recording: Recording) -> dict[str, Any]:
    game = recording.game
    return {
        "picture": picture_uri(game.world.pictures([0])[0]),
        "scene": game.env.describe(game.world.observations)[0].brief,
        "steps": len(game.actions),
        "last": game.env.spec.action_names[game.actions[-1]] if game.actions else None,
        "earned": sum(game.rewards),
        "achievements": game.world.achievements(0),
        "end": game.end,
        "games": recording.shard_count,
        "examples": recording.examples.listed(),
    }
