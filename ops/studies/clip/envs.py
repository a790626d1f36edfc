"""The CLIP study opens its games here, as frames, and disturbs what the agent sees and does.

The study asks which agents stay good when frames are noisy, blurred, changed in contrast or partly hidden. A *world* is
one copy of the game, in a numbered *slot*. A *recipe* holds the settings that a policy was trained with.

Each world has its own seeded stream of disturbances, so its results don't depend on which worlds share its batch.
"""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from scipy.ndimage import gaussian_filter

from ops.envs.make import make_vector_env, seeds_for
from ops.envs.settings import EnvSettings
from ops.envs.vector import LevelRange, MakeEnvs, VectorEnv, VectorEnvWrapper, VectorStep
from ops.job import Job
from ops.policies.loading import PolicyLoader
from ops.randomness import generator_for
from ops.studies.clip.embedding import EmbeddedEnv, observation_embedder
from ops.studies.clip.settings import ClipRecipe, ClipSettings, Disturbance, Frames, Kind, Severity
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact

STRENGTHS: dict[Kind, tuple[float, ...]] = {  # at each severity, from mild to severe
    "contrast": (0.25, 0.30, 0.31, 0.40),  # the factor is within 1 ± this
    "blur": (1, 2, 2.1, 3),  # standard deviation, in pixels of an 84-pixel frame
    "noise": (0.08, 0.12, 0.13, 0.26),  # standard deviation, on a scale from 0 to 1
    "cutout": (0.10, 0.17, 0.18, 0.25),  # share of the area
}
_NO_ACTION = -1


def disturb(frames: np.ndarray, settings: Disturbance, generators: Sequence[np.random.Generator]) -> np.ndarray:
    """Return (N, side, side, 3) uint8 frames with the disturbance applied. Each frame has its own generator."""
    if not settings.kinds:
        return frames

    level = get_args(Severity).index(settings.severity)
    side = frames.shape[1]
    images = frames / np.float32(255)
    if "contrast" in settings.kinds:
        images = _change_contrast(images, STRENGTHS["contrast"][level], generators)
    if "blur" in settings.kinds:
        images = gaussian_filter(images, STRENGTHS["blur"][level] * side / 84, axes=(1, 2))
    if "noise" in settings.kinds:
        noise = np.stack([generator.standard_normal(frames.shape[1:], np.float32) for generator in generators])
        images += STRENGTHS["noise"][level] * noise
    if "cutout" in settings.kinds:
        _black_out_squares(images, STRENGTHS["cutout"][level], generators)
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)


def _change_contrast(images: np.ndarray, strength: float, generators: Sequence[np.random.Generator]) -> np.ndarray:
    factors = np.array([generator.uniform(1 - strength, 1 + strength) for generator in generators], np.float32)
    means = images.mean(axis=(1, 2, 3), keepdims=True)
    return (means + factors[:, None, None, None] * (images - means)).clip(0, 1)


def _black_out_squares(images: np.ndarray, area_share: float, generators: Sequence[np.random.Generator]) -> None:
    side = images.shape[1]
    size = round(side * area_share**0.5)
    for image, generator in zip(images, generators, strict=True):
        top, left = generator.integers(side - size + 1, size=2)
        image[top : top + size, left : left + size] = 0


def newest_frame(observations: np.ndarray) -> np.ndarray:
    """Return the (..., H, W, 3) newest frame of (..., H, W, 3 * stack) observations."""
    return observations[..., -3:]


class DisturbedEnv(VectorEnvWrapper):
    """A `DisturbedEnv` disturbs a game's frames and the agent's actions. The game's descriptions stay true.

    An observation is (H, W, 3 * stack): the last `stack` disturbed frames, oldest first along the channels.
    """

    def __init__(self, envs: VectorEnv, settings: Disturbance, stack: int, seeds: Sequence[int]) -> None:
        super().__init__(envs)
        self._settings = settings
        self._stack = stack
        self._generators = [generator_for("disturbance", seed) for seed in seeds]
        self._last_actions = np.full(len(seeds), _NO_ACTION)
        self._observations: dict[int, np.ndarray] = {}  # each slot's newest
        self.clean_frames: dict[int, np.ndarray] = {}  # each slot's newest, undisturbed

    def reset(self, slots: np.ndarray) -> np.ndarray:
        """Start new episodes. The first frame fills the whole stack."""
        self._last_actions[slots] = _NO_ACTION
        return self._observe(slots, self._envs.reset(slots), is_first=True)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> VectorStep:
        """Take a step, in which an action may stick or be held for longer, and disturb the frames that it leads to."""
        if self._settings.sticky:
            actions = self._make_sticky(actions, slots)
        stepped = self._envs.step(actions, slots)
        if self._settings.frame_skip > 1:
            stepped = self._hold_actions(actions, slots, stepped)
        return stepped._replace(observations=self._observe(slots, stepped.observations, is_first=False))

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        """Return each slot's newest frame as the agent saw it, as (N, H, W, 3) uint8."""
        return np.stack([newest_frame(self._observations[slot]) for slot in slots.tolist()])

    def _make_sticky(self, actions: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """Return the actions that are really taken: by chance, a world repeats its last one instead."""
        sticks = np.array([self._generators[slot].random() < self._settings.sticky for slot in slots])
        last_actions = self._last_actions[slots]
        actions = np.where(sticks & (last_actions != _NO_ACTION), last_actions, actions)
        self._last_actions[slots] = actions
        return actions

    def _hold_actions(self, actions: np.ndarray, slots: np.ndarray, first_step: VectorStep) -> VectorStep:
        """Repeat each world's action a random number of times, or until its episode ends. The rewards add up."""
        repeats_left = np.array([self._generators[slot].integers(self._settings.frame_skip) for slot in slots])
        stepped = VectorStep(*(np.array(array) for array in first_step))  # a copy, which is updated in place
        while True:
            rows = np.flatnonzero((repeats_left > 0) & ~stepped.ended)
            if len(rows) == 0:
                return stepped
            repeated = self._envs.step(actions[rows], slots[rows])
            stepped.observations[rows] = repeated.observations
            stepped.rewards[rows] = repeated.rewards + stepped.rewards[rows]
            stepped.terminated[rows] = repeated.terminated
            stepped.truncated[rows] = repeated.truncated
            repeats_left -= 1

    def _observe(self, slots: np.ndarray, clean_frames: np.ndarray, *, is_first: bool) -> np.ndarray:
        """Disturb the slots' new frames, push them onto the stacks, and return the observations."""
        slot_numbers = slots.tolist()
        disturbed = disturb(clean_frames, self._settings, [self._generators[slot] for slot in slot_numbers])
        if is_first:
            observations = np.tile(disturbed, self._stack)
        elif self._stack > 1:
            without_oldest = np.stack([self._observations[slot][..., 3:] for slot in slot_numbers])
            observations = np.concatenate([without_oldest, disturbed], axis=-1)
        else:
            observations = disturbed

        self.clean_frames.update(zip(slot_numbers, clean_frames, strict=True))
        self._observations.update(zip(slot_numbers, observations, strict=True))
        return observations


def open_frame_envs(
    env: EnvSettings,
    locations: Locations,
    device: str,
    frames: Frames,
    disturbance: Disturbance,
    seeds: Sequence[int],
    unseen_levels: int | None = None,
) -> DisturbedEnv:
    """Open a world for each seed. Procgen plays the training levels, or the `unseen_levels` that follow them."""
    if unseen_levels:
        levels = LevelRange(first=frames.training_levels, number=unseen_levels)
    else:
        levels = LevelRange(first=0, number=frames.training_levels)

    envs = make_vector_env(env, locations, seeds, frame_size=frames.frame_size, levels=levels, device=device)
    if envs.actions.bounds:
        problem = f"env.name: {env.name} has continuous actions, and the clip study needs discrete ones."
        raise BadInput(problem, field="env.name")
    return DisturbedEnv(envs, disturbance, frames.frame_stack, seeds)


def open_training_envs(recipe: ClipRecipe, locations: Locations, device: str) -> DisturbedEnv:
    """Open the worlds that a policy trains in. They begin alike each time, so its training can be played again."""
    seeds = seeds_for("training world", recipe.training_seed, range(recipe.ppo.num_envs))
    return open_frame_envs(recipe.env, locations, device, recipe.frames, recipe.training, seeds)


class ClipLoader(PolicyLoader):
    """A `ClipLoader` loads a `clip_policy`, and opens its game in the form that the policy was trained to see."""

    def __init__(self, checkpoint: Artifact, locations: Locations | None = None) -> None:
        super().__init__(checkpoint, locations)
        self.policy_recipe = ClipRecipe(**checkpoint.manifest.settings)
        self.is_always_greedy = self.policy_recipe.rainbow is not None  # its outputs are values, not probabilities

    def env(self, job: Job[Any]) -> MakeEnvs:
        """Return a maker of undisturbed worlds, which on Procgen are unseen levels."""
        return self.disturbed_env(job, Disturbance(), ClipSettings().unseen_levels)

    def game_flattening(self) -> None:
        """Return None, since the policy reads frames or their embeddings, and never the game's own observations."""

    def disturbed_env(self, job: Job[Any], disturbance: Disturbance, unseen_levels: int | None) -> MakeEnvs:
        """Return a maker of disturbed worlds. Without `unseen_levels`, Procgen plays the training levels."""
        recipe = self.policy_recipe
        device = job.execution.device
        embedder = observation_embedder(job, recipe)

        def make_envs(seeds: list[int]) -> VectorEnv:
            envs = open_frame_envs(recipe.env, job.locations, device, recipe.frames, disturbance, seeds, unseen_levels)
            return EmbeddedEnv(envs, embedder) if embedder else envs

        return make_envs
