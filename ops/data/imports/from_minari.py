"""A Minari dataset, read by Minari's own storage. None of the code that it names is run."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from ops.data.imports.archive import BadFile
from ops.data.imports.repeats import changed_since_import, episode_digest, find_run, how_to_start_again
from ops.data.imports.replay import has_pictures
from ops.data.imports.settings import (
    UNKNOWN_GAME,
    ImportedShard,
    MinariRecipe,
    OtherGame,
    Source,
    Start,
    codec_of,
    sides_of,
)
from ops.envs.gymnasium_env import register_games_for
from ops.envs.settings import GAMES, GYMNASIUM_VIEW, NO_TIME_LIMIT
from ops.envs.spaces import Flattener, action_count_of
from resources import plugins
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import progress_bar
from resources.store.observations import ObservationCodec, is_frame
from resources.store.trajectories import Episode, ending

_OF_ONE_RUN = ("render_mode",)
_VERSIONS_BEFORE_JPEG = ("0.5.0", "0.5.1", "0.5.2")
_NO_SEED = (
    "its frames are lossy JPEG, and episode {} has no seed from which the game can draw them again. Policies would "
    "learn on other frames than they are evaluated on. Record it with jpeg_encoding=False, or import it with "
    "--no-replay and use a game that compresses its frames too"
)


class CheckedEpisode(NamedTuple):
    digest: bytes
    steps: int
    has_start: bool


class MinariSource:
    def __init__(self, folder: Path, replays: bool) -> None:
        """`folder` has the `metadata.json`. Without `replays`, its episodes are taken just as they are stored."""
        self.folder = folder
        with self._reading("it"):
            self._about = MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= self._about.keys():  # Minari would make its environment
                raise BadFile(folder, "its metadata.json has no spaces. Save it again with Minari 0.5 or later")
            self._storage = _open_storage(folder, self._about)
            space = self._storage.observation_space
            try:
                self._flattener = Flattener(space)
                self._actions = action_count_of(self._storage.action_space)
            except ValueError as error:
                raise BadFile(folder, str(error)) from None
            spec = json.loads(self._about.get("env_spec") or "{}")
            self.environment, time_limit = _game_of(spec)
        self.needs_replay = replays and self._storage.jpeg_encoding and has_pictures(space)
        self._other: OtherGame | None = None
        craftax_game = _craftax_game_with(self._flattener.codec.size, sides_of(space.shape), self._actions)
        if craftax_game and self.environment in (UNKNOWN_GAME, craftax_game):
            self.environment = craftax_game
        else:
            about = {"actions": self._actions, "time_limit": time_limit, "is_jpeg": self.needs_replay}
            self._other = OtherGame.of(_codec_for(space, self._flattener), space.shape, **about)
        self.codec = codec_of(self.environment, self._other)
        # The seeds of Craftline's view of a game are not those of the game itself.
        self._has_games_seeds = replays and self._other is not None and spec.get("entry_point") != GYMNASIUM_VIEW

    def check(self) -> list[CheckedEpisode]:
        """Read every episode, so that a fault anywhere is found before any is imported."""
        with self._reading("it"):
            numbers, stated_steps = range(self._about["total_episodes"]), self._about["total_steps"]
        checked = []
        with progress_bar("checking", len(numbers), "episodes") as advance:
            for number, episode, start in zip(numbers, self.episodes(numbers), self.starts(numbers), strict=True):
                if self.needs_replay and start is None:
                    raise BadFile(self.folder, _NO_SEED.format(number))
                with self._reading(f"episode {number}"):
                    self.codec.pack(episode.observations)
                checked.append(CheckedEpisode(episode_digest(episode), len(episode), start is not None))
                advance(1)
        if not checked:
            raise BadFile(self.folder, "it has no episodes")
        steps = sum(episode.steps for episode in checked)
        if steps != stated_steps:
            problem = f"Minari reads {steps:,} steps of it, but its metadata.json says {stated_steps:,}"
            raise BadFile(self.folder, problem)
        return checked

    def recipe_for(self, numbers: range, checked: Sequence[CheckedEpisode], digest: str) -> MinariRecipe:
        """Make the recipe of a shard with these episodes. `digest` is that of the dataset's folder."""
        return MinariRecipe(
            environment=self.environment,
            other_game=self._other,
            files=(Source(name=str(self._about.get("dataset_id")), sha256=digest, num_envs=1, is_continued=False),),
            first_own=0,
            episodes=(numbers.start, numbers.stop),
            steps=sum(checked[number].steps for number in numbers),
            has_starts=any(checked[number].has_start for number in numbers),
            label_width=None,
            texts=(),
            skipped=(),
        )

    def starts(self, numbers: range) -> list[Start | None]:
        """Give each episode's seed and options, where Minari kept them."""
        if not self._has_games_seeds:
            return [None] * len(numbers)
        with self._reading("the list of its episodes"):
            return list(map(_start_of, self._storage.get_episode_metadata(numbers)))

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
        if self.codec.frame_shape and not -0.01 <= observations.min() <= observations.max() <= 1.01:
            raise ValueError(f"its frames run from {observations.min():g} to {observations.max():g}, not from 0 to 1")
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


def _open_storage(folder: Path, about: Mapping[str, Any]) -> MinariStorage:
    """Minari takes the frames of any dataset that doesn't say otherwise for JPEG, even if it predates that form."""
    storage = MinariStorage.read(folder)
    if "jpeg_encoding" not in about and about.get("minari_version") in _VERSIONS_BEFORE_JPEG:
        return type(storage)(folder, storage.observation_space, storage.action_space, jpeg_encoding=False)
    return storage


def _craftax_game_with(size: int, sides: tuple[int, ...], actions: int) -> str | None:
    for name, game in GAMES.items():
        if (math.prod(game.shape), game.actions) == (size, actions) and sides in ((), game.shape):
            return name
    return None


def _codec_for(space: Any, flattener: Flattener) -> ObservationCodec:
    """Pictures of floats from 0 to 1, as exports have them, are frames too."""
    is_picture = isinstance(space, gymnasium.spaces.Box) and is_frame(space.shape)
    if is_picture and space.dtype.kind == "f" and (space.low == 0).all() and (space.high == 1).all():
        return replace(flattener.codec, frame_shape=space.shape)
    return flattener.codec


def _start_of(about: Mapping[str, Any]) -> Start | None:
    if about.get("seed") is None:
        return None
    options = json.loads(json.dumps(about.get("options"), default=lambda array: array.tolist()))  # HDF5 gives NumPy's
    return Start(int(about["seed"]), options)


def _by_step(stored: Any) -> Sequence[Any]:
    """Minari keeps each part of an observation as a sequence of its own."""
    if isinstance(stored, Mapping):
        return [dict(zip(stored, parts, strict=True)) for parts in zip(*map(_by_step, stored.values()), strict=True)]
    return list(zip(*map(_by_step, stored), strict=True)) if isinstance(stored, tuple) else stored


def _game_of(spec: Mapping[str, Any]) -> tuple[str, int | None]:
    """Its name, and its time limit if that is unusual. A changed game gets a name that is no id, and says how."""
    if spec.get("entry_point") == GYMNASIUM_VIEW:
        name = UNKNOWN_GAME if plugins.is_reference(spec["kwargs"]["name"]) else spec["kwargs"]["name"]
        return _with_changes(name, _wrappers_in(spec)), spec["kwargs"]["time_limit"]
    if not (name := spec.get("id")):
        return UNKNOWN_GAME, None
    register_games_for(name)
    limit = None if spec["max_episode_steps"] == NO_TIME_LIMIT else spec["max_episode_steps"]
    changes = _wrappers_in(spec)
    if usual := gymnasium.registry.get(name):
        arguments = json.loads(json.dumps(usual.kwargs, default=repr))
        given = {key: own for key, own in spec["kwargs"].items() if key not in _OF_ONE_RUN}
        changes += [f"{key}={own}" for key, own in given.items() if own != arguments.get(key, ...)]
        limit = None if limit == usual.max_episode_steps else limit
    return _with_changes(name, changes), limit


def _wrappers_in(spec: Mapping[str, Any]) -> list[str]:
    return [wrapper["name"] for wrapper in spec["additional_wrappers"] if wrapper["name"] != "RecordEpisodeStatistics"]


def _with_changes(name: str, changes: Sequence[str]) -> str:
    return f"{name} with {', '.join(changes)}" if changes else name


# From Minari datasets to the recipes of shards, for the episodes that an import doesn't have yet.


log = logging.getLogger(__name__)


class MinariPlanner:
    """Plans what to add to one import."""

    def __init__(
        self,
        name: str,
        shards: Sequence[ImportedShard],
        episodes_of: Callable[[ImportedShard], Iterable[Episode]],
        replays: bool,
    ) -> None:
        """`shards` are those that the import has, and `episodes_of` reads one from the store."""
        self._name, self._shards, self._episodes_of, self._replays = name, shards, episodes_of, replays

    def plan(self, folders: Mapping[str, str], shard_steps: int) -> list[MinariRecipe]:
        """Give the new shards' recipes. `folders` has each dataset's path, by its digest."""
        datasets = {digest: MinariSource(Path(folder), self._replays) for digest, folder in folders.items()}
        first = self._shards[0].recipe if self._shards else next(iter(datasets.values()))
        checked: dict[str, list[CheckedEpisode]] = {}
        for digest, dataset in datasets.items():
            shards_of_it = [shard for shard in self._shards if digest in shard.locations]
            for shard in shards_of_it:
                self._require_same_replay(dataset, shard)
            if shards_of_it:
                continue
            if (dataset.environment, dataset.codec) != (first.environment, first.codec):
                problem = f"it is of another game than {self._name}'s first files. Choose another --name"
                raise BadFile(dataset.folder, problem)
            checked[digest] = dataset.check()

        planned_runs: list[list[bytes]] = []
        recipes: dict[str, list[MinariRecipe]] = {}
        # The parts of a combined dataset come before it, since they are smaller.
        for digest in sorted(checked, key=lambda digest: len(checked[digest])):
            episodes = checked[digest]
            new_numbers = self._new_episodes(datasets[digest], episodes, planned_runs)
            spans = list(_spans(new_numbers, episodes, shard_steps))
            recipes[digest] = [datasets[digest].recipe_for(span, episodes, digest) for span in spans]
            planned_runs += [[episodes[number].digest for number in span] for span in spans]
        return [recipe for digest in checked for recipe in recipes[digest]]

    def _new_episodes(
        self, dataset: MinariSource, episodes: Sequence[CheckedEpisode], planned_runs: Sequence[Sequence[bytes]]
    ) -> list[int]:
        """Give the numbers of the episodes that are in no stored or planned shard."""
        unclaimed: list[bytes | None] = [episode.digest for episode in episodes]

        def claim(run: Iterable[bytes]) -> bool:
            found = find_run(run, unclaimed)
            for number in found or ():
                unclaimed[number] = None
            return found is not None

        for shard in self._shards:
            if isinstance(shard.recipe, MinariRecipe) and claim(map(episode_digest, self._episodes_of(shard))):
                self._require_same_replay(dataset, shard)
            elif str(dataset.folder) in shard.locations.values():
                raise changed_since_import(dataset.folder, self._name)
        for run in planned_runs:
            claim(run)
        if None in unclaimed:
            log.warning("Left out %s episodes of %s: %s has them.", unclaimed.count(None), dataset.folder, self._name)
        return [number for number, digest in enumerate(unclaimed) if digest is not None]

    def _require_same_replay(self, dataset: MinariSource, shard: ImportedShard) -> None:
        """Refuse to pass over episodes that the import treats otherwise than is now asked for."""
        is_replayed = isinstance(shard.recipe, MinariRecipe) and shard.recipe.has_starts
        if is_replayed and not self._replays:
            problem = f"{self._name} has its episodes already, and replays them. For --no-replay"
        elif dataset.needs_replay and not is_replayed:
            problem = f"{self._name} has its frames as lossy JPEG. Give --no-replay to keep them so. For exact ones"
        else:
            return
        raise BadFile(dataset.folder, f"{problem}, {how_to_start_again(self._name)}")


def _spans(numbers: Sequence[int], episodes: Sequence[CheckedEpisode], shard_steps: int) -> Iterator[range]:
    """Split episodes into runs of consecutive ones, with about `shard_steps` steps in each."""
    first = steps = 0
    for place, number in enumerate(numbers):
        steps_before = steps
        steps += episodes[number].steps
        is_full = steps // shard_steps > steps_before // shard_steps
        if is_full or place + 1 == len(numbers) or numbers[place + 1] != number + 1:
            yield range(numbers[first], number + 1)
            first = place + 1
