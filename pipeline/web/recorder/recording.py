"""A recording: the game in play, and the dataset and the examples that its games add to."""

from collections.abc import Callable
from pathlib import Path

from ops.data.recording.game import Game, append_line
from ops.data.recording.settings import EXAMPLES, Played
from ops.envs.settings import EnvSettings
from resources.errors import BadInput
from resources.home.layout import Home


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
