"""A `LiveGame` is played by hand and kept in a journal, and `write_shard` turns the result into an ordinary shard.

Each step is on disk before it is shown, so nothing that was seen can be lost.

This is the game behind `craftline record`. A *world* is one copy of Craftax, which its random key decides, so the key
and the actions replay it. A *shard* is one piece of a dataset, and a *scene* is an observation in words.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypedDict

import numpy as np

from ops.data.recording.settings import RecordedGame
from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.envs.settings import CRAFTAX_GAMES, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from resources.errors import BadInput, CraftlineError
from resources.files import write_atomically
from resources.store.manifest import Summary
from resources.store.observations import PackedObservations
from resources.store.trajectories import End, PackedEpisode, TrajectoryWriter, episode_end, summarise_shard


class MarkedStep(TypedDict):
    """A marked step is one line of `examples.jsonl`: an action, why it was taken, and the scenes around it."""

    game: str
    step: int
    reasoning: str
    action_id: int
    action_name: str
    before_state_raw: str
    before_state_filtered: str
    after_state_raw: str
    after_state_filtered: str


class LiveGame:
    """A live game is one Craftax world that a person plays, step by step.

    Its journal has a line of JSON with the world's settings and key, and then a line for each action.
    """

    def __init__(self, journal: Path, device: str) -> None:
        """Open the game in this journal, and play the actions that it already has."""
        self.journal = journal
        self.settings, self._key, earlier_actions = _read_journal(journal)

        # A pixel game has the same worlds as its symbolic twin, whose observations can be described.
        symbolic_settings = EnvSettings.part_of(self.settings, name=CRAFTAX_GAMES[self.settings.name].symbolic)
        self.env = load_environment(symbolic_settings, {}, device)
        self.world = JaxVectorEnv(self.env, [np.array(self._key, np.uint32)])

        self.actions: list[int] = []
        self.rewards: list[float] = []
        self.end: End | None = None
        self._previous_observations = self.world.observations
        for action in earlier_actions:
            self._step(action)

    @classmethod
    def begin(cls, journal: Path, settings: EnvSettings, device: str) -> Self:
        """Start a game in a random world, with a new journal."""
        header = {"env": settings.model_dump(), "key": [secrets.randbits(32), secrets.randbits(32)]}
        write_atomically(journal, json.dumps(header).encode() + b"\n")
        return cls(journal, device)

    def warm_up(self) -> None:
        """Compile the game's step and picture now, so that the first key press is answered at once."""
        spare_world = JaxVectorEnv(self.env, list(self.world.keys))
        spare_world.step(np.zeros(1))
        spare_world.pictures([0])

    def act(self, action: int) -> None:
        """Save the action to the journal, and then take it."""
        append_json_line(self.journal, action)
        self._step(action)

    def last_step_as_example(self, note: str) -> MarkedStep:
        """Return the last step, with the person's note as its reasoning."""
        before, after = self.env.describe(np.concatenate([self._previous_observations, self.world.observations]))
        return MarkedStep(
            game=self.journal.stem,
            step=len(self.actions) - 1,
            reasoning=note,
            action_id=self.actions[-1],
            action_name=self.env.spec.action_names[self.actions[-1]],
            before_state_raw=before.text,
            before_state_filtered=before.brief,
            after_state_raw=after.text,
            after_state_filtered=after.brief,
        )

    def as_recorded(self) -> RecordedGame:
        """Return what is needed to replay the game as far as it has gone."""
        return RecordedGame(
            env=self.settings,
            key=self._key,
            actions=bytes(self.actions).hex(),
            rewards_digest=_rewards_digest(self.rewards),
        )

    def _step(self, action: int) -> None:
        self._previous_observations = self.world.observations
        _, [reward], [terminated], [truncated] = self.world.step(np.array([action]))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.end = episode_end(terminated, truncated) if terminated or truncated else None


def append_json_line(path: Path, entry: Any) -> None:
    """Append a line of JSON to a file, and return once it is on disk."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        last_byte = file.read(1)
        separator = b"" if last_byte in (b"", b"\n") else b"\n"  # an editor may have dropped the last newline
        file.write(separator + json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


class _Journal(NamedTuple):
    settings: EnvSettings
    key: tuple[int, int]
    actions: list[int]


def _read_journal(path: Path) -> _Journal:
    """Read a game's journal, and remove a last line that was only partly written."""
    complete_lines, _, partial_line = path.read_bytes().rpartition(b"\n")
    try:
        header, *actions = [json.loads(line) for line in complete_lines.split(b"\n")]
        settings = EnvSettings(**header["env"])
        first_word, second_word = np.array(header["key"], np.uint32).tolist()
        for action in actions:
            if type(action) is not int or not 0 <= action < CRAFTAX_GAMES[settings.name].actions:
                raise ValueError
    except (ValueError, LookupError, TypeError, OverflowError):
        raise BadInput(f"{path} is damaged. Restore it, or move it away to start a new game.", file=path) from None

    if partial_line:  # a crash in mid-write: that step was never shown
        write_atomically(path, complete_lines + b"\n")
    return _Journal(settings, (first_word, second_word), actions)


def write_shard(game: RecordedGame, folder: Path, device: str) -> Summary:
    """Replay a recorded game, and write it to the folder as a shard of one episode."""
    env = load_environment(game.env, {}, device)
    writer = TrajectoryWriter(folder, game.env.name, env.spec.codec, env.spec.action_count)
    writer.add(_replay(env, game))
    return summarise_shard(writer.close())


def _replay(env: Environment, game: RecordedGame) -> PackedEpisode:
    key = np.array(game.key, np.uint32)
    actions = np.frombuffer(bytes.fromhex(game.actions), np.uint8).astype(np.int32)
    world = JaxVectorEnv(env, [key])
    codec = env.spec.codec

    observations = [codec.pack(world.observations)]
    rewards = []
    for action in actions:
        outcome = world.step(action[None])
        observations.append(codec.pack(outcome.observations))
        rewards.append(float(outcome.rewards[0]))

    if _rewards_digest(rewards) != game.rewards_digest:
        raise CraftlineError(
            "A recorded game replays differently here. Use the device and libraries that it was played with."
        )
    return PackedEpisode(
        observations=PackedObservations.join(observations),
        actions=actions,
        rewards=np.array(rewards, np.float32),
        log_probs=np.full(len(actions), np.nan, np.float32),
        end=episode_end(outcome.terminated[0], outcome.truncated[0]),
        key=key,
    )


def _rewards_digest(rewards: Sequence[float]) -> str:
    """Hash the rewards, rounded to thousandths."""
    thousandths = np.round(np.multiply(rewards, 1000)).astype("<i8")
    return hashlib.sha256(thousandths.tobytes()).hexdigest()[:16]
