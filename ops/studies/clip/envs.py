"""Opening the study's worlds: as frames, on the right levels, disturbed, and for `frozen_clip` embedded."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
from scipy.ndimage import gaussian_filter

from ops.envs.make import make_vector_env, seeds_for
from ops.envs.settings import EnvSettings
from ops.envs.vector import Levels, MakeEnvs, Stepped, VectorEnv, VectorEnvWrapper
from ops.job import Job
from ops.policies.loading import PolicyLoader
from ops.randomness import generator_for
from ops.studies.clip.embedding import EmbeddedEnv, frozen_encoder_of
from ops.studies.clip.settings import ClipRecipe, ClipSettings, Disturbance, Frames, Kind, Severity
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.artifact import Artifact

# Disturbing what an agent sees and does. Each world has its own seeded stream, so no batch changes a result.


STRENGTHS: dict[Kind, tuple[float, ...]] = {  # in the order that they are applied, by severity
    "contrast": (0.25, 0.30, 0.31, 0.40),  # the factor is within 1 ± this
    "blur": (1, 2, 2.1, 3),  # standard deviation, in pixels of an 84-pixel frame
    "noise": (0.08, 0.12, 0.13, 0.26),  # standard deviation, on a scale from 0 to 1
    "cutout": (0.10, 0.17, 0.18, 0.25),  # share of the area
}


def disturb(frames: np.ndarray, settings: Disturbance, generators: Sequence[np.random.Generator]) -> np.ndarray:
    """(N, H, W, 3) uint8."""
    if not settings.kinds:
        return frames
    images, side = frames / np.float32(255), frames.shape[1]
    level = get_args(Severity).index(settings.severity)
    for kind, strength in ((kind, own[level]) for kind, own in STRENGTHS.items() if kind in settings.kinds):
        if kind == "contrast":
            factors = np.array([generator.uniform(1 - strength, 1 + strength) for generator in generators], "f4")
            means = images.mean(axis=(1, 2, 3), keepdims=True)
            images = (means + factors[:, None, None, None] * (images - means)).clip(0, 1)
        elif kind == "blur":
            images = gaussian_filter(images, strength * side / 84, axes=(1, 2))
        elif kind == "noise":
            images += strength * np.stack([own.standard_normal(frames.shape[1:], np.float32) for own in generators])
        else:
            size = round(side * strength**0.5)
            for image, generator in zip(images, generators, strict=True):
                top, left = generator.integers(side - size + 1, size=2)
                image[top : top + size, left : left + size] = 0
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)


class DisturbedEnv(VectorEnvWrapper):
    """An observation is the last `stack` frames, oldest first along the channels. Descriptions stay true."""

    def __init__(self, envs: VectorEnv, settings: Disturbance, stack: int, seeds: Sequence[int]) -> None:
        super().__init__(envs)
        self._settings, self._stack = settings, stack
        self._generators = [generator_for("disturbance", seed) for seed in seeds]
        self._last_actions = np.full(len(seeds), -1)
        self.clean: dict[int, np.ndarray] = {}  # each world's newest frame
        self.seen: dict[int, np.ndarray] = {}  # and its observation

    def reset(self, slots: np.ndarray) -> np.ndarray:
        self._last_actions[slots] = -1
        return self._show(slots, self._envs.reset(slots), is_first=True)

    def step(self, actions: np.ndarray, slots: np.ndarray) -> Stepped:
        settings = self._settings
        generators = [self._generators[slot] for slot in slots]
        if settings.sticky:
            sticks = np.array([generator.random() < settings.sticky for generator in generators])
            actions = np.where(sticks & (self._last_actions[slots] >= 0), self._last_actions[slots], actions)
            self._last_actions[slots] = actions
        stepped = self._envs.step(actions, slots)
        if settings.frame_skip > 1:
            repeats = np.array([generator.integers(settings.frame_skip) for generator in generators])
            stepped = self._repeated(slots, actions, stepped, repeats)
        return stepped._replace(observations=self._show(slots, stepped.observations, is_first=False))

    def pictures(self, slots: np.ndarray) -> np.ndarray:
        return np.stack([self.seen[slot][..., -3:] for slot in slots.tolist()])

    def _repeated(self, slots: np.ndarray, actions: np.ndarray, first: Stepped, repeats: np.ndarray) -> Stepped:
        """Each world takes its action so many more times, or until its episode ends. Rewards add up."""
        stepped = Stepped(*map(np.array, first))
        while len(rows := np.flatnonzero((repeats > 0) & ~stepped.ended)):
            more = self._envs.step(actions[rows], slots[rows])
            more = more._replace(rewards=more.rewards + stepped.rewards[rows])
            for whole, part in zip(stepped, more, strict=True):
                whole[rows] = part
            repeats = repeats - 1
        return stepped

    def _show(self, slots: np.ndarray, frames: np.ndarray, *, is_first: bool) -> np.ndarray:
        numbers = slots.tolist()
        seen = disturb(frames, self._settings, [self._generators[slot] for slot in numbers])
        if is_first:
            seen = np.tile(seen, self._stack)
        elif self._stack > 1:
            seen = np.concatenate([np.stack([self.seen[slot][..., 3:] for slot in numbers]), seen], axis=-1)
        self.clean |= zip(numbers, frames, strict=True)
        self.seen |= zip(numbers, seen, strict=True)
        return seen


def open_frames(
    env: EnvSettings,
    locations: Locations,
    device: str,
    frames: Frames,
    disturbance: Disturbance,
    seeds: Sequence[int],
    unseen_levels: int | None = None,
) -> DisturbedEnv:
    # Training's, or the unseen ones that follow them.
    levels = Levels(frames.training_levels, unseen_levels) if unseen_levels else Levels(0, frames.training_levels)
    envs = make_vector_env(env, locations, seeds, frame_size=frames.frame_size, levels=levels, device=device)
    if envs.actions.bounds:
        problem = f"env.name: {env.name} has continuous actions, and the clip study needs discrete ones."
        raise BadInput(problem, field="env.name")
    return DisturbedEnv(envs, disturbance, frames.frame_stack, seeds)


def open_training(recipe: ClipRecipe, locations: Locations, device: str) -> DisturbedEnv:
    seeds = seeds_for("training world", recipe.training_seed, range(recipe.ppo.num_envs))
    return open_frames(recipe.env, locations, device, recipe.frames, recipe.training, seeds)


class ClipLoader(PolicyLoader):
    def __init__(self, checkpoint: Artifact) -> None:
        super().__init__(checkpoint)
        self.trained = ClipRecipe(**checkpoint.manifest.settings)
        self.is_always_greedy = self.trained.rainbow is not None  # its outputs are values, not probabilities

    def env(self, job: Job[Any]) -> MakeEnvs:
        return self.disturbed(job, Disturbance(), ClipSettings().unseen_levels)

    def disturbed(self, job: Job[Any], disturbance: Disturbance, unseen_levels: int | None) -> MakeEnvs:
        trained, frozen = self.trained, frozen_encoder_of(job, self.trained)

        def make(seeds: list[int]) -> VectorEnv:
            device = job.execution.device
            envs = open_frames(trained.env, job.locations, device, trained.frames, disturbance, seeds, unseen_levels)
            return EmbeddedEnv(envs, frozen) if frozen else envs

        return make
