"""A Minari dataset is read and checked by a `MinariSource`, and split into shards by a `MinariPlanner`.

It is read through Minari's own storage classes, and none of the code that it names is run.

An *import* is the data that `craftline import` has taken in under one name. A *shard* is one piece of it, with
consecutive episodes of one dataset, and its *recipe* says which. To *replay* an episode is to play its actions again
from its seed. A *codec* says how observations are packed for storage.
"""

import json
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from minari.dataset.minari_storage import MinariStorage

from ops.data.imports.archive import BadFile
from ops.data.imports.repeats import changed_since_import, episode_digest, find_subsequence, how_to_start_again
from ops.data.imports.replay import has_pictures
from ops.data.imports.settings import (
    UNKNOWN_GAME,
    ImportedShard,
    MinariRecipe,
    OtherGame,
    ResetArguments,
    SourceFile,
    codec_of,
    sides_of,
)
from ops.envs.gymnasium_env import register_games_for
from ops.envs.settings import CRAFTAX_GAMES, GYMNASIUM_VIEW, NO_TIME_LIMIT
from ops.envs.spaces import Flattener, action_count_of
from resources import plugins
from resources.errors import CraftlineError, one_line
from resources.runtime.progress import progress_bar
from resources.store.observations import ObservationCodec, is_frame
from resources.store.trajectories import Episode, episode_end

log = logging.getLogger(__name__)

_VERSIONS_BEFORE_JPEG = ("0.5.0", "0.5.1", "0.5.2")
_JPEG_WITHOUT_SEED = (
    "its frames are lossy JPEG, and episode {} has no seed from which the game can draw them again. Policies would "
    "learn on other frames than they are evaluated on. Record it with jpeg_encoding=False, or import it with "
    "--no-replay and use a game that compresses its frames too"
)


class CheckedEpisode(NamedTuple):
    """Checking an episode leaves what is needed to plan its shard."""

    digest: bytes
    steps: int
    has_seed: bool


class MinariSource:
    """A source is one Minari dataset on disk. Any fault that is found in it raises `BadFile`."""

    def __init__(self, folder: Path, replays: bool) -> None:
        """Open the dataset whose `metadata.json` is in `folder`.

        Without `replays`, its episodes are taken just as they are stored, and will never be played again in the game.
        """
        self.folder = folder
        with self._reading("it"):
            self._metadata = MinariStorage.read_raw_metadata(folder)
            self._storage = _open_storage(folder, self._metadata)
            space = self._storage.observation_space
            try:
                self._flattener = Flattener(space)
                self._action_count = action_count_of(self._storage.action_space)
            except ValueError as error:
                raise BadFile(folder, str(error)) from None
            env_spec = json.loads(self._metadata.get("env_spec") or "{}")
            self.environment, time_limit = _name_and_time_limit(env_spec)

        # JPEG is lossy, so the exact frames can only be had by playing the episodes again.
        self.needs_replay = replays and self._storage.jpeg_encoding and has_pictures(space)

        self._other_game: OtherGame | None = None
        craftax_game = _matching_craftax_game(self._flattener.codec.size, sides_of(space.shape), self._action_count)
        if craftax_game and self.environment in (UNKNOWN_GAME, craftax_game):
            self.environment = craftax_game
        else:
            self._other_game = OtherGame.of(
                _codec_for(space, self._flattener),
                space.shape,
                actions=self._action_count,
                time_limit=time_limit,
                is_jpeg=self.needs_replay,
            )
        self.codec = codec_of(self.environment, self._other_game)

        # The seeds of Craftline's Gymnasium view of a game are not those of the game itself.
        is_craftlines_view = env_spec.get("entry_point") == GYMNASIUM_VIEW
        self._keeps_seeds = replays and self._other_game is not None and not is_craftlines_view

    def check(self) -> list[CheckedEpisode]:
        """Read every episode, so that a fault anywhere is found before any is imported."""
        with self._reading("it"):
            numbers = range(self._metadata["total_episodes"])
            stated_steps = self._metadata["total_steps"]

        checked = []
        with progress_bar("checking", len(numbers), "episodes") as advance:
            resets = self.reset_arguments(numbers)
            for number, episode, reset in zip(numbers, self.episodes(numbers), resets, strict=True):
                if self.needs_replay and reset is None:
                    raise BadFile(self.folder, _JPEG_WITHOUT_SEED.format(number))
                with self._reading(f"episode {number}"):
                    self.codec.pack(episode.observations)  # which refuses what can't be stored exactly
                checked.append(CheckedEpisode(episode_digest(episode), len(episode), has_seed=reset is not None))
                advance(1)

        if not checked:
            raise BadFile(self.folder, "it has no episodes")
        steps = sum(episode.steps for episode in checked)
        if steps != stated_steps:
            problem = f"Minari reads {steps:,} steps of it, but its metadata.json says {stated_steps:,}"
            raise BadFile(self.folder, problem)
        return checked

    def recipe_for(self, numbers: range, checked: Sequence[CheckedEpisode], folder_digest: str) -> MinariRecipe:
        """Make the recipe of a shard with these episodes. `checked` is what `check` returned."""
        dataset_id = str(self._metadata.get("dataset_id"))
        return MinariRecipe(
            environment=self.environment,
            other_game=self._other_game,
            files=(SourceFile(name=dataset_id, sha256=folder_digest, num_envs=1, is_continued=False),),
            first_own=0,
            episodes=(numbers.start, numbers.stop),
            steps=sum(checked[number].steps for number in numbers),
            has_starts=any(checked[number].has_seed for number in numbers),
            label_width=None,
            texts=(),
            skipped=(),
        )

    def reset_arguments(self, numbers: range) -> list[ResetArguments | None]:
        """Return each episode's seed and options, where Minari kept them and they can replay it."""
        if not self._keeps_seeds:
            return [None] * len(numbers)
        with self._reading("the list of its episodes"):
            return [_reset_arguments_in(metadata) for metadata in self._storage.get_episode_metadata(numbers)]

    def episodes(self, numbers: range) -> Iterator[Episode]:
        """Yield these episodes, with flat (T + 1, size) observations."""
        for number in numbers:
            with self._reading(f"episode {number}"):
                [stored] = self._storage.get_episodes([number])
                episode = self._to_episode(stored)
            yield episode

    def _to_episode(self, stored: Mapping[str, Any]) -> Episode:
        """Convert one of Minari's episodes, or raise `ValueError` if it is not sound."""
        actions = np.ravel(stored["actions"])
        rewards = np.ravel(stored["rewards"]).astype(np.float32)
        terminated = np.ravel(stored["terminations"]).astype(bool)
        truncated = np.ravel(stored["truncations"]).astype(bool)
        observations = np.stack([self._flattener.flatten(step) for step in _split_by_step(stored["observations"])])

        if not 0 < len(actions) == len(rewards) == len(terminated) == len(truncated) == len(observations) - 1:
            raise ValueError(
                f"it has {len(observations)} observations, {len(actions)} actions and {len(rewards)} rewards"
            )
        if not (np.isfinite(observations).all() and np.isfinite(rewards).all()):
            raise ValueError("an observation or a reward is NaN or infinite")
        if self.codec.frame_shape and (observations.min() < -0.01 or observations.max() > 1.01):
            raise ValueError(f"its frames run from {observations.min():g} to {observations.max():g}, not from 0 to 1")
        if not np.isin(actions, np.arange(self._action_count)).all():
            raise ValueError(f"an action is not one of 0 to {self._action_count - 1}")
        if (terminated | truncated)[:-1].any():
            raise ValueError("it goes on after it has ended")

        return Episode(
            observations=observations,
            actions=actions.astype(np.int32),
            rewards=rewards,
            log_probs=np.full(len(actions), np.nan, np.float32),
            end=episode_end(terminated[-1], truncated[-1]),
            key=None,
        )

    @contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        """Turn any error in the block into a `BadFile` that names this part of the dataset."""
        try:
            yield
        except BadFile:
            raise
        except Exception as error:  # HDF5, Arrow and Minari each raise their own
            cause = error.message if isinstance(error, CraftlineError) else one_line(error)
            raise BadFile(self.folder, f"{part} can't be read as Minari's ({cause}). Copy or write it again") from error


@dataclass(frozen=True)
class MinariPlanner:
    """The planner makes the recipes of shards for those episodes that one import doesn't have yet."""

    import_name: str
    shards: Sequence[ImportedShard]  # those that the import has
    read_episodes: Callable[[ImportedShard], Iterable[Episode]]  # from the store
    replays: bool  # false with --no-replay

    def plan(self, folders: Mapping[str, str], shard_steps: int) -> list[MinariRecipe]:
        """Return the new shards' recipes. `folders` has each dataset's path, by its digest."""
        datasets = {digest: MinariSource(Path(folder), self.replays) for digest, folder in folders.items()}
        episodes_by_dataset = self._check_new_datasets(datasets)

        # The parts of a combined dataset are planned before it, so that it adds only what they lack.
        smallest_first = sorted(episodes_by_dataset, key=lambda digest: len(episodes_by_dataset[digest]))
        planned_shards: list[list[bytes]] = []  # the digests of each one's episodes
        recipes_by_dataset: dict[str, list[MinariRecipe]] = {digest: [] for digest in episodes_by_dataset}
        for digest in smallest_first:
            dataset = datasets[digest]
            episodes = episodes_by_dataset[digest]
            new_numbers = self._new_episode_numbers(dataset, episodes, planned_shards)
            for numbers in _split_into_shards(new_numbers, episodes, shard_steps):
                recipes_by_dataset[digest].append(dataset.recipe_for(numbers, episodes, digest))
                planned_shards.append([episodes[number].digest for number in numbers])
        return [recipe for recipes in recipes_by_dataset.values() for recipe in recipes]

    def _check_new_datasets(self, datasets: Mapping[str, MinariSource]) -> dict[str, list[CheckedEpisode]]:
        """Check each dataset that the import doesn't have as it is, and return its episodes by its digest."""
        first_source = self.shards[0].recipe if self.shards else next(iter(datasets.values()))
        episodes_by_dataset = {}
        for digest, dataset in datasets.items():
            its_shards = [shard for shard in self.shards if digest in shard.locations]
            for shard in its_shards:
                self._require_same_replay(dataset, shard)
            if its_shards:
                continue

            if dataset.environment != first_source.environment or dataset.codec != first_source.codec:
                problem = f"it is of another game than {self.import_name}'s first files. Choose another --name"
                raise BadFile(dataset.folder, problem)
            episodes_by_dataset[digest] = dataset.check()
        return episodes_by_dataset

    def _new_episode_numbers(
        self, dataset: MinariSource, episodes: Sequence[CheckedEpisode], planned_shards: Sequence[Sequence[bytes]]
    ) -> list[int]:
        """Return the numbers of the dataset's episodes that are in no stored or planned shard."""
        # An episode's digest is replaced by None once a shard is found to have it.
        remaining: list[bytes | None] = [episode.digest for episode in episodes]

        for shard in self.shards:
            is_in_dataset = False
            if isinstance(shard.recipe, MinariRecipe):
                is_in_dataset = _cross_out(map(episode_digest, self.read_episodes(shard)), remaining)
            if is_in_dataset:
                self._require_same_replay(dataset, shard)
            elif str(dataset.folder) in shard.locations.values():
                raise changed_since_import(dataset.folder, self.import_name)
        for shard_digests in planned_shards:
            _cross_out(shard_digests, remaining)

        repeated_count = remaining.count(None)
        if repeated_count:
            log.warning("Left out %s episodes of %s: %s has them.", repeated_count, dataset.folder, self.import_name)
        return [number for number, digest in enumerate(remaining) if digest is not None]

    def _require_same_replay(self, dataset: MinariSource, shard: ImportedShard) -> None:
        """Refuse to pass over a shard's episodes if the import treats them otherwise than is now asked for."""
        is_replayed = isinstance(shard.recipe, MinariRecipe) and shard.recipe.has_starts
        advice = how_to_start_again(self.import_name)
        if is_replayed and not self.replays:
            problem = f"{self.import_name} has its episodes already, and replays them"
            raise BadFile(dataset.folder, f"{problem}. For --no-replay, {advice}")
        if dataset.needs_replay and not is_replayed:
            problem = f"{self.import_name} has its frames as lossy JPEG. Give --no-replay to keep them so"
            raise BadFile(dataset.folder, f"{problem}. For exact ones, {advice}")


def _cross_out(shard_digests: Iterable[bytes], remaining: list[bytes | None]) -> bool:
    """Replace a shard's episodes by None where they first occur in a row, and say whether they did occur."""
    numbers = find_subsequence(shard_digests, remaining)
    if numbers is None:
        return False
    for number in numbers:
        remaining[number] = None
    return True


def _split_into_shards(numbers: Sequence[int], episodes: Sequence[CheckedEpisode], shard_steps: int) -> Iterator[range]:
    """Split the episodes with these numbers into ranges of consecutive ones, with about `shard_steps` steps in each."""
    first_index = 0
    total_steps = 0
    for index, number in enumerate(numbers):
        full_shards_before = total_steps // shard_steps
        total_steps += episodes[number].steps
        is_full = total_steps // shard_steps > full_shards_before
        is_followed = index + 1 < len(numbers) and numbers[index + 1] == number + 1
        if is_full or not is_followed:
            yield range(numbers[first_index], number + 1)
            first_index = index + 1


def _open_storage(folder: Path, metadata: Mapping[str, Any]) -> MinariStorage:
    # Without the spaces, Minari would make the dataset's environment to find them, and so run its code.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise BadFile(folder, "its metadata.json has no spaces. Save it again with Minari 0.5 or later")

    storage = MinariStorage.read(folder)
    # Minari takes the frames of any dataset that doesn't say otherwise for JPEG, even if it predates that form.
    if "jpeg_encoding" not in metadata and metadata.get("minari_version") in _VERSIONS_BEFORE_JPEG:
        return type(storage)(folder, storage.observation_space, storage.action_space, jpeg_encoding=False)
    return storage


def _matching_craftax_game(size: int, sides: tuple[int, ...], action_count: int) -> str | None:
    """Return the name of the Craftax game that has such observations and so many actions, if there is one."""
    for name, game in CRAFTAX_GAMES.items():
        if math.prod(game.shape) == size and game.actions == action_count and sides in ((), game.shape):
            return name
    return None


def _codec_for(space: Any, flattener: Flattener) -> ObservationCodec:
    """Return the flattener's codec, except that pictures of floats from 0 to 1, as exports have, are frames too."""
    is_picture = isinstance(space, gymnasium.spaces.Box) and is_frame(space.shape)
    if is_picture and space.dtype.kind == "f" and (space.low == 0).all() and (space.high == 1).all():
        return replace(flattener.codec, frame_shape=space.shape)
    return flattener.codec


def _reset_arguments_in(episode_metadata: Mapping[str, Any]) -> ResetArguments | None:
    if episode_metadata.get("seed") is None:
        return None
    # HDF5 gives the options as NumPy's arrays and scalars, and they must become plain JSON.
    options_json = json.dumps(episode_metadata.get("options"), default=lambda array: array.tolist())
    return ResetArguments(int(episode_metadata["seed"]), json.loads(options_json))


def _split_by_step(observations: Any) -> Sequence[Any]:
    """Return one observation for each step. Minari keeps each part of a dict or a tuple as a sequence of its own."""
    if isinstance(observations, Mapping):
        parts = [_split_by_step(part) for part in observations.values()]
        return [dict(zip(observations, step, strict=True)) for step in zip(*parts, strict=True)]
    if isinstance(observations, tuple):
        parts = [_split_by_step(part) for part in observations]
        return list(zip(*parts, strict=True))
    return observations


def _name_and_time_limit(env_spec: Mapping[str, Any]) -> tuple[str, int | None]:
    """Return the name of the game in a stored `EnvSpec`, and its time limit if that is not the usual one.

    A game with extra wrappers or arguments gets a name that lists them, and so is no Gymnasium id.
    """
    if env_spec.get("entry_point") == GYMNASIUM_VIEW:
        kwargs = env_spec["kwargs"]
        name = UNKNOWN_GAME if plugins.is_reference(kwargs["name"]) else kwargs["name"]
        return _name_with_changes(name, _wrapper_names(env_spec)), kwargs["time_limit"]

    game_id = env_spec.get("id")
    if not game_id:
        return UNKNOWN_GAME, None

    register_games_for(game_id)
    time_limit = env_spec["max_episode_steps"]
    if time_limit == NO_TIME_LIMIT:
        time_limit = None
    changes = _wrapper_names(env_spec)

    registered = gymnasium.registry.get(game_id)
    if registered:
        changes += _changed_arguments(env_spec["kwargs"], registered.kwargs)
        if time_limit == registered.max_episode_steps:
            time_limit = None
    return _name_with_changes(game_id, changes), time_limit


def _changed_arguments(kwargs: Mapping[str, Any], registered_kwargs: Mapping[str, Any]) -> list[str]:
    """Return `key=value` for each argument that is not the game's usual one. How it was drawn changes nothing."""
    usual = json.loads(json.dumps(registered_kwargs, default=repr))  # as the dataset's went through JSON
    changes = []
    for key, value in kwargs.items():
        is_usual = key in usual and value == usual[key]
        if key != "render_mode" and not is_usual:
            changes.append(f"{key}={value}")
    return changes


def _wrapper_names(env_spec: Mapping[str, Any]) -> list[str]:
    """Return the names of the wrappers that may have changed the game."""
    names = [wrapper["name"] for wrapper in env_spec["additional_wrappers"]]
    return [name for name in names if name != "RecordEpisodeStatistics"]


def _name_with_changes(name: str, changes: Sequence[str]) -> str:
    return f"{name} with {', '.join(changes)}" if changes else name
