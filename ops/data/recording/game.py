"""A game in play. Each step is on disk before it is shown, so nothing that was seen can be lost."""

import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ops.data.recording.settings import Played
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.settings import GAMES, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from resources.errors import BadInput, CraftlineError
from resources.files import write_atomically
from resources.store.manifest import Summary
from resources.store.observations import Packed
from resources.store.trajectories import End, PackedEpisode, TrajectoryWriter, ending, summary_of

# Turning a recorded game into an ordinary episode.


def digest_of(rewards: Sequence[float]) -> str:
    return hashlib.sha256(np.round(np.multiply(rewards, 1000)).astype("<i8").tobytes()).hexdigest()[:16]


def write_game(game: Played, folder: Path, device: str) -> Summary:
    env = load_environment(game.env, {}, device)
    writer = TrajectoryWriter(folder, game.env.name, env.spec.codec, env.spec.action_count)
    writer.add(_replayed(env, game))
    return summary_of(writer.close())


def _replayed(env: Environment, game: Played) -> PackedEpisode:
    key = np.array(game.key, np.uint32)
    actions = np.frombuffer(bytes.fromhex(game.actions), np.uint8).astype(np.int32)
    world, codec = JaxVectorEnv(env, [key]), env.spec.codec
    seen, rewards = [codec.pack(world.observations)], []
    for action in actions:
        stepped = world.step(action[None])
        seen.append(codec.pack(stepped.observations))
        rewards.append(float(stepped.rewards[0]))
    if digest_of(rewards) != game.rewards_digest:
        raise CraftlineError(
            "A recorded game replays differently here. Use the device and libraries that it was played with."
        )
    return PackedEpisode(
        observations=Packed.join(seen),
        actions=actions,
        rewards=np.array(rewards, np.float32),
        log_probs=np.full(len(actions), np.nan, np.float32),
        end=ending(stepped.terminated[0], stepped.truncated[0]),
        key=key,
    )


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
