"""A Minari dataset, read by Minari's own storage. None of the code that it names is run."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from ops.data.imports.archive import BadFile
from ops.data.imports.settings import UNKNOWN_GAME, MinariRecipe, OtherGame, Source, codec_of
from ops.envs.gymnasium_env import register_games_for
from ops.envs.settings import GAMES, GYMNASIUM_VIEW, NO_TIME_LIMIT
from ops.envs.spaces import Flattener, action_count_of
from resources import plugins
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import progress_bar
from resources.store.trajectories import Episode, ending

_OF_ONE_RUN = ("render_mode",)


class MinariSource:
    def __init__(self, folder: Path) -> None:
        """`folder` has the `metadata.json`."""
        self.folder = folder
        with self._reading("it"):
            self._about = MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= self._about.keys():  # Minari would make its environment
                raise BadFile(folder, "its metadata.json has no spaces. Save it again with Minari 0.5 or later")
            self._storage = MinariStorage.read(folder)
            try:
                self._flattener = Flattener(self._storage.observation_space)
                actions = action_count_of(self._storage.action_space)
            except ValueError as error:
                raise BadFile(folder, str(error)) from None
            self.environment, time_limit = _game_of(json.loads(self._about.get("env_spec") or "{}"))
        codec = self._flattener.codec
        alike = [name for name, game in GAMES.items() if (math.prod(game.shape), game.actions) == (codec.size, actions)]
        if alike and self.environment in (UNKNOWN_GAME, alike[0]):
            self.environment = alike[0]
        is_craftax = [self.environment] == alike
        self._other = None if is_craftax else OtherGame.of(codec, actions=actions, time_limit=time_limit)
        self._actions = actions

    def plan_shards(self, digest: str, shard_steps: int) -> list[MinariRecipe]:
        """It reads every episode, so that a fault anywhere is found before any is imported."""
        lengths: list[int] = []
        codec = codec_of(self.environment, self._other)
        with progress_bar("checking", self._about["total_episodes"], "episodes") as advance:
            for episode in self.episodes(range(self._about["total_episodes"])):
                with self._reading(f"episode {len(lengths)}"):
                    codec.pack(episode.observations)
                lengths.append(len(episode))
                advance(1)
        if not lengths:
            raise BadFile(self.folder, "it has no episodes")
        if sum(lengths) != (stated := self._about["total_steps"]):
            raise BadFile(
                self.folder, f"Minari reads {sum(lengths):,} steps of it, but its metadata.json says {stated:,}"
            )
        source = Source(name=str(self._about.get("dataset_id")), sha256=digest, num_envs=1, is_continued=False)
        shared: dict[str, Any] = {
            "environment": self.environment,
            "other_game": self._other,
            "files": (source,),
            "first_own": 0,
        }
        shared |= {"label_width": None, "texts": (), "skipped": ()}
        firsts = np.flatnonzero(np.diff((np.cumsum(lengths) - lengths) // shard_steps, prepend=-1)).tolist()
        spans = zip(firsts, [*firsts[1:], len(lengths)], strict=True)
        return [MinariRecipe.model_validate(shared | {"episodes": s, "steps": sum(lengths[slice(*s)])}) for s in spans]

    def episodes(self, numbers: range) -> Iterator[Episode]:
        for number in numbers:
            with self._reading(f"episode {number}"):
                [stored] = self._storage.get_episodes([number])
                episode = self._episode(stored)
            yield episode

    def _episode(self, stored: Mapping[str, Any]) -> Episode:
        actions, rewards = np.ravel(stored["actions"]), np.ravel(stored["rewards"]).astype(np.float32)
        terminated, truncated = (np.ravel(stored[key]).astype(bool) for key in ("terminations", "truncations"))
        observations = np.stack(list(map(self._flattener.flatten, _by_step(stored["observations"]))))
        if not 0 < len(actions) == len(rewards) == len(terminated) == len(truncated) == len(observations) - 1:
            raise ValueError(
                f"it has {len(observations)} observations, {len(actions)} actions and {len(rewards)} rewards"
            )
        if not (np.isfinite(observations).all() and np.isfinite(rewards).all()):
            raise ValueError("an observation or a reward is NaN or infinite")
        if not np.isin(actions, np.arange(self._actions)).all():
            raise ValueError(f"an action is not one of 0 to {self._actions - 1}")
        if (terminated | truncated)[:-1].any():
            raise ValueError("it goes on after it has ended")
        unknown = np.full(len(actions), np.nan, np.float32)
        return Episode(
            observations, actions.astype(np.int32), rewards, unknown, ending(terminated[-1], truncated[-1]), None
        )

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except BadFile:
            raise
        except Exception as error:  # HDF5, Arrow and Minari each raise their own
            cause = error.message if isinstance(error, CraftlineError) else one_line(error)
            raise BadFile(self.folder, f"{part} can't be read as Minari's ({cause}). Copy or write it again") from error


def _by_step(stored: Any) -> Sequence[Any]:
    """Minari keeps each part of an observation as a sequence of its own."""
    if isinstance(stored, Mapping):
        return [dict(zip(stored, parts, strict=True)) for parts in zip(*map(_by_step, stored.values()), strict=True)]
    return list(zip(*map(_by_step, stored), strict=True)) if isinstance(stored, tuple) else stored


def _game_of(spec: Mapping[str, Any]) -> tuple[str, int | None]:
    """Its name, and its time limit if that is unusual. A changed game gets a name that is no id, and says how."""
    if spec.get("entry_point") == GYMNASIUM_VIEW:
        name = spec["kwargs"]["name"]
        return UNKNOWN_GAME if plugins.is_reference(name) else name, spec["kwargs"]["time_limit"]
    if not (name := spec.get("id")):
        return UNKNOWN_GAME, None
    register_games_for(name)
    limit = None if spec["max_episode_steps"] == NO_TIME_LIMIT else spec["max_episode_steps"]
    changes = [own["name"] for own in spec["additional_wrappers"] if own["name"] != "RecordEpisodeStatistics"]
    if usual := gymnasium.registry.get(name):
        arguments = json.loads(json.dumps(usual.kwargs, default=repr))
        given = {key: own for key, own in spec["kwargs"].items() if key not in _OF_ONE_RUN}
        changes += [f"{key}={own}" for key, own in given.items() if own != arguments.get(key, ...)]
        limit = None if limit == usual.max_episode_steps else limit
    return f"{name} with {', '.join(changes)}" if changes else name, limit
