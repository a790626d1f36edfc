"""A game in play. Each step is on disk before it is shown, so nothing that was seen can be lost."""

import json
import os
import secrets
from pathlib import Path
from typing import Any, Self

import numpy as np

from ops.data.recording.replaying import digest_of
from ops.data.recording.settings import Played
from ops.envs.loading import load_environment
from ops.envs.settings import GAMES, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from resources.errors import BadInput
from resources.files import write_atomically
from resources.store.trajectories import End, ending


def append_line(path: Path, entry: Any) -> None:
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        separator = b"" if file.read(1) in (b"", b"\n") else b"\n"  # an editor may have dropped the last newline
        file.write(separator + json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


class Game:
    """Its journal has a line with the world, and then a line for each action."""

    def __init__(self, journal: Path, device: str) -> None:
        """Catches up with the journal."""
        self.journal = journal
        self.settings, self._key, actions = _read(journal)
        symbolic = EnvSettings.part_of(self.settings, name=GAMES[self.settings.name].symbolic)  # the same worlds
        self.env = load_environment(symbolic, {}, device)
        self.world = JaxVectorEnv(self.env, [np.array(self._key, np.uint32)])
        self.actions: list[int] = []
        self.rewards: list[float] = []
        self.end: End | None = None
        self._before = self.world.observations
        for action in actions:
            self._step(action)

    @classmethod
    def begin(cls, journal: Path, settings: EnvSettings, device: str) -> Self:
        header = {"env": settings.model_dump(), "key": [secrets.randbits(32), secrets.randbits(32)]}
        write_atomically(journal, json.dumps(header).encode() + b"\n")
        return cls(journal, device)

    def warm_up(self) -> None:
        """Compile now, so that the first key is answered at once."""
        spare = JaxVectorEnv(self.env, list(self.world.keys))
        spare.step(np.zeros(1))
        spare.pictures([0])

    def act(self, action: int) -> None:
        append_line(self.journal, action)
        self._step(action)

    def example(self, note: str) -> dict[str, Any]:
        """The last step, as a line of `examples.jsonl`."""
        before, after = self.env.describe(np.concatenate([self._before, self.world.observations]))
        return {
            "game": self.journal.stem,
            "step": len(self.actions) - 1,
            "reasoning": note,
            "action_id": self.actions[-1],
            "action_name": self.env.spec.action_names[self.actions[-1]],
            "before_state_raw": before.text,
            "before_state_filtered": before.brief,
            "after_state_raw": after.text,
            "after_state_filtered": after.brief,
        }

    def played(self) -> Played:
        actions = bytes(self.actions).hex()
        return Played(env=self.settings, key=self._key, actions=actions, rewards_digest=digest_of(self.rewards))

    def _step(self, action: int) -> None:
        self._before = self.world.observations
        _, [reward], [terminated], [truncated] = self.world.step(np.array([action]))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.end = ending(terminated, truncated) if terminated or truncated else None


def _read(journal: Path) -> tuple[EnvSettings, tuple[int, int], list[int]]:
    whole, _, torn = journal.read_bytes().rpartition(b"\n")
    try:
        header, *actions = map(json.loads, whole.split(b"\n"))
        settings = EnvSettings(**header["env"])
        first, second = np.array(header["key"], np.uint32).tolist()
        if not all(type(action) is int and 0 <= action < GAMES[settings.name].actions for action in actions):
            raise ValueError
    except (ValueError, LookupError, TypeError, OverflowError):
        raise BadInput(
            f"{journal} is damaged. Restore it, or move it away to start a new game.", file=journal
        ) from None
    if torn:  # a crash in mid-write: that step was never shown
        write_atomically(journal, whole + b"\n")
    return settings, (first, second), actions
