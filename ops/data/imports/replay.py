"""A Minari dataset's episodes can be played again in the experiment's game, from their seeds and actions.

That shows whether the data is from this version of the game, and it recovers frames that were stored as JPEG.
"""

import io
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from minari.dataset.minari_storage import is_image_space
from PIL import Image

from ops.data.imports.settings import ResetArguments
from ops.envs.instances import MakeEnv, blaming_the_game
from ops.envs.spaces import Flattener, fit_to_space
from resources.errors import BadInput
from resources.store.trajectories import Episode

_TOLERANCE = 1e-3  # relative, since another machine's arithmetic may have played the dataset
_JPEG_TOLERANCE = 16  # levels of 255, since another build of the JPEG library may have written it
_STEPS_TO_CHECK = 200  # over more steps, a chaotic game could grow a rounding error beyond the tolerance


@dataclass(frozen=True)
class Replayer:
    """A replayer plays stored episodes in one game, and raises `BadInput` for those that go otherwise there."""

    make_env: MakeEnv
    flattener: Flattener
    is_jpeg: bool  # whether the stored pictures went through JPEG
    import_name: str

    def check(self, episode: Episode, reset: ResetArguments) -> None:
        """Refuse an episode whose beginning the game doesn't repeat."""
        self._replay(episode, reset, min(len(episode), _STEPS_TO_CHECK))

    def exact_observations(self, episode: Episode, reset: ResetArguments) -> np.ndarray:
        """Return the game's own observations of a whole episode, as (T + 1, size)."""
        return self._replay(episode, reset, len(episode))

    def _replay(self, episode: Episode, reset: ResetArguments, steps: int) -> np.ndarray:
        """Play and check the episode's first steps, and return their (steps + 1, size) observations."""
        stored_rows = episode.observations.reshape(len(episode) + 1, -1)
        replayed_rows = np.empty_like(stored_rows[: steps + 1])

        with blaming_the_game("as an imported episode is played again"), closing(self.make_env()) as env:
            observation, _ = env.reset(seed=reset.seed, options=reset.options)
            for step in range(steps + 1):
                replayed_rows[step] = self.flattener.flatten(observation)
                if not self._matches(env.observation_space, observation, replayed_rows[step], stored_rows[step]):
                    raise self._mismatch(reset, step, "shows another observation")
                if step < steps:
                    observation, reward, terminated, _, _ = env.step(int(episode.actions[step]))
                    self._require_same_outcome(episode, reset, step, np.asarray(reward).item(), bool(terminated))
        return replayed_rows

    def _require_same_outcome(
        self, episode: Episode, reset: ResetArguments, step: int, reward: float, terminated: bool
    ) -> None:
        stored_reward = episode.rewards[step]
        if not np.isclose(reward, stored_reward, rtol=_TOLERANCE, atol=_TOLERANCE**2):
            raise self._mismatch(reset, step + 1, f"gives a reward of {reward:g}, not {stored_reward:g}")

        should_terminate = step + 1 == len(episode) and episode.end == "terminated"
        if terminated != should_terminate:
            raise self._mismatch(reset, step + 1, "terminates" if terminated else "goes on")

    def _matches(self, space: Any, observation: Any, row: np.ndarray, stored_row: np.ndarray) -> bool:
        """Say whether Minari would have stored this observation, which flattens to `row`, as `stored_row`."""
        tolerance = _TOLERANCE * np.maximum(np.abs(stored_row), 1)
        if self.is_jpeg:
            observation = fit_to_space(space, observation)
            row = self.flattener.flatten(_map_pictures(space, observation, _through_jpeg))
            # `grey - black` is _JPEG_TOLERANCE in the row's own units for each pixel, and 0 for what is no pixel.
            black = self.flattener.flatten(_map_pictures(space, observation, np.zeros_like))
            grey = self.flattener.flatten(_map_pictures(space, observation, _filled_with_tolerance))
            tolerance = tolerance + grey - black
        return bool((np.abs(row - stored_row) <= tolerance).all())

    def _mismatch(self, reset: ResetArguments, actions_taken: int, difference: str) -> BadInput:
        return BadInput(
            f"dataset.imported: {self.import_name} is not from env.name as it is now. From seed {reset.seed}, after "
            f"{actions_taken} of the recorded actions, the game {difference}. Set env.name to the game, and the "
            "version of it, that the data is from. To use the data as it is stored, run "
            f"`craftline remove-import {self.import_name}`, and import it with --no-replay.",
            field="env.name",
        )


def has_pictures(space: Any) -> bool:
    """Say whether any part of an observation is one that Minari would store as JPEG."""
    if isinstance(space, spaces.Dict):
        return any(has_pictures(part) for part in space.values())
    if isinstance(space, spaces.Tuple):
        return any(has_pictures(part) for part in space)
    return bool(is_image_space(space))


def _map_pictures(space: Any, observation: Any, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Return the observation with `change` applied to each of its pictures, however deep they lie."""
    if isinstance(space, spaces.Dict):
        return {key: _map_pictures(part, observation[key], change) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_map_pictures(part, observation[index], change) for index, part in enumerate(space))
    return change(observation) if is_image_space(space) else observation


def _through_jpeg(picture: np.ndarray) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, format="JPEG")
    return np.asarray(Image.open(file))


def _filled_with_tolerance(picture: np.ndarray) -> np.ndarray:
    return np.full_like(picture, _JPEG_TOLERANCE)
